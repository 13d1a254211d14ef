"""`collect`, from text to shards on disk, beside a stock float32 forward pass stopped at the same layer."""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import astuple

import torch
from harness import ALLOCATOR, timed
from ours import product_rate
from stock_model import stock_rate

import isotrope
from isotrope.activations.mixed_precision import PRECISIONS
from isotrope.activations.model_parts import blocks_path
from isotrope.activations.models import ModelFiles
from isotrope.commands import collect

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="EleutherAI/pythia-160m-deduped")
parser.add_argument("--layer", type=int, default=8)
parser.add_argument("--data", default="sample")
parser.add_argument(
    "--tokens", type=int, default=80_000, help="Just under a multiple of 16,000: the model runs whole chunks."
)
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--stock", action="store_true", help="Print the stock rate alone.")
args = parser.parse_args()


def floor_rate(store):
    """Kept tokens a second, if nothing but the layers' products and causal attention's took time."""
    model, cpu = ModelFiles(args.model).skeleton, torch.device("cpu")
    blocks = model.get_submodule(blocks_path(model))[: args.layer + 1]
    weights = sum(each.numel() for each in blocks.parameters() if each.ndim == 2)
    dtype = PRECISIONS[store.provenance.precision].other
    attention = 2 * args.context * store.layout.columns * len(blocks) / product_rate(cpu, torch.float32)
    return (
        store.counts.kept / sum(astuple(store.counts)) / (2 * weights / product_rate(cpu, dtype) + attention)
    )


if args.stock:
    print(stock_rate(args.model, args.layer, args.context))
else:
    stock = float(subprocess.check_output([sys.executable, *sys.argv, "--stock"], env=os.environ | ALLOCATOR))
    spent, write_shards = [], collect._write_shards
    collect._write_shards = lambda *arguments: spent.append(timed(lambda: write_shards(*arguments))[0])
    with tempfile.TemporaryDirectory() as out:
        options = {"model": args.model, "layer": args.layer, "data": args.data, "tokens": args.tokens}
        total, store = timed(
            lambda: isotrope.collect(
                **options, context=args.context, held_out_tokens=8192, out=out, quiet=True
            )
        )
    rate = store.size / spent[0]
    print(store)
    print(f"{rate:,.0f} kept tokens/s against {stock:,.0f}: {rate / stock:.1f}x.")
    print(f"That takes {floor_rate(store) / rate:.2f}x as long as its products at the measured rate.")
    print(f"Set-up and the held-out text took {total - spent[0]:.0f} s more.")
