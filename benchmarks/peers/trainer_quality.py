"""A peer's whole TopK run, with its default optimiser and schedule."""

import statistics

import numpy as np
import torch
from harness import serve, timed
from schedulefree import ScheduleFreeWrapper
from sparsify.sign_sgd import SignSGD
from trainer_steps import saelens, sparsify

BATCH = 4096  # SAELens's default. sparsify's own would give it 122 steps for 8M tokens.


def answer(peer, lr, rows, held_out, width, k, tokens, reduced):
    torch.manual_seed(0)
    rows, d = np.load(rows, mmap_mode="r"), held_out.shape[1]
    if peer == "sparsify":
        made = []

        def optimiser(parameters):
            made.append(ScheduleFreeWrapper(SignSGD(parameters, lr=lr), momentum=0.95))
            return made[0]

        step, sae = sparsify(d, width, k, "cpu", reduced, optimiser)
        sae.b_dec.data = torch.tensor(rows[:BATCH]).float().mean(0)
        made[0].train()
    else:
        step, sae = saelens("topk", d, width, k, "cpu", reduced, lr, use_sparse_activations=not reduced)
    starts = (i % (len(rows) // BATCH) * BATCH for i in range(tokens // BATCH))
    batches = (torch.tensor(rows[start : start + BATCH]).float() for start in starts)
    seconds = statistics.median(timed(lambda x=x: step(x))[0] for x in batches)
    with torch.no_grad():
        if peer == "sparsify":
            made[0].eval()
        output = sae(held_out).sae_out if peer == "sparsify" else sae(held_out)
    error = (output - held_out).square().sum() / (held_out - held_out.mean(0)).square().sum()
    return {"explained_variance": 1 - float(error), "seconds_per_token": seconds / BATCH}


if __name__ == "__main__":
    serve(answer)
