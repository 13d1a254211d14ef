"""Sparse probing alone beside sae-bench's, for a TopK SAE, on tasks of SAEBench's kinds and sizes.

The model's activations are ready on both sides: in memory for sae-bench, and in the cache for us.
"""

import argparse
import tempfile

from harness import ask_peer, print_table, timed
from ours import padded_activations

import isotrope
from isotrope.commands.evaluate import Evaluator, load_tasks
from isotrope.evaluation.scoring import score
from isotrope.evaluation.tasks import SPLITS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sae")
parser.add_argument("tasks", nargs="+")
parser.add_argument("--texts-per-class", type=int, default=2500)
args = parser.parse_args()
sae, rows = isotrope.load(args.sae), []
for file in args.tasks:
    with tempfile.TemporaryDirectory() as cache:
        options = {"tasks": file, "texts_per_class": args.texts_per_class, "metrics": "sparse_probing"}
        config = isotrope.EvalConfig(**options, cache=cache, device="cpu", quiet=True)
        (task,) = load_tasks(config)
        (_,) = (evaluator := Evaluator(config, tasks=[task])).each({"sae": sae})
        task, context = evaluator._context.as_read(task), evaluator._context
        context._prepared.clear()
        ours = timed(lambda context=context, task=task: score(context, {"sae": sae}, [task]))[0]
        padded = padded_activations(context, task)
    classes = [{name: padded[group[split]] for name, group in task.classes.items()} for split in SPLITS]
    del padded
    question = {"weights": dict(sae.state_dict()), "k": sae.activation.k, "classes": classes}
    theirs = ask_peer("saebench", "saebench_probing.py", **question)
    length = sum(map(len, context.texts_of(task))) / len(task.texts)
    rows.append([task.name, f"{len(task.texts):,}", f"{length:.0f}", theirs, ours])
rows.append(["All", "", "", *(sum(row[i] for row in rows) for i in (3, 4))])
print_table(
    ["Task", "Texts", "Tokens each", "sae-bench, s", "isotrope, s", "Ratio"],
    *([*about, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.1f}x"] for *about, theirs, ours in rows),
)
