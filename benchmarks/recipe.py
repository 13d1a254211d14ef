"""Finds the best learning rate and batch size for SAEs of several shapes, beside the recipe's defaults.

Each case is STORE,ARCH,WIDTH,L0,TOKENS[,WHITENING], with a store from `isotrope collect`. Nothing is timed.
"""

import argparse
import math
import tempfile
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from harness import print_table
from search import kept, search

from isotrope.activations.store import Store
from isotrope.commands.train import train_configs
from isotrope.config import SaeOptions, TrainConfig
from isotrope.errors import InputError
from isotrope.training.presets import make_recipe

# Steered architectures miss their L0 a little. Unexplained variance goes about as L0 to this power.
PER_L0 = -0.35


def run(**options):
    with tempfile.TemporaryDirectory() as out:
        try:
            (result,) = train_configs([TrainConfig(**options, out=out, quiet=True)], with_model=False)
        except InputError:  # it diverged
            return {"explained_variance": 0, "l0": options["l0"], "dead_share": 1}
    return result.scores


def fit(work, batch_factors, coupling, case):
    torch.set_num_threads(1)
    store, arch, width, l0, tokens, *whitening = case.split(",")
    shape = {"arch": arch, "width": int(width), "l0": int(l0), "tokens": tokens}
    shape |= {"whitening": whitening[0]} if whitening else {}
    layout, remembered = Store(Path(store)).layout, kept(work / "runs.jsonl", run)

    rates = []

    def loss(point):
        scores = remembered(activations=store, **shape, **point)
        return (1 - scores["explained_variance"]) * (scores["l0"] / int(l0)) ** -PER_L0

    def best(batch_size, **more):
        """The rate and the loss at the vertex of a parabola through the best rate and its neighbours."""
        recipe = make_recipe(SaeOptions(**shape, batch_size=batch_size, **more), layout)
        default = recipe.lr
        start = {
            "batch_size": batch_size,
            "lr": 2.0 ** round(math.log2(default)),
            **more,
        }
        point = search(loss, start, {"lr": 2})
        curve = np.polyfit([-1, 0, 1], [loss(point | {"lr": point["lr"] * 2**i}) for i in (-1, 0, 1)], 2)
        vertex = -curve[1] / (2 * curve[0])
        if not more:
            rates.append((point["lr"] * 2**vertex, recipe.steps, batch_size, int(width), layout.d_in))
        return point["lr"] * 2**vertex, default, np.polyval(curve, vertex)

    usual = make_recipe(SaeOptions(**shape), layout).batch_size
    rate, default, least = best(usual)
    others = [best(int(usual * factor))[2] for factor in batch_factors]
    if coupling:
        is_coupled = make_recipe(SaeOptions(**shape), layout).encoder_coupling
        others.append(best(usual, encoder_coupling=0.0 if is_coupled else 0.6)[2])
    changes = [f"{each / least - 1:+.1%}" for each in others]
    name = ", ".join([arch, *whitening, *["transcoder"] * layout.transcodes])
    return [
        name,
        layout.d_in,
        width,
        l0,
        tokens,
        usual,
        f"{rate:.2g}",
        f"{rate / default:.2f}",
        *changes,
    ], rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="Keeps the runs' scores.")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--batch-factors", type=float, nargs="*", default=[0.5])
    parser.add_argument("--coupling", action="store_true", help="Also try the encoder's coupling switched.")
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)
    with get_context("spawn").Pool() as pool:
        found = pool.map(partial(fit, args.work, args.batch_factors, args.coupling), args.cases, chunksize=1)
    rows, rates = zip(*found, strict=True)
    header = ["Architecture", "d", "Width", "L0", "Tokens", "Batch", "Best rate", "Over the default"]
    print("The last columns give the change in unexplained variance, each at its own best rate.")
    print_table(
        header + [f"Batch × {each:g}" for each in args.batch_factors] + ["Coupling switched"] * args.coupling,
        *rows,
    )
    logs = np.log([each for own in rates for each in own])
    terms = np.c_[np.ones(len(logs)), logs[:, 1:] - np.log([1000, 2048, 4096, 768])]
    constant, *exponents = solution = np.linalg.lstsq(terms, logs[:, 0])[0]
    worst = np.exp(abs(terms @ solution - logs[:, 0]).max())
    print(f"Over all cases, c = {math.exp(constant):.2g}, and no best rate is missed by over {worst:.2f}x.")
    print("The exponents of steps, batch, width and d are", np.round(exponents, 2))
