"""How fast one core reads a store from the page cache, checksums included."""

import argparse
from pathlib import Path

import numpy as np
import torch
from harness import print_table, timed

from isotrope.activations.arrays import BLOCKS_PER_CHUNK
from isotrope.activations.store import Store

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store", type=Path)
blocks = (store := Store(parser.parse_args().store)).blocks
torch.set_num_threads(1)
order = np.random.default_rng(0).permutation(len(blocks))
chunks = np.array_split(order, len(order) // BLOCKS_PER_CHUNK)


def rate(read):
    seconds = min(timed(lambda: all(read(chunk) is not None for chunk in chunks))[0] for _ in range(3))
    return f"{blocks.rows / seconds:,.0f}"


size = sum(path.stat().st_size for path in store.folder.glob("shard-*")) / blocks.rows / blocks.d
print(f"d = {blocks.d}, at {size:.2f} bytes a number.")
print_table(
    ["Work", "Tokens/s"],
    ["What the host does for a GPU", rate(blocks.gather)],
    ["The same, and turned into float32", rate(lambda chunk: blocks.read(chunk, torch.device("cpu")))],
)
