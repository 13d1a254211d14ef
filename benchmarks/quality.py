"""The time to reach the explained variance that the peers reach, on activations from `isotrope collect`.

A peer's time is its steps alone. Ours is a whole run, from the store to the saved and scored SAE.
"""

import argparse
import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import ask_peer, print_table, timed

from isotrope.activations.batches import Batches, Cursor
from isotrope.activations.store import Store
from isotrope.commands.train import train_configs
from isotrope.config import TrainConfig
from isotrope.devices import fast_dtype

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store", type=Path)
parser.add_argument("work", type=Path, help="Keeps the peers' results, which take long and are not timed.")
parser.add_argument("--width", type=int, default=2048)
parser.add_argument("--k", type=int, default=32)
parser.add_argument("--tokens", type=int, default=8_192_000)
parser.add_argument("--sparsify", type=float, nargs="*", default=[], help="Rates to try besides its default.")
parser.add_argument("--saelens", type=float, nargs="*", default=[], help="Rates to try besides its default.")
parser.add_argument(
    "--ladder",
    type=int,
    nargs="*",
    default=[250, 350, 500, 700, 1000, 1400, 2000, 2800, 4000],
    help="Our runs' lengths, in thousands of tokens.",
)
args = parser.parse_args()
store, cpu = Store(args.store), torch.device("cpu")
args.work.mkdir(exist_ok=True)
if not (rows := args.work.resolve() / "rows.npy").exists():
    out = np.lib.format.open_memmap(
        partial := rows.with_stem("partial"),
        "w+",
        np.float16,
        (store.size // 4096 * 4096, store.layout.columns),
    )
    for i, x in enumerate(Batches(store, 4096, store.size // 4096, 0, cpu).read(Cursor(), 0)):
        out[4096 * i : 4096 * (i + 1)] = x.numpy()
    out.flush()
    partial.rename(rows)


def peer_run(peer, lr, tokens):
    shape = {"width": args.width, "k": args.k, "reduced": fast_dtype(cpu) == torch.bfloat16}
    data = {"rows": str(rows), "held_out": store.held_out(), "tokens": tokens}
    return ask_peer("trainers", "trainer_quality.py", peer=peer, lr=lr, **data, **shape)


def peer_quality(peer, lr):
    if not (path := args.work / f"{peer}-{args.width}-{args.k}-{args.tokens}-{lr:.3g}.json").exists():
        path.write_text(json.dumps(peer_run(peer, lr, args.tokens)["explained_variance"]))
    return json.loads(path.read_text())


@functools.cache
def our_run(whitening, tokens):
    with tempfile.TemporaryDirectory() as out:
        options = {"width": args.width, "k": args.k, "whitening": whitening, "tokens": tokens, "quiet": True}
        config = TrainConfig(activations=args.store, out=out, **options)
        seconds, (result,) = timed(lambda: train_configs([config], with_model=False))
    print(f"{whitening}, {tokens:,} tokens, {seconds:.1f} s: {result.scores}", flush=True)
    return seconds, result.scores["explained_variance"]


def our_time(whitening, target, peer_seconds):
    for tokens in (1000 * each for each in args.ladder):
        seconds, reached = our_run(whitening, tokens)
        if reached >= target:
            return f"{seconds:.0f} s, {tokens:,} tokens: {peer_seconds / seconds:.1f}x"
    return f"not reached: {reached:.4f} in {seconds:.0f} s"


rates = {"sparsify": [5e-3 / (args.width / 2**14) ** 0.5, *args.sparsify], "SAELens": [3e-4, *args.saelens]}
qualities = {peer: {lr: peer_quality(peer, lr) for lr in own} for peer, own in rates.items()}
print(qualities, flush=True)
table = [["Peer", "Rate", "Explained variance", "Its steps, s", "isotrope, plain", "isotrope, whitened"]]
for peer, own in qualities.items() if args.ladder else ():
    our_run("none", 20_000)  # compiles
    seconds = peer_run(peer, rates[peer][0], 15 * 4096)["seconds_per_token"] * args.tokens
    for label, lr in ("default", rates[peer][0]), ("best", max(own, key=own.get)):
        ours = (our_time(whitening, own[lr], seconds) for whitening in ("none", "pca"))
        table.append([peer, f"{lr:.2g}, {label}", f"{own[lr]:.4f}", f"{seconds:.0f}", *ours])
print_table(*table)
