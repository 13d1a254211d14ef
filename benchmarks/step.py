"""A whole training step, beside the peers', on activations from `isotrope collect`."""

import argparse
import itertools
import statistics
from pathlib import Path

import torch
from harness import ask_peer, median_seconds, print_table, timed

from isotrope.activations.batches import Batches, Cursor
from isotrope.activations.store import Store
from isotrope.config import SaeOptions
from isotrope.devices import fast_dtype, pick_device
from isotrope.kernels import kernels_for
from isotrope.kernels.product import linear
from isotrope.training.recipe import make_recipe
from isotrope.training.space import Space
from isotrope.training.trainer import Trainer
from isotrope.whitening import Moments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store", type=Path)
parser.add_argument("--width", type=int, default=16_384)
parser.add_argument("--k", type=int, default=80)
parser.add_argument("--batch-size", type=int, default=2048)
parser.add_argument("--precision", default="auto", choices=["auto", "float32"])
args = parser.parse_args()
device = pick_device()
dtype = fast_dtype(device, args.precision)
batches = list(Batches(Store(args.store), args.batch_size, 32, 0, device).read(Cursor(), 0))
moments = Moments.of(batches)


def start(**options):
    options = SaeOptions(
        width=args.width, batch_size=args.batch_size, tokens=1000 * args.batch_size, **options
    )
    recipe = make_recipe(options, batches[0].shape[1])
    trainer = Trainer(recipe, Space.fit(recipe, moments, batches[0]), kernels_for(device, dtype))
    trainer.initialise(itertools.cycle(batches), seed=0)
    return trainer, lambda x: trainer.step(trainer.whiten(x))


def ours(steps, **options):
    trainer, step = start(**options)
    return median_seconds(step, batches[:steps], warm_up=steps // 3), trainer.report()["l0"]


def whitening_seconds():
    """Against the paper's baseline, which only scales its input."""
    steps = [start(k=args.k, recipe="paper", whitening=each)[0] for each in ("none", "pca")]
    plain, whitened = (
        statistics.median(timed(lambda x=x, t=t: t.whiten(x))[0] for x in batches) for t in steps
    )
    return whitened - plain


topk, _ = ours(24, k=args.k)
added = whitening_seconds()
# A ReLU code starts at twice its target, and a tiny learning rate holds it there.
sparse, sparse_l0 = ours(12, arch="relu", l0=110, lr=1e-9)
middle, middle_l0 = ours(6, arch="relu", l0=args.width // 36, lr=1e-9)
dense, dense_l0 = ours(6, arch="relu", l1=0.02, recipe="paper")
weight = torch.randn(args.width, batches[0].shape[1], device=device, dtype=dtype)
product = median_seconds(
    lambda x: [linear(part, weight).shape for part in x.to(dtype).split(256)], batches[:8]
)
scale = moments.mean_square**-0.5
question = {"width": args.width, "k": args.k, "device": device.type, "reduced": dtype == torch.bfloat16}
peers = ask_peer("trainers", "trainer_steps.py", batches=[x.cpu() * scale for x in batches[:7]], **question)

print_table(
    ["Peer", "Step", "ms"],
    *([name, kind, f"{1000 * seconds:.0f}"] for (kind, name), seconds in peers.items()),
)
rows = []
for label, seconds, kind in [
    ("TopK", topk, "topk"),
    ("TopK, against sparsify with a bfloat16 encoder", topk, "wrapped"),
    (f"ReLU at L0 {sparse_l0:.0f}", sparse, "relu"),
    (f"ReLU at L0 {middle_l0:.0f}", middle, "relu"),
    (f"ReLU at L0 {dense_l0:.0f}", dense, "relu"),
]:
    if times := [each for (other, _), each in peers.items() if other == kind]:
        rows.append(
            [label, f"{1000 * seconds:.0f}", f"{1000 * min(times):.0f}", f"{min(times) / seconds:.1f}x"]
        )
print_table(["Whitened step", "isotrope, ms", "Fastest peer, ms", "Ratio"], *rows)
print(
    f"Whitening adds {added / (topk - added):.1%}. The TopK step takes {topk / product:.2f} encoder products."
)
