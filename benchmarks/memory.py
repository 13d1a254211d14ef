"""Peak resident memory of whole commands."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import peak_gigabytes, print_table


def peak(*arguments):
    return f"{peak_gigabytes(*arguments):.2f}"


def random_rows(path, rows, d):
    array = np.lib.format.open_memmap(path, "w+", np.float16, (rows, d))
    block = np.random.default_rng(0).standard_normal((min(rows, 20_000), d), np.float32).astype(np.float16)
    with path.open("r+b") as file:
        file.seek(array.offset)
        for _ in range(rows // len(block)):
            block.tofile(file)
    return path


with tempfile.TemporaryDirectory() as scratch:
    folder, rows = Path(scratch), [["Job", "GB"]]
    for tokens in 400_000, 4_000_000:
        path = random_rows(folder / f"{tokens}.npy", tokens, 256)
        options = "--width", 256, "--k", 8, "--tokens", tokens, "--out", folder / str(tokens)
        rows.append([f"train, d = 256, {tokens:,} tokens", peak("train", "--activations", path, *options)])
    # Enough rows to fill the shuffle buffer. Few steps, since each takes a second.
    path = random_rows(folder / "gemma.npy", 80_000, 2304)
    options = (
        "--width",
        65_536,
        "--k",
        80,
        "--tokens",
        30 * 2048,
        "--checkpoint-seconds",
        20,
        "--out",
        folder / "gemma",
    )
    rows.append(
        [
            "train, d = 2304, 65,536 latents",
            peak("train", "--activations", path, *options, "--held-out-tokens", 2048),
        ]
    )
    if len(sys.argv) > 1:
        # Arguments are passed to `isotrope eval`.
        rows.append(["eval", peak("eval", *sys.argv[1:])])
    print_table(*rows)
