"""sae-probes and absorption beside their original code, on the same activations. It takes a TopK SAE."""

import argparse

import numpy as np
import torch
from harness import ask_peer, print_table, timed

import isotrope
from isotrope.commands.evaluate import Evaluator, load_tasks
from isotrope.evaluation import absorption as absorption_module
from isotrope.evaluation.absorption import absorption
from isotrope.evaluation.first_letters import FirstLetters
from isotrope.evaluation.pooling import unit_latents
from isotrope.evaluation.sae_probes import sae_probes
from isotrope.evaluation.target import target_of

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sae")
parser.add_argument("metric", choices=["sae_probes", "absorption"])
parser.add_argument("--tasks", default="sae-probes-quick")
parser.add_argument("--seeds", type=int, default=3, help="Of our probes, for absorption.")
args = parser.parse_args()
sae = isotrope.load(args.sae)
config = isotrope.EvalConfig(
    metrics=["sparse_probing", "absorption"], tasks=args.tasks, max_norm_ratio=np.inf
)
context = Evaluator(config)._context_for(target_of(sae, args.sae, config))
weights = {name: getattr(sae, name).detach() for name in ("W_enc", "b_enc", "W_dec", "b_dec")}
question = {"metric": args.metric, "weights": weights | {"k": sae.activation.k}}

if args.metric == "sae_probes":
    tasks = {
        task.name: (context.cache.last_tokens(context.texts_of(task), task.name)[0], task)
        for task in load_tasks(config)
    }
    question["tasks"] = {
        name: (x, torch.from_numpy(task.labels), task.training) for name, (x, task) in tasks.items()
    }

    def ours(rng=np.random.default_rng(0)):  # noqa: B008
        return [
            sae_probes(unit_latents(sae, x), task.labels, task.training, rng) for x, task in tasks.values()
        ]

    ours()  # compiles
    seconds, found = timed(ours)
else:
    absorption_module.FEWEST_LETTERS = 1  # Small models, which are quick to compare on, have few.
    x, letters = context.first_letters.x, context.first_letters.letters
    question |= {"x": x, "letters": list(map(torch.from_numpy, letters))}
    runs = [timed(lambda s=s: absorption(sae, FirstLetters.of(x, letters, s), s)) for s in range(args.seeds)]
    seconds, found = np.median([each for each, _ in runs]), [each for _, each in runs]
theirs, their_seconds = ask_peer("saebench", "more_metrics.py", **question)
table = [
    ["Figure", "isotrope", "Original", "Median gap of a task" if args.metric == "sae_probes" else "Our range"]
]
for key, values in theirs.items():
    own = np.array([each[key][0] for each in found])
    spread = np.median(np.abs(own - values)) if args.metric == "sae_probes" else np.ptp(own)
    table.append([key, *(f"{each:.4f}" for each in (own.mean(), np.mean(values), spread))])
print_table(*table, ["Seconds", f"{seconds:.1f}", f"{their_seconds:.1f}", f"{their_seconds / seconds:.1f}x"])
