"""A cross-layer transcoder's TopK step, beside the same step in PyTorch with fused Adam."""

import argparse
import gc
import os
import sys

import torch
from harness import ALLOCATOR, median_seconds, print_table
from ours import start
from torch import nn
from torch.nn.functional import embedding_bag, linear

from isotrope.config import SyntheticOptions
from isotrope.devices import fast_dtype, pick_device
from isotrope.layout import Layout
from isotrope.simulation.features import TRAINING, TrueFeatures

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=12)
parser.add_argument("--d", type=int, default=768)
parser.add_argument("--width", type=int, default=4096)
parser.add_argument("--k", type=int, nargs="+", default=[16, 32])
parser.add_argument("--batch-size", type=int, default=2048)
parser.add_argument("--ours-only", action="store_true")
args = parser.parse_args()
if not ALLOCATOR.items() <= os.environ.items():
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | ALLOCATOR)
device, layers, d = pick_device(), args.layers, args.d
dtype = fast_dtype(device)


def in_pytorch(k, sparse):
    """Sparse decoding is how clt-training does it. Dense decoding is one product for each layer."""
    encoders = nn.ModuleList(nn.Linear(d, args.width) for _ in range(layers)).to(device)
    shapes = [((i + 1) * args.width, d) if sparse else (args.width, (layers - i) * d) for i in range(layers)]
    decoders = nn.ParameterList(0.01 * torch.randn(shape) for shape in shapes).to(device)
    optimiser = torch.optim.Adam([*encoders.parameters(), *decoders], 1e-4, fused=True)
    reduced = torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)

    def step(rows):
        x, y = (each.chunk(layers, 1) for each in rows.chunk(2, 1))
        with reduced:
            pre = [linear(own, each.weight, each.bias) for own, each in zip(x, encoders, strict=True)]
            values, latents = zip(*(each.topk(k, sorted=False) for each in pre), strict=True)
        if sparse:
            values = torch.cat(values, 1).relu().float()
            latents = torch.cat([each + i * args.width for i, each in enumerate(latents)], 1)
            outputs = [
                embedding_bag(latents[:, :end], decoder, per_sample_weights=values[:, :end], mode="sum")
                for end, decoder in zip(range(k, k * layers + 1, k), decoders, strict=True)
            ]
        else:
            outputs = [0] * layers
            for i, decoder in enumerate(decoders):
                with reduced:
                    written = torch.zeros_like(pre[i]).scatter(1, latents[i], values[i].relu()) @ decoder
                for target, part in enumerate(written.split(d, 1), i):
                    outputs[target] = outputs[target] + part
        sum((a - b).square().mean() for a, b in zip(outputs, y, strict=True)).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def span(seed):
    truth = TrueFeatures(SyntheticOptions(dimensions=d, features=4096), seed)
    return torch.cat([x for x, _ in truth.first(TRAINING, 8192)])


inputs = [span(seed) for seed in range(layers)]
rows = torch.cat(inputs + [x.roll(1, 1) for x in inputs], 1).to(device)
batches = list(rows.split(args.batch_size)) * 2
layout = Layout.of(2 * layers * d, layers * d, layers)
table = [["k", "isotrope, s", "Dense, s", "Ratio", "With embedding_bag, s", "Ratio"]]
for k in args.k:
    trainer, step = start(batches[:4], dtype, layout=layout, width=args.width, k=k)
    row = [k, f"{(ours := median_seconds(step, batches[:8], warm_up=3)):.2f}"]
    del trainer, step
    for sparse in () if args.ours_only else (False, True):
        gc.collect()
        theirs = median_seconds(in_pytorch(k, sparse), batches[:4], warm_up=1)
        row += [f"{theirs:.2f}", f"{theirs / ours:.1f}x"]
    table.append(row)
print_table(*table)
