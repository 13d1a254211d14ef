"""From texts to latents beside SAELens, and memory as the texts grow to a million."""

import argparse
import gzip
import json
import resource
import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import ask_peer, print_table, timed

import isotrope
from isotrope.activations.models import ModelFiles
from isotrope.sae import TopK

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path(isotrope.__file__).parent / "sample/text.jsonl.gz")
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--layer", type=int, default=5)
parser.add_argument("--width", type=int, default=24_576)
parser.add_argument("--texts", type=int, default=256)
parser.add_argument("--memory", action="store_true", help="Instead, short texts at the first block's input.")
args, rng = parser.parse_args(), np.random.default_rng(0)
with gzip.open(args.data, "rt") as file:
    words = " ".join(json.loads(line)["text"] for line, _ in zip(file, range(2000), strict=False)).split()


def texts(count, typical):
    for length in rng.lognormal(np.log(typical), 0.6, count).astype(int) + 1:
        yield " ".join(words[(start := rng.integers(len(words) - length)) : start + length])


def random_sae(width, hook):
    d = ModelFiles(args.model).config.get_text_config().hidden_size
    rows = torch.nn.functional.normalize(torch.randn(width, d))
    metadata = {
        "model_name": args.model.removeprefix("openai-community/"),
        "hook_name": hook,
        "isotrope": {"max_norm": None},
    }
    return isotrope.SAE(TopK(32), rows.T, torch.zeros(width), rows, torch.zeros(d), metadata)


if args.memory:
    sae, rows = random_sae(256, "blocks.0.hook_resid_pre"), [["Texts", "Tokens", "Seconds", "Peak, GB"]]
    for count in 100_000, 1_000_000:
        seconds, found = timed(lambda: isotrope.encode(sae, texts(count, 3), transfer=True))  # noqa: B023
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        rows.append([f"{len(found):,}", f"{found.token_count:,}", f"{seconds:.0f}", f"{peak:.2f}"])
        del found
    print_table(*rows)
else:
    sae, given = random_sae(args.width, f"blocks.{args.layer}.hook_resid_post"), list(texts(args.texts, 25))
    first = timed(lambda: isotrope.encode(sae, given[:8], transfer=True))[0]
    ours = min(timed(lambda: isotrope.encode(sae, given, transfer=True).pooled("max"))[0] for _ in range(2))
    with tempfile.TemporaryDirectory() as scratch:
        folder = str(sae.save(Path(scratch) / "sae"))
        peer = ask_peer("trainers", "text_encoders.py", folder=folder, texts=given, layer=args.layer)
    rows = ([f"SAELens, {name}", f"{each:.1f}", f"{each / ours:.1f}x"] for name, each in peer.items())
    print_table(["", "Seconds", "Against ours"], ["isotrope", f"{ours:.1f}", ""], *rows)
    print(f"Our first call, which loads the model, took {first:.1f} s.")
