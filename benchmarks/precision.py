"""What the int8 shortlist and 16-bit products cost a trained SAE, on activations from `isotrope collect`."""

import argparse
import contextlib
import tempfile
from unittest.mock import patch

from harness import print_table

import isotrope
from isotrope.kernels.cpu import CpuKernels

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("--arch", default="topk")
parser.add_argument("--width", type=int, default=3072)
parser.add_argument("--tokens", type=int, default=409_600)
args = parser.parse_args()
sparsity = {"k" if args.arch == "topk" else "l0": 32}


def explained_variance(seed, precision, shortlist):
    without = patch.object(CpuKernels, "_screens", return_value=False)
    with tempfile.TemporaryDirectory() as out, contextlib.nullcontext() if shortlist else without:
        options = {"arch": args.arch, "width": args.width, "tokens": args.tokens, **sparsity}
        run = isotrope.train(
            activations=args.store, **options, seed=seed, precision=precision, out=out, quiet=True
        )
        return run.scores["explained_variance"]


paths = {
    "Exact": ("float32", False),
    "`--precision float32`": ("float32", True),
    "The default": ("auto", True),
}
print_table(
    ["Path", "Seed 0", "1", "2"],
    *(
        [name, *(f"{explained_variance(seed, *path):.4f}" for seed in range(3))]
        for name, path in paths.items()
    ),
)
