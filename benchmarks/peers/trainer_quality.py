"""Whole TopK runs of the peers, and the search for their best optimiser, batch size, rate and schedule."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import serve, timed
from schedulefree import ScheduleFreeWrapper
from search import kept, search
from sparsify.muon import Muon
from sparsify.sign_sgd import SignSGD
from trainer_steps import saelens, sparsify
from transformers import get_linear_schedule_with_warmup

# Where each search starts. `warm_up` and `decay` are shares of the run.
STARTS = {
    "sparsify, Adam": {"lr": 2**-8, "batch_size": 1024, "warm_up": 2**-4},
    "sparsify, Muon": {"lr": 2**-7, "batch_size": 2048, "warm_up": 2**-4},
    "sparsify, Signum": {"lr": 2**-7, "batch_size": 1024},
    "SAELens": {"lr": 2**-9, "batch_size": 1024, "decay": 2**-1},
}
FACTORS = {"lr": 2, "batch_size": 2, "warm_up": 4, "decay": 2}
LIMITS = {"warm_up": 1, "decay": 1}
# A trainer that needs this many times the best one's time is not tried on longer runs.
OUTRUN = 1.5


class Scheduled:
    """Optimisers, each with its share of warm-up and then a linear decay, as in sparsify's trainer."""

    def __init__(self, steps, *pairs):
        self.optimisers = [each for each, _ in pairs]
        self.schedules = [
            get_linear_schedule_with_warmup(each, int(share * steps), steps) for each, share in pairs
        ]

    def step(self):
        for each in self.optimisers + self.schedules:
            each.step()

    def zero_grad(self):
        for each in self.optimisers:
            each.zero_grad()


def start(trainer, shape, steps, lr, warm_up=0.02, decay=1):
    """The step, the SAE, and what saves it."""
    if trainer == "SAELens":
        warm = int(warm_up * steps)
        schedule = {"lr_warm_up_steps": warm, "lr_decay_steps": min(int(decay * steps), steps - warm - 1)}
        step, sae = saelens(
            "topk", *shape, lr, steps=steps, schedule=schedule, use_sparse_activations=not shape[-1]
        )
        return step, sae, sae.save_inference_model
    made = []

    def optimiser(parameters):
        matrices, vectors = (
            [each for each in every if each.ndim == n] for every in [list(parameters)] for n in (2, 1)
        )
        if trainer.endswith("Adam"):
            return Scheduled(steps, (torch.optim.Adam(matrices + vectors, lr, fused=True), warm_up))
        if trainer.endswith("Muon"):
            return Scheduled(steps, (Muon(matrices, lr), 0), (torch.optim.Adam(vectors, lr), warm_up))
        made.append(ScheduleFreeWrapper(SignSGD(matrices + vectors, lr=lr), momentum=0.95))
        made[0].train()
        return made[0]

    def save(folder):
        for each in made:
            each.eval()
        sae.save_to_disk(folder)

    step, sae = sparsify(*shape, optimiser)
    return step, sae, save


def run(work, rows, held_out, shape, trainer, tokens, batch_size, **options):
    """Timed from the first batch to the saved SAE. The rows are shuffled and in memory beforehand."""
    torch.manual_seed(0)
    steps, folder = (
        tokens // batch_size,
        work / "-".join(map(str, (trainer, tokens, batch_size, *options.values()))),
    )
    step, sae, save = start(trainer, shape, steps, **options)
    sae.b_dec.data = rows[:4096].float().mean(0)
    batches = rows[: len(rows) // batch_size * batch_size].split(batch_size)

    def whole():
        for i in range(steps):
            step(batches[i % len(batches)].float())
        save(folder)

    seconds, _ = timed(whole)
    with torch.no_grad():
        outputs = (sae(x) if trainer == "SAELens" else sae(x).sae_out for x in held_out.split(4096))
        error = (torch.cat(list(outputs)) - held_out).square().sum() / (
            held_out - held_out.mean(0)
        ).square().sum()
    return {"seconds": seconds, "unexplained": float(error.nan_to_num(1)), "folder": str(folder)}


def answer(work, held_out, width, k, reduced, lengths, searched, hopeless, model_seconds):
    """For each way of feeding them, the best trainer's run of the last length.

    `model_seconds` holds each way's cost of a token for each library. A point costs the time in which it
    would reach a common quality, if its error falls with tokens as it did between the first two lengths.
    """
    work, rows = Path(work), torch.from_numpy(np.load(Path(work) / "rows.npy"))
    shape = held_out.shape[1], width, k, "cpu", reduced
    result = kept(work / "peers.jsonl", partial(run, work, rows, held_out, shape))

    fastest = {}

    def seconds(way, point):
        """The least of all runs that did the same work, since rate and schedule change only the noise."""
        work_done = point["trainer"], point["tokens"], point["batch_size"]
        fastest[work_done] = min(result(**point)["seconds"], fastest.get(work_done, math.inf))
        return fastest[work_done] + point["tokens"] * model_seconds[way][point["trainer"].split(",")[0]]

    def tuned(cost, point, axes):
        return search(cost, point, {name: FACTORS[name] for name in axes if name in point}, LIMITS)

    points = [{"trainer": name, "tokens": lengths[0], **point} for name, point in STARTS.items()]
    points = [tuned(lambda point: result(**point)["unexplained"], point, ["lr"]) for point in points]
    short, long = (result(**points[0] | {"tokens": each})["unexplained"] for each in lengths[:2])
    exponent = math.log(short / long) / math.log(lengths[1] / lengths[0])

    best = {}
    for way in model_seconds:

        def cost(point, way=way):
            return math.log(seconds(way, point)) + math.log(result(**point)["unexplained"]) / exponent

        alive = points
        for tokens in lengths:
            alive = [lengthened(point, tokens) for point in alive]
            if tokens <= searched:
                axes = FACTORS if tokens == lengths[0] else ["lr", "batch_size"]
                least = min(map(cost, alive))
                alive = [
                    tuned(cost, point, axes) for point in alive if cost(point) < least + math.log(hopeless)
                ]
            alive.sort(key=cost)
            alive = [point for point in alive if cost(point) < cost(alive[0]) + math.log(OUTRUN)]
            alive = alive[:1] if tokens >= searched else alive
        best[way] = alive[0] | result(**alive[0]) | {"seconds": seconds(way, alive[0])}
    return best


def lengthened(point, tokens):
    """In powers of two: the batch grows as the run's cube root, and the rate as recipe.py fits ours."""
    doublings = math.log2(tokens / point["tokens"])
    batch = round(doublings / 3)
    rate = round(0.26 * batch - 0.43 * (doublings - batch))
    return point | {
        "tokens": tokens,
        "batch_size": point["batch_size"] * 2**batch,
        "lr": point["lr"] * 2**rate,
    }


if __name__ == "__main__":
    serve(answer)
