"""What int8 and 16-bit products cost a trained SAE, on activations from `isotrope collect`."""

import argparse
import tempfile

import numpy as np

from isotrope.commands.train import train_configs
from isotrope.config import TrainConfig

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


exact, fast = (
    np.array([explained_variance(seed, precision) for seed in range(args.seeds)])
    for precision in ("float32", "auto")
)
changes = fast - exact
print(f"In float32, explained variance is {exact.mean():.4f}, and seeds deviate by {exact.std(ddof=1):.4f}.")
print(f"The default changes it by {changes.mean():+.4f} ± {changes.std(ddof=1) / args.seeds**0.5:.4f}.")
