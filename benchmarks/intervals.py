"""How often intervals cover the truth, and how often a study finds an effect where there is none.

Documents and labelled texts are drawn again and again from real ones, whose figures are computed once.
"""

import argparse
import itertools
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from harness import print_table

import isotrope
from isotrope.activations.divergence import loss_sums
from isotrope.commands.evaluate import Evaluator
from isotrope.evaluation.intervals import UNITS, estimates, for_units, mean_of, resample_weights
from isotrope.evaluation.metrics import TASK_METRICS
from isotrope.evaluation.prepared import PreparedTask
from isotrope.evaluation.target import target_of
from isotrope.evaluation.task_files import read_task, task_from_cells
from isotrope.evaluation.tasks import Task
from isotrope.reports.scores import HEADLINES
from isotrope.study.results import RunResult
from isotrope.study.statistics import compare
from isotrope.text.tables import read_rows

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sae", nargs="?", help="Without one, only the study is simulated.")
parser.add_argument("--data", help="Text that the SAE was not trained on.")
parser.add_argument("--task", help="A task with a confound and at least three classes.")
parser.add_argument("--repeats", type=int, default=200)
args, rng = parser.parse_args(), np.random.default_rng(0)


def coverage(found, truth):
    given = [each for each in found if each["low"] is not None]
    covered = sum(each["low"] <= truth <= each["high"] for each in given)
    return f"{covered / len(given):.0%} of {len(given)}" if given else "no interval"


def context_of(sae, **options):
    config = isotrope.EvalConfig(quiet=True, **options)
    return Evaluator(config)._context_for(target_of(sae, args.sae, config))


def document_sums(sae):
    """For each document: tokens, squared error and spread, targets, and clean, ablated and spliced loss."""
    context, sums = context_of(sae, data=args.data, tokens=128_000), {}
    mean = torch.cat([x[context.hooked.kept(x, ids)[0]] for ids, x, _ in context.core_batches()]).mean(0)
    for batch in context.core_batches():
        for ids, x, own in zip(*(each.split(2) for each in batch), strict=True):
            kept = context.hooked.kept(x, ids)[0]
            spliced = torch.where(kept[..., None], sae(x), x)
            logs = [context.hooked.logits(ids, each).log_softmax(-1) for each in (x, 0 * x, spliced)]
            ce = [
                loss_sums(logs[0], logs[0], each, ids, kept, context.hooked.exclusion.special_ids).ce
                for each in logs
            ]
            squares = [kept.sum(1), *(((x - y).square().sum(-1) * kept).sum(1) for y in (spliced, mean))]
            rows = torch.stack([*squares, ce[0][:, 0], *(each[:, 1] for each in ce)], 1).double().numpy()
            for document, row in zip(own[:, 64].tolist(), rows, strict=True):
                sums[document] = sums.get(document, 0) + row
    return np.stack(list(sums.values()))


def core_figures(totals):
    _, error, spread, targets, clean, ablated, spliced = totals.T
    return {
        "ce_loss_score": (ablated - spliced) / (ablated - clean),
        "ce_loss_increase": (spliced - clean) / targets,
        "explained_variance": 1 - error / spread,
    }


def core_rows(sae):
    pool = document_sums(sae)
    for tokens in 6000, 32_768, 102_400, 409_600:
        found = []
        for _ in range(10 * args.repeats):
            drawn = pool[rng.integers(len(pool), size=tokens // 50)]
            drawn = drawn[: np.searchsorted(drawn[:, 0].cumsum(), tokens) + 1]
            np.add.at(units := np.zeros((UNITS, pool.shape[1])), rng.integers(UNITS, size=len(drawn)), drawn)
            units = units[units[:, 0] > 0]
            found.append(
                estimates(for_units(core_figures(resample_weights(len(units), rng) @ units), units[:, 0]))
            )
        for key, truth in core_figures(pool.sum(0)).items():
            yield [HEADLINES[key], f"{tokens:,} tokens", coverage([each[key] for each in found], truth)]


def probe_rows(sae):
    context, pool = (
        context_of(sae, metrics="tpp", context=32),
        read_task(Path(args.task), "pool", 10**6, 32, 0),
    )
    pool, rows = context.as_read(pool), {row["text"]: row for row in read_rows(Path(args.task), ["text"])}
    whole, (latents,) = context.pooled(pool, [sae])
    residual, cells = whole.residual, {}
    for i, text in enumerate(pool.texts):
        cells.setdefault((rows[text]["label"], rows[text]["confound"]), []).append(i)
    for per_class in 40, 200, 2500:
        found = []
        for repeat in range(args.repeats):
            # A text is its number in the pool, and a count that keeps its copies apart.
            count = itertools.count()
            drawn = {
                cell: [[f"{i} {next(count)}" for i in rng.choice(texts, per_class * n // 5)] for n in (4, 1)]
                for cell, texts in cells.items()
            }
            task = task_from_cells(Task("task"), drawn, per_class)
            places = [int(text.split()[0]) for text in task.texts]
            prepared = PreparedTask(task, residual[places], np.zeros(len(places)), 3, repeat)
            own = replace(latents, pooled=latents.pooled[places])
            parts = [part for metric in TASK_METRICS.values() for part in metric(prepared, own)]
            parts = [figures for _, figures in parts if not isinstance(figures, str)]
            draws = {key: [each[key] for each in parts if key in each] for key in HEADLINES}
            found.append(estimates({key: mean_of(each) for key, each in draws.items() if each}))
        for key in dict.fromkeys(key for each in found for key in each):
            own = [each[key] for each in found if key in each]
            truth = np.mean([each["value"] for each in own])
            yield [HEADLINES[key], f"{per_class:,} texts a class", coverage(own, truth)]


def study(seeds, keys):
    """Six settings and three conditions with no effect. Settings share a seed's luck under a condition."""
    luck, results = rng.normal(size=(seeds, 3, len(keys))), []
    for seed, setting, condition in itertools.product(range(seeds), range(6), range(3)):
        values = setting + luck[seed, condition] + 0.3 * rng.normal(size=len(keys))
        options = SimpleNamespace(seed=seed)
        run = SimpleNamespace(pair=(seed, setting), condition=condition, comparison="", options=options)
        results.append(RunResult(run, final={key: {"value": x} for key, x in zip(keys, values, strict=True)}))
    return [each for comparison in compare(results, range(3), keys, []) for each in comparison.tested]


def study_rows():
    for seeds in 3, 5, 10:
        studies = [study(seeds, list(HEADLINES)[:6]) for _ in range(25 * args.repeats)]
        intervals = np.array([each.interval for differences in studies[:500] for each in differences])
        findings = np.mean([any(each.detected for each in differences) for differences in studies])
        yield [seeds, f"{findings:.1%}", f"{np.mean((intervals[:, 0] <= 0) & (intervals[:, 1] >= 0)):.1%}"]


if args.sae:
    sae = isotrope.load(args.sae)
    for wanted, rows in (args.data, core_rows), (args.task, probe_rows):
        if wanted:
            print_table(["Figure", "Size", "Intervals that cover"], *rows(sae))
else:
    print_table(["Seeds", "Studies with a finding", "Intervals that cover"], *study_rows())
