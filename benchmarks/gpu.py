"""The GPU targets, on random weights and text, so that no network is needed.

sparsify comes from `make peers`, and is left out if that has not been run.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from harness import HERE, ask_peer, print_table, timed
from ours import start

import isotrope
from isotrope.devices import fast_dtype, use_device

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--smoke", action="store_true", help="Tiny sizes on any device, to check the script itself."
)
smoke = parser.parse_args().smoke
device = use_device("auto" if smoke else "cuda")
BACK_ENDS = ("portable", "triton") if device.type == "cuda" else ("portable",)
SHAPES = [(64, 256)] if smoke else [(768, 16_384), (2304, 65_536)]
STEPS, TOKENS, BATCH, K = (4, 20_000, 2048, 8) if smoke else (200, 20_000_000, 2048, 80)


def step_seconds(batches, width, back_end):
    _, step = start(batches, fast_dtype(device), kernels=back_end, width=width, k=K, tokens="500M")

    def run():
        for x in itertools.islice(itertools.cycle(batches), STEPS):
            step(x)

    timed(run)
    return timed(run)[0] / STEPS


def random_pythia(folder):
    """Pythia-160M's shape, with a tokenizer and text of whole words."""
    size, d = (500, 64) if smoke else (50_304, 768)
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
    transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(vocab_size=size, **shape)).save_pretrained(
        folder
    )
    rows = np.random.default_rng(0).choice(words[1:], (TOKENS // 4000, 1000))
    (text := folder / "text.txt").write_text("\n".join(map(" ".join, rows)))
    return {"model": folder, "data": text, "held_out_tokens": 4096 if smoke else 65_536}


print(torch.cuda.get_device_name() if device.type == "cuda" else device, f"torch {torch.__version__}\n")
rows = [["TopK step", "Back end", "Tokens/s", "Against sparsify"]]
for d, width in SHAPES:
    batches = (torch.randn(32 * BATCH, d, device=device) * torch.logspace(0, -1, d, device=device)).split(
        BATCH
    )
    peer = None
    if (HERE.parent / ".peers/trainers").exists() and not smoke:
        question = {"width": width, "k": K, "device": device.type, "reduced": False, "only": "sparsify"}
        torch.cuda.empty_cache()
        peer = min(
            ask_peer("trainers", "trainer_steps.py", batches=[x.cpu() for x in batches], **question).values()
        )
    for back_end in BACK_ENDS:
        seconds = step_seconds(batches, width, back_end)
        rows.append(
            [
                f"d = {d}, {width:,} latents",
                back_end,
                f"{BATCH / seconds:,.0f}",
                f"{peer / seconds:.1f}x" if peer else "–",
            ]
        )
with tempfile.TemporaryDirectory() as scratch:
    source = random_pythia(Path(scratch))
    for back_end in BACK_ENDS:
        options = {
            "layer": 8,
            "width": SHAPES[0][1],
            "k": K,
            "tokens": TOKENS,
            "kernels": back_end,
            "quiet": True,
        }
        seconds, _ = timed(lambda: isotrope.train(**source, **options, out=Path(scratch) / back_end))  # noqa: B023
        rows.append([f"Text to scored SAE, {TOKENS:,} tokens", back_end, f"{TOKENS / seconds:,.0f}", "–"])
print_table(*rows)
