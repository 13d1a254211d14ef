"""Bytes exchanged per step and memory per rank. Run it with torchrun, for any number of processes."""

import argparse

import psutil
import torch
from ours import start
from torch import distributed

from isotrope.devices import fast_dtype, use_device
from isotrope.world import world

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=65_536)
width = parser.parse_args().width
ranks, device = world(), use_device("auto")
batches = torch.randn(2, 2048, 768, generator=torch.Generator().manual_seed(0)).to(device)


def memory():
    return torch.cuda.memory_allocated() if device.type == "cuda" else psutil.Process().memory_info().rss


def stepped(width):
    trainer, step = start(batches, fast_dtype(device), width=width, k=80, tokens="20M")
    step(batches[0])
    return trainer


# A small SAE first, so that loaded kernels are not counted.
stepped(4096)
before = memory()
trainer = stepped(width)
sizes = []
reduce, gather = distributed.all_reduce, distributed.all_gather
distributed.all_reduce = lambda tensor: sizes.append(tensor.nbytes) or reduce(tensor)
distributed.all_gather = lambda parts, own: sizes.append(own.nbytes * len(parts)) or gather(parts, own)
trainer.step(trainer.whiten(batches[1]))
held = max(ranks.gather(memory() - before))
if ranks.leads:
    print(f"{ranks.size} processes: {sum(sizes) / 1e6:.1f} MB a step, {held / 1e9:.2f} GB a rank")
