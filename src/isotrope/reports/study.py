"""A study's report: one self-contained page, with Markdown, CSV and PNG beside it."""

import csv
import io
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrope.config import SyntheticOptions
from isotrope.evaluation.metrics import TASK_METRICS, TOKEN_METRICS
from isotrope.formats.common import without_paths
from isotrope.progress import note
from isotrope.reports import study_figures, wording
from isotrope.reports.page import Section, write_page
from isotrope.reports.scores import ARTEFACTS, HEADLINES, LABELS, MEANINGS
from isotrope.storage import write_text
from isotrope.study.plan import Plan
from isotrope.study.results import RunResult
from isotrope.study.statistics import Comparison, compare

_METHOD = (
    "Seeds are the independent units: each counts once, with the mean of its pairs. Cells are the mean ± SEM "
    "over seeds. Δ is the mean paired difference, and p is from a two-sided paired t-test. Holm p adjusts "
    "for all tests of the headline metrics in this report, and * marks Holm p < 0.05. Intervals, and the "
    "rows below the headline ones, are not adjusted. All pairs are scored on the same texts, so the tests "
    "speak of these settings and texts, not of others. Bars in the figures are 95% intervals over texts and "
    "probe seeds."
)


@dataclass(frozen=True)
class StudyReport:
    page: Path
    results: list[RunResult]
    comparisons: list[Comparison]

    @property
    def failures(self) -> dict[str, str]:
        return {result.run.name: result.failure for result in self.results if result.failure}

    def __str__(self) -> str:
        lines = [
            *_verdicts(self.comparisons),
            *(f"Failed: {name}: {why}" for name, why in self.failures.items()),
        ]
        return "\n".join(
            [*(textwrap.fill(line, 110, subsequent_indent="  ") for line in lines), f"Report: {self.page}"]
        )


def _verdicts(comparisons: Sequence[Comparison]) -> list[str]:
    return [f"{each.table}. {wording.verdict(each)}" for each in comparisons]


def write_report(plan: Plan, results: list[RunResult], out: Path) -> StudyReport:
    comparisons = compare(
        results,
        plan.conditions,
        [*HEADLINES, *(name for name in TOKEN_METRICS if name not in LABELS)],
        [key for key in LABELS if key not in HEADLINES],
    )
    report = StudyReport(out / "report.html", results, comparisons)
    if report.page.exists() and not any(result.final for result in results):
        note("Nothing was scored, so the earlier report is left as it is.")
        return report
    (out / "figures").mkdir(exist_ok=True)
    write_page(out, plan.title, list(_sections(report, plan, out / "figures")))
    _write_csv(out / "runs.csv", [row for result in results for row in _run_rows(result)])
    _write_csv(out / "comparisons.csv", [row for each in comparisons for row in _comparison_rows(each)])
    return report


def _sections(report: StudyReport, plan: Plan, figures: Path) -> Iterator[Section]:
    done = [result for result in report.results if result.final.keys() & HEADLINES.keys()]
    yield Section("What the data support", _verdicts(report.comparisons))
    if notes := {(each.run.name, note): None for each in report.results for note in each.notes}:
        yield Section("Notes on runs", rows=[["Run", "Note"], *map(list, notes)])
    if report.failures:
        yield Section("Failed runs", rows=[["Run", "Cause"], *map(list, report.failures.items())])
    for number, comparison in enumerate(report.comparisons, 1):
        if comparison.tested:
            study_figures.pairs(path := figures / f"pairs-{number}.png", comparison)
            yield Section(
                wording.title(comparison), [wording.verdict(comparison)], wording.table(comparison), path
            )
    if done:
        study_figures.against_l0(path := figures / "against-l0.png", done, plan.conditions)
        yield Section("Against sparsity", figure=path)
    if len({tokens for result in done for tokens in result.by_tokens}) > 1:
        followed = [result for result in done if len(result.by_tokens) > 1]
        study_figures.against_tokens(
            path := figures / "against-tokens.png", followed or done, plan.conditions
        )
        yield Section(
            "Against tokens seen",
            ["Snapshots are taken before the learning rate has run down."] * bool(followed),
            figure=path,
        )
    if spectra := {result.place: result.spectrum for result in done if result.spectrum is not None}:
        study_figures.spectra(path := figures / "spectrum.png", spectra)
        yield Section("The whitener's spectrum", figure=path)
    if done:
        keys = [
            key for key in ("l0", "frac_alive", *HEADLINES) if any(key in result.final for result in done)
        ]
        rows = [["Run", "Condition", "Tokens", *(LABELS[key] for key in keys)]]
        for each in done:
            cells = (_cell(key, each.value(key)) for key in keys)
            rows.append([each.run.name, each.run.condition, f"{max(each.by_tokens):,}", *cells])
        yield Section("Runs", rows=rows)
    yield from _tuning(report.results)
    skipped = dict.fromkeys(
        f"Skipped {what}: {why}." for result in report.results for what, why in result.skipped.items()
    )
    explained = [[LABELS[key], *MEANINGS[key]] for key in MEANINGS if any(key in each.final for each in done)]
    yield Section("The metrics", rows=[["Metric", "Better", "What it measures"], *explained])
    yield Section("Method", [*_data(plan), _METHOD, ARTEFACTS, *skipped])


