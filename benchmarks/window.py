"""What a shuffle window of few contexts costs, when activations come in a model's order."""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
from harness import print_table

import isotrope
from isotrope.activations.arrays import on_disk
from isotrope.activations.store import Store

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store", type=Path, help="From `isotrope collect`, whose shards keep the model's order.")
parser.add_argument("--contexts", type=int, nargs="+", default=[8, 32, 128, 512])
parser.add_argument("--seeds", type=int, default=2)
args = parser.parse_args()
store = Store(args.store)
held_out = store.held_out()


def in_order():
    for shard in map(on_disk, sorted(args.store.glob("shard-*"))):
        yield from shard.read(0, shard.shape[0]).split(16_384)


def explained_variance(contexts, seed):
    window = contexts * store.provenance.context
    with tempfile.TemporaryDirectory() as out:
        sae = isotrope.train(
            activations=in_order(),
            shuffle_tokens=window,
            whitener_tokens=min(window, 32_768),
            held_out_tokens=1024,
            tokens=store.size - 32_768,
            width=4096,
            k=32,
            seed=seed,
            out=out,
            quiet=True,
        ).sae
    error = sum((sae(x) - x).square().sum() for x in held_out.split(4096))
    return float(1 - error / torch.var(held_out, 0).sum() / len(held_out))


rows = [["Contexts in the window", "Explained variance", "Least", "Most"]]
for contexts in args.contexts:
    scores = [explained_variance(contexts, seed) for seed in range(args.seeds)]
    rows.append([contexts, *(f"{each(scores):.4f}" for each in (statistics.mean, min, max))])
print_table(*rows)
