"""Our figures and times beside sae-bench's, for a TopK SAE. Exits non-zero on a mismatch."""

import argparse
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from harness import ask_peer, print_table, timed
from ours import padded_activations

import isotrope
from isotrope.commands.evaluate import Evaluator, load_tasks
from isotrope.evaluation.prepared import Binary
from isotrope.evaluation.scoring import score
from isotrope.evaluation.tasks import SPLITS
from isotrope.text.documents import SAMPLE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sae")
parser.add_argument(
    "--task", default=SAMPLE.with_name("tasks") / "novel_and_voice.jsonl.gz", help="With a confound."
)
parser.add_argument("--texts-per-class", type=int, default=200)
parser.add_argument("--sizes", type=int, nargs="+", default=[2, 5, 10, 20, 50, 100, 500])
parser.add_argument("--seeds", type=int, default=5, help="End-to-end runs of sae-bench.")
args = parser.parse_args()

cache = tempfile.TemporaryDirectory()
# sae-bench's standard run also has ten batches for the other core figures to each one for the CE score.
options = {"data": "sample", "tokens": 10 * 2048, "ce_tokens": 2048, "tasks": args.task, "cache": cache.name}
config = isotrope.EvalConfig(
    **options,
    texts_per_class=args.texts_per_class,
    precision="float32",
    max_norm_ratio="inf",
    device="cpu",
    quiet=True,
)
sae, (task,) = isotrope.load(args.sae), load_tasks(config)
task.pairs = task.pairs[:1]
evaluator = Evaluator(config, tasks=[task])
(_,) = evaluator.each({"sae": sae})
context = evaluator._context
task = context.as_read(task)


def rescored(*metrics):
    with patch.object(context, "config", config.model_copy(update={"metrics": metrics})):
        return timed(lambda: score(context, {"sae": sae}, [task])[0])


seconds = {
    name: rescored(*name.split())[0]
    for name in ("core", "sparse_probing", "tpp", "scr", "sparse_probing tpp scr")
}

# Many seeds, so that our side of the end-to-end comparison adds little noise of its own.
context._prepared[task.name] = replace(context._prepared[task.name], seeds=20 if args.seeds else 1)
end_to_end = rescored("sparse_probing", "tpp", "scr")[1]

# For parity: one seed, and negatives in their stored order on both sides.
prepared = context._prepared[task.name] = replace(context._prepared[task.name], seeds=1)
in_order = SimpleNamespace(permutation=np.asarray)
prepared.classes = [
    [Binary(*(task.one_versus_rest(name, split, in_order) for split in SPLITS)) for name in task.classes]
]
with patch("isotrope.evaluation.scr.shows_bias", return_value=True):
    ours = rescored(*config.metrics)[1]

padded = padded_activations(context, task)


def arranged(pick):
    return {
        "classes": [{name: pick(group[split]) for name, group in task.classes.items()} for split in SPLITS],
        "pair": [
            [pick(side) for problem in task.pairs[0].problems(split).values() for side in problem]
            for split in SPLITS
        ],
    }


probes = {"tpp": prepared.class_probes[0], "scr": prepared.pair_probes[0][0]}
same, own = ask_peer(
    "saebench",
    "saebench_functions.py",
    weights=dict(sae.state_dict()),
    k=sae.activation.k,
    model_name=sae.metadata["model_name"],
    layer=context.hooked.point.block,
    contexts=torch.from_numpy(context.contexts.tokens),
    ce_batches=1,
    probes={
        name: [(torch.tensor(each.probe.weight), each.probe.bias) for each in row]
        for name, row in probes.items()
    },
    sizes=args.sizes,
    texts=arranged(lambda places: [task.texts[i] for i in places]),
    seeds=args.seeds,
    **arranged(lambda places: padded[places]),
)

rows, worst = [["Metric", "Figures", "Largest gap", "sae-bench, s", "isotrope, s", "Ratio"]], 0
for name, (theirs, figures) in same.items():
    # sae-bench's KL divergence is NaN where a probability underflows.
    gaps = {
        key: abs(
            ours.metrics.get(f"{key}_all_targets", ours.metrics.get(key, {"value": np.inf}))["value"] - value
        )
        / max(abs(value), 1)
        for key, value in figures.items()
        if np.isfinite(value)
    }
    key = max(gaps, key=gaps.get)
    worst = max(worst, gaps[key])
    rows.append(
        [
            name,
            f"{len(gaps)} of {len(figures)}",
            f"{gaps[key]:.0e} ({key})",
            f"{theirs:.1f}",
            f"{seconds[name]:.2f}",
            f"{theirs / seconds[name]:.1f}x",
        ]
    )
theirs, together = (
    sum(same[name][0] for name in ("sparse_probing", "tpp", "scr")),
    seconds["sparse_probing tpp scr"],
)
print_table(
    *rows,
    [
        "The three probe metrics together",
        "",
        "",
        f"{theirs:.1f}",
        f"{together:.2f}",
        f"{theirs / together:.0f}x",
    ],
)
if own:
    keys = (
        "sae_top_1_test_accuracy_training_scale",
        "scr_metric_threshold_20",
        "tpp_threshold_20_total_metric",
    )
    spreads = {key: [run[key] for run in own if key in run] for key in keys}
    print_table(
        ["End to end", "isotrope, mean of 20 seeds", f"sae-bench, {args.seeds} seeds"],
        *(
            [key, f"{end_to_end[key]:.3f}", f"{min(values):.3f} to {max(values):.3f}"]
            for key, values in spreads.items()
        ),
    )
sys.exit(worst > 1e-3)
