"""The time that our defaults take to the quality of the best-tuned peer, from a store and from text.

Both sides are timed over whole runs, up to the saved SAE. One scorer gives explained variance and the CE
score on the store's held-out text, and we must match both. From text, a peer's time is that of its run on
the store, plus a stock forward pass for each token: it pays nothing for tokenising or shuffling.
"""

import argparse
import math
import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import ask_peer, print_table
from search import kept
from stock_model import stock_rate

from isotrope.activations.batches import Batches, Cursor
from isotrope.activations.store import Store
from isotrope.commands.train import train_configs
from isotrope.config import TrainConfig
from isotrope.devices import fast_dtype
from isotrope.evaluation.held_out import held_out_scores
from isotrope.formats.saelens import WEIGHTS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store", type=Path, help="From `isotrope collect`.")
parser.add_argument("work", type=Path, help="Keeps every run's result, so that this can be resumed.")
parser.add_argument("--data", nargs="+", required=True, help="The store's text.")
parser.add_argument("--width", type=int, default=2048)
parser.add_argument("--k", type=int, default=32)
parser.add_argument(
    "--lengths", type=int, nargs="+", required=True, help="Of the peers' runs, in tokens, rising."
)
parser.add_argument(
    "--searched", type=float, default=math.inf, help="Longer runs take the best point so far."
)
parser.add_argument(
    "--hopeless",
    type=float,
    default=math.inf,
    help="Trainers this much slower get only a rate tuned.",
)
parser.add_argument("--share", type=float, default=0.35, help="Of the peer's tokens, our first run.")
args = parser.parse_args()
store, cpu, work = Store(args.store), torch.device("cpu"), args.work.resolve()
model, layer, context = store.provenance.model, store.options["layer"], store.provenance.context
FIGURES = "explained_variance", "ce_loss_score"


def write_rows(path):
    steps = min(store.size, args.lengths[-1]) // 4096
    shape = steps * 4096, store.layout.columns
    out = np.lib.format.open_memmap(path.with_stem("partial"), "w+", np.float16, shape)
    for i, x in enumerate(Batches(store, 4096, steps, 0, cpu).read(Cursor(), 0)):
        out[4096 * i : 4096 * (i + 1)] = x.numpy()
    out.flush()
    path.with_stem("partial").rename(path)


def model_seconds():
    """For a token, in the faster format. sparsify runs all the blocks, and SAELens stops at the layer."""
    dtypes = {torch.float32, fast_dtype(cpu)} - {torch.int16}
    whole, stopped = (
        1 / max(stock_rate(model, end, context, each) for each in dtypes) for end in (None, layer)
    )
    return {
        "From the store": {"sparsify": 0, "SAELens": 0},
        "From text": {"sparsify": whole, "SAELens": stopped},
        "From text, if sparsify stopped at the layer": {"sparsify": stopped, "SAELens": stopped},
    }


def scores_of(folder):
    ((_, (scores, _)),) = held_out_scores({store: [Path(folder)]}, cpu, with_model=True)
    return {name: scores[name] for name in (*FIGURES, "dead_share")}


def our_run(from_text, tokens):
    source = {"model": model, "layer": layer, "data": args.data} if from_text else {"activations": args.store}
    shutil.rmtree(out := work / "ours", ignore_errors=True)
    config = TrainConfig(**source, width=args.width, k=args.k, tokens=tokens, out=out, quiet=True)
    start = time.time()
    train_configs([config], with_model=False)
    return {"tokens": tokens, "seconds": (out / WEIGHTS).stat().st_mtime - start, **scores_of(out)}


def shortest(run, target):
    """The first run that matches the target, of lengths that rise by a factor of 2^(1/4)."""

    def at(rung):
        return run(tokens=int(round(args.lengths[-1] * 2 ** (rung / 4), -4)))

    def matches(rung):
        return all(at(rung)[name] >= target[name] for name in FIGURES)

    rung = round(4 * math.log2(args.share))
    while matches(rung) and matches(rung - 1):
        rung -= 1
    while not matches(rung) and rung < 4:
        rung += 1
    return at(rung), matches(rung)


work.mkdir(exist_ok=True)
if not (work / "rows.npy").exists():
    write_rows(work / "rows.npy")
question = {
    "width": args.width,
    "k": args.k,
    "lengths": args.lengths,
    "searched": args.searched,
    "hopeless": args.hopeless,
}
peers = ask_peer(
    "trainers",
    "trainer_quality.py",
    work=str(work),
    held_out=store.held_out(),
    reduced=fast_dtype(cpu) == torch.bfloat16,
    model_seconds=kept(work / "model.jsonl", model_seconds)(),
    **question,
)
# This compiles, and puts the store in the page cache, as the peers' rows are in memory.
for from_text in True, False:
    our_run(from_text, tokens=100_000)
for shard in store.folder.glob("shard-*"):
    shard.read_bytes()
table = [["", "Trainer", "Tokens", "Explained variance", "CE score", "Dead", "Seconds", "Ratio"]]
for way, peer in peers.items():
    print(way, peer)
    peer |= kept(work / "scores.jsonl", scores_of)(folder=peer["folder"])
    ours, matched = shortest(partial(kept(work / "ours.jsonl", our_run), from_text="text" in way), peer)
    ratio = f"{peer['seconds'] / ours['seconds']:.1f}x" if matched else "not reached"
    for label, name, run, last in (way, peer["trainer"], peer, ""), ("", "isotrope", ours, ratio):
        figures = *(f"{run[each]:.4f}" for each in FIGURES), f"{run['dead_share']:.1%}"
        table.append([label, name, f"{run['tokens']:,}", *figures, f"{run['seconds']:.1f}", last])
print_table(*table)
