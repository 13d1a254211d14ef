"""What repeated activations are worth, and how far apart the repeats must be. Nothing here is timed."""

import argparse
import tempfile
from pathlib import Path

import torch
from harness import print_table

from isotrope.activations import repeats
from isotrope.activations.batches import Batches, Cursor
from isotrope.activations.store import Store
from isotrope.commands.train import train_configs
from isotrope.config import TrainConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store", type=Path)
parser.add_argument("--width", type=int, default=2048)
parser.add_argument("--k", type=int, default=16)
parser.add_argument("--tokens", type=int, default=4_000_000)
args = parser.parse_args()
store, held_out = Store(args.store), Store(args.store).held_out()
one_round = repeats.ROUND_NUMBERS


def row(tokens, passes, apart=None):
    """The store stands in for a model: it is read once, as an iterator."""
    repeats.ROUND_NUMBERS = apart * store.layout.columns if apart else one_round
    rows = Batches(store, 4096, store.size // 4096, 0, torch.device("cpu")).read(Cursor(), 0)
    with tempfile.TemporaryDirectory() as out:
        config = TrainConfig(width=args.width, k=args.k, tokens=tokens, passes=passes, out=out, quiet=True)
        (result,) = train_configs([config], rows)
        error = (result.sae(held_out) - held_out).square().sum() / (
            held_out - held_out.mean(0)
        ).square().sum()
    own = result.scores["training_explained_variance"]
    sizes = f"{tokens:,}", passes, f"{tokens // passes:,}", f"{apart or tokens // passes:,}"
    return [*sizes, f"{1 - error:.4f}", f"{own:.4f}", "yes" if result.caveats else ""]


print_table(
    ["Tokens seen", "Passes", "Fresh tokens", "Repeats apart", "Held out", "In training", "Warned"],
    *(row(args.tokens // share, 1) for share in (4, 2)),
    *(row(args.tokens, passes) for passes in (1, 2, 4, 8, 16, 64)),
    *(row(args.tokens, 4, apart=args.tokens // share) for share in (16, 64, 256)),
)
