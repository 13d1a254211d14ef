"""The figures of a study's report."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, StrMethodFormatter

from isotrope.reports.scores import HEADLINES, label_of
from isotrope.reports.style import COLOURS, MARKERS, drawing, log_axis
from isotrope.reports.wording import title
from isotrope.study.results import RunResult
from isotrope.study.statistics import Comparison

WIDTH = 12


def _panels(figure: Figure, keys: Sequence[str]) -> list[tuple[str, Any]]:
    panels = list(zip(keys, figure.subplots(1, len(keys), squeeze=False)[0], strict=True))
    for key, axes in panels:
        axes.set_title(label_of(key))
    return panels


def _keys(results: Sequence[RunResult]) -> list[str]:
    return [key for key in HEADLINES if any(key in result.final for result in results)]


def pairs(path: Path, comparison: Comparison) -> None:
    """The paper's Figures 3 and 4."""
    with drawing(path, WIDTH, 3.1) as figure:
        figure.suptitle(title(comparison))
        for (_, axes), each in zip(
            _panels(figure, [each.key for each in comparison.tested]), comparison.tested, strict=True
        ):
            axes.plot([0, 1], [each.before, each.after], color="0.65", linewidth=1, zorder=1)
            axes.plot([0, 1], [each.before.mean(), each.after.mean()], color="black", linewidth=2, zorder=2)
            for side, values in enumerate((each.before, each.after)):
                axes.scatter([side] * len(values), values, color=COLOURS[side], s=22, zorder=3)
            axes.set_xticks(
                [0, 1], [label.split(" = ", 1)[-1] for label in (comparison.baseline, comparison.condition)]
            )
            evidence = "too few seeds" if np.isnan(each.adjusted_p) else f"Holm p = {each.adjusted_p:.2g}"
            axes.set(xlim=(-0.3, 1.3), xlabel=f"Δ = {each.mean:+.3f}, {evidence}")


def _against(path: Path, results: Sequence[RunResult], conditions: Sequence[str], by_tokens: bool) -> None:
    colours = dict(zip(conditions, itertools.cycle(COLOURS), strict=False))
    markers = dict(
        zip(dict.fromkeys(each.run.comparison for each in results), itertools.cycle(MARKERS), strict=False)
    )
    with drawing(path, WIDTH, 3.2) as figure:
        for key, axes in _panels(figure, _keys(results)):
            for result in (each for each in results if key in each.final):
                points = result.by_tokens.items() if by_tokens else [(result.value("l0"), result.final)]
                x, y, low, high = np.array(
                    [
                        (at, *(scores[key][part] for part in ("value", "low", "high")))
                        for at, scores in points
                        if key in scores
                    ],
                    float,
                ).T  # type: ignore[literal-required]
                style = {"color": colours[result.run.condition], "marker": markers[result.run.comparison]}
                axes.errorbar(x, y, [y - low, high - y], markersize=4, elinewidth=0.6, alpha=0.85, **style)
            axes.set(xscale="log", xlabel="tokens seen" if by_tokens else "L0")
            # Wide enough for two labels, also where all points lie close together.
            low, high = axes.get_xlim()
            widening = max(4 * low / high, 1) ** 0.5
            axes.set_xlim(low / widening / 1.2, high * widening * 1.2)
            log_axis(axes.xaxis, EngFormatter(sep=""), (1, 2, 5) if high < 30 * low else (1, 3))
        handles = [Line2D([], [], color=colour, linewidth=4) for colour in colours.values()]
        handles += (Line2D([], [], color="0.3", marker=marker, linestyle="") for marker in markers.values())
        figure.legend(handles, [*colours, *markers], loc="outside lower center", ncols=min(len(handles), 6))


def against_l0(path: Path, results: Sequence[RunResult], conditions: Sequence[str]) -> None:
    _against(path, results, conditions, by_tokens=False)


def against_tokens(path: Path, results: Sequence[RunResult], conditions: Sequence[str]) -> None:
    _against(path, results, conditions, by_tokens=True)


def spectra(path: Path, spectra: dict[str, np.ndarray]) -> None:
    with drawing(path, 6, 3.4) as figure:
        axes = figure.subplots()
        for (place, variances), colour in zip(spectra.items(), itertools.cycle(COLOURS), strict=False):
            axes.loglog(
                np.arange(1, len(variances) + 1), variances / variances.mean(), color=colour, label=place
            )
        for axis in axes.xaxis, axes.yaxis:
            log_axis(axis, StrMethodFormatter("{x:g}"), (1,))
        axes.set(xlabel="principal component", ylabel="variance over the mean variance")
        axes.legend()
