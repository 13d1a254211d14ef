"""The GPU targets, on random weights and text, so that no network is needed.

sparsify comes from `make peers`, and is left out if that has not been run. Figures are written as they come,
and cases that would begin after the time limit are left out.
"""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from harness import HERE, ask_peer, print_table, seconds_in_a_row, timed
from ours import activations, start

import isotrope
from isotrope.devices import fast_dtype, use_device

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--smoke", action="store_true", help="Tiny sizes on any device, to check the script.")
parser.add_argument("--out", type=Path, default=Path("gpu-figures.json"))
parser.add_argument("--seconds", type=float, default=210, help="No case begins later than this.")
args, began = parser.parse_args(), time.monotonic()
device = use_device("auto" if args.smoke else "cuda")
BACK_ENDS = ("portable", "triton") if device.type == "cuda" else ("portable",)
PAPER, LARGE = [(64, 256), (96, 512)] if args.smoke else [(768, 16_384), (2304, 65_536)]
STEPS, TOKENS, BATCH, K = (4, 20_000, 2048, 8) if args.smoke else (64, 10_000_000, 2048, 80)


def step_case(d, width, arch="topk"):
    """Both sides take the same batches, and are waited for once in STEPS steps."""
    batches, figures = activations(d, BATCH, device), {}
    for name in BACK_ENDS:
        options = {"arch": arch, "l0": K, "tokens": "500M", "kernels": name}
        options |= {"threshold_steps": 1} if arch == "batchtopk" else {}
        trainer, step = start(batches, fast_dtype(device), width=width, **options)
        # As in trained SAEs, some latents fire on every token.
        trainer.weights.b_enc[:4] += 10
        figures[name] = BATCH / seconds_in_a_row(step, batches, STEPS)
        most = float(trainer.times_fired.max()) / (trainer.steps_done * BATCH)
        del trainer, step
    if arch == "topk" and (HERE.parent / ".peers/trainers").exists():
        torch.cuda.empty_cache()
        question = {"width": width, "k": K, "device": device.type, "reduced": False, "only": "sparsify"}
        peer = ask_peer(
            "trainers",
            "trainer_steps.py",
            batches=[x.cpu() for x in batches],
            steps_in_a_row=STEPS,
            **question,
        )
        figures["sparsify"] = BATCH / min(peer.values())
    return figures | {"highest firing rate": most}


def random_pythia(folder):
    """Pythia-160M's shape, with a tokenizer and a text whose words follow Zipf's law."""
    size, d = (500, 64) if args.smoke else (50_304, 768)
    words = np.array([f"w{i}" for i in range(size)])
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words.tolist())}, "w0")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="w0").save_pretrained(folder)
    shape = {
        "hidden_size": d,
        "intermediate_size": 4 * d,
        "num_hidden_layers": 12,
        "num_attention_heads": d // 64,
    }
    transformers.GPTNeoXForCausalLM(
        transformers.GPTNeoXConfig(vocab_size=size, **shape)
    ).half().save_pretrained(folder)
    chances = 1 / np.arange(1, size)
    rows = np.random.default_rng(0).choice(words[1:], (TOKENS // 1000, 250), p=chances / chances.sum())
    (text := folder / "text.jsonl").write_text(
        "".join(json.dumps({"text": " ".join(row)}) + "\n" for row in rows)
    )
    return {"model": folder, "data": text, "held_out_tokens": 4096 if args.smoke else 65_536}


def text_case():
    """A whole run, with loading, calibration and the closing scores."""
    with tempfile.TemporaryDirectory() as scratch:
        options = random_pythia(Path(scratch)) | {"layer": 8, "width": PAPER[1], "k": K, "batch_size": BATCH}
        train = partial(isotrope.train, **options, tokens=TOKENS, quiet=True)
        return {
            name: TOKENS / timed(partial(train, kernels=name, out=Path(scratch) / name))[0]
            for name in BACK_ENDS
        }


CASES = {
    "TopK step, d = {}, {:,} latents".format(*PAPER): partial(step_case, *PAPER),
    "TopK step, d = {}, {:,} latents".format(*LARGE): partial(step_case, *LARGE),
    f"Text to scored SAE, {TOKENS:,} tokens": text_case,
    "BatchTopK step": partial(step_case, *PAPER, "batchtopk"),
    "JumpReLU step": partial(step_case, *PAPER, "jumprelu"),
}
card = torch.cuda.get_device_name() if device.type == "cuda" else str(device)
results, rows = {"device": card, "torch": torch.__version__, "tokens_per_second": {}}, []
for case, run in CASES.items():
    if time.monotonic() - began > args.seconds:
        print(f"Left out for lack of time: {case}")
        continue
    figures = results["tokens_per_second"][case] = run()
    args.out.write_text(json.dumps(results | {"seconds": time.monotonic() - began}, indent=2))
    for name in BACK_ENDS:
        ratio = f"{figures[name] / figures['sparsify']:.1f}x" if "sparsify" in figures else "–"
        rows.append([case, name, f"{figures[name]:,.0f}", ratio])
print(f"{card}, torch {torch.__version__}\n")
print_table(["Case", "Back end", "Tokens/s", "Against sparsify"], *rows)