def _data(plan: Plan) -> Iterator[str]:
    def names(paths: Sequence[str]) -> str:
        return ", ".join(dict.fromkeys(map(without_paths, paths)))

    if texts := [name for run in plan.runs if not run.options.synthetic for name in run.text.data]:
        scoring = plan.scoring
        scored = names(scoring.data) if "data" in scoring.model_fields_set else "documents held out from that"
        yield f"The SAEs were trained on {names(texts)}. Core figures are from {scored}."
        if not TASK_METRICS.keys().isdisjoint(scoring.metrics):
            yield f"Tasks: {names(scoring.tasks)}, with {scoring.texts_per_class:,} texts a class at most."


def _tuning(results: Sequence[RunResult]) -> Iterator[Section]:
    if not (tuned := list({each.run.tuned: each for each in results if each.trials}.values())):
        return
    rates = sorted(tuned[0].trials)
    rows = [["Run", "Condition", *(f"{rate:g}" for rate in rates), "Chosen"]]
    for each in tuned:
        cells, chosen = (_cell("", each.trials[rate]) for rate in rates), each.run.options.lr
        edge = ", at the edge" * (chosen in (rates[0], rates[-1]))
        rows.append([each.run.name, each.run.condition, *cells, f"{chosen:g}{edge}"])
    text = "Held-out explained variance of each setting's first seed. A rate at the edge may not be the best."
    yield Section("Learning rates", [text], rows)


def _cell(key: str, value: float | None) -> str:
    return "–" if value is None else f"{value:.1f}" if key == "l0" else f"{value:.3f}"


def _run_rows(result: RunResult) -> Iterator[dict[str, Any]]:
    run, options = result.run, result.run.options
    about = {"run": run.name, "pair": run.pair, "table": run.comparison, "condition": run.condition}
    about |= options.model_dump(include={"model", "layer", "arch", "k", "l1", "seed"})
    # Folder names can be private.
    about["model"] = Path(about["model"]).name if Path(about["model"] or "").is_absolute() else about["model"]
    synthetic = {
        name: getattr(options, name) if options.synthetic else None for name in SyntheticOptions.model_fields
    }
    for tokens, scores in result.by_tokens.items():
        for key, estimate in scores.items():
            yield about | {
                "target_l0": options.l0,
                "width": result.recipe["width"],
                "tokens": tokens,
                "metric": key,
                **estimate,
                "lr": result.recipe["lr"],
                **synthetic,
            }


def _comparison_rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    for each in comparison.tested + comparison.described:
        yield {
            "table": comparison.table,
            "baseline": comparison.baseline,
            "condition": comparison.condition,
            "metric": each.key,
            "pairs": each.pairs,
            "baseline_mean": float(each.before.mean()),
            "condition_mean": float(each.after.mean()),
            "delta": each.mean,
            "delta_low": each.interval[0],
            "delta_high": each.interval[1],
            "percent": each.percent,
            "p": each.p,
            "holm_p": each.adjusted_p,
            "seeds": each.seeds,
        }


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    text = io.StringIO()
    # The mark makes a spreadsheet read the file as UTF-8.
    text.write("\ufeff")
    csv.writer(text, lineterminator="\n").writerows([*rows[:1], *(map(_inert, row.values()) for row in rows)])
    write_text(path, text.getvalue())


def _inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return "" if isinstance(value, float) and math.isnan(value) else value
