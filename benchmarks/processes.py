"""Bytes exchanged per step and memory per rank. Run it with torchrun, for any number of processes."""

import argparse
import itertools

import psutil
import torch
from torch import distributed

from isotrope.config import SaeOptions
from isotrope.devices import fast_dtype, use_device
from isotrope.kernels import kernels_for
from isotrope.training.recipe import make_recipe
from isotrope.training.space import Space
from isotrope.training.trainer import Trainer
from isotrope.whitening import Moments
from isotrope.world import world

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=65_536)
width = parser.parse_args().width
ranks, device = world(), use_device("auto")
batches = torch.randn(2, 2048, 768, generator=torch.Generator().manual_seed(0)).to(device)
space = Space.fit(make_recipe(SaeOptions(), 768), Moments.of(batches), batches[0])
kernels = kernels_for(device, fast_dtype(device))


def memory():
    return torch.cuda.memory_allocated() if device.type == "cuda" else psutil.Process().memory_info().rss


def stepped(width):
    trainer = Trainer(make_recipe(SaeOptions(width=width, k=80), 768), space, kernels)
    trainer.initialise(itertools.cycle(batches), seed=0)
    trainer.step(trainer.whiten(batches[0]))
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
