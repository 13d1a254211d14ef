"""What the int8 shortlist and 16-bit products cost a trained SAE, on activations from `isotrope collect`."""

import argparse
import contextlib
import tempfile
from unittest.mock import patch

import numpy as np
from harness import print_table

from isotrope.commands.train import train_configs
from isotrope.config import TrainConfig
from isotrope.kernels.cpu.backend import CpuKernels

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("--arch", default="topk")
parser.add_argument("--seeds", type=int, default=12)
args = parser.parse_args()
options = {"arch": args.arch, "width": 3072, "k" if args.arch == "topk" else "l0": 32, "tokens": 409_600}


def explained_variance(seed, precision):
    with tempfile.TemporaryDirectory() as out:
        config = TrainConfig(
            activations=args.store, **options, seed=seed, precision=precision, out=out, quiet=True
        )
        return train_configs([config], with_model=False)[0].scores["explained_variance"]


def over_seeds(precision, shortlist):
    with contextlib.nullcontext() if shortlist else patch.object(CpuKernels, "_screens", lambda *_: False):
        return np.array([explained_variance(seed, precision) for seed in range(args.seeds)])


exact = over_seeds("float32", shortlist=False)
rows = [["Precision, with the shortlist", "Mean change", "Its standard error", "Least", "Most"]]
for precision in "float32", "auto":
    changes = over_seeds(precision, shortlist=True) - exact
    figures = changes.mean(), changes.std(ddof=1) / args.seeds**0.5, changes.min(), changes.max()
    rows.append([precision, *(f"{each:.4f}" for each in figures)])
print_table(*rows)
print(
    f"Without either, explained variance is {exact.mean():.4f}, and seeds deviate by {exact.std(ddof=1):.4f}."
)
