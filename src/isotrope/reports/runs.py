"""Finished or running runs side by side: their settings, curves, firing densities and scores."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from matplotlib.ticker import EngFormatter

from isotrope.errors import InputError
from isotrope.formats.common import without_paths
from isotrope.migrations import read_record
from isotrope.reports.page import Section
from isotrope.reports.scores import LABELS
from isotrope.reports.style import COLOURS, drawing
from isotrope.storage import check_version, entries_of, read_json
from isotrope.training.log import DENSITY, read_log
from isotrope.training.run import RECORD

_SCORES = {
    name: LABELS[name]
    for name in ("explained_variance", "ce_loss_score", "ce_loss_increase", "output_explained_variance", "l0")
}
_SCORES |= {"dead_share": "Share that never fires", "held_out_tokens": "Held-out tokens"}
_CURVES = {
    "explained_variance": "Explained variance",
    "reconstruction_loss": "Reconstruction loss",
    "l0": "L0",
    "dead_share": "Dead share",
    "lr": "Learning rate",
    "tokens_per_second": "Tokens per second",
}
# A curve is drawn as the means of at most this many stretches.
POINTS = 400


@dataclass(frozen=True)
class RunFiles:
    name: str
    record: dict[str, Any]
    settings: dict[str, Any]
    log: list[dict[str, Any]]
    density: dict[str, Any] | None

    @classmethod
    def read(cls, name: str, folder: Path) -> Self:
        if not (path := folder / RECORD).is_file():
            raise InputError(f"{folder} is not the folder of a run: it has no {RECORD}")
        record = read_record(path)
        with entries_of(path):
            origin = {
                key: record.get("source", {}).get(key) for key in ("model", "hook_name", "context", "data")
            }
            settings = {
                "whitening": record["settings"]["whitening"],
                **origin,
                **dict(_flat(record["recipe"])),
            }
        density = (
            check_version(read_json(folder / DENSITY), folder / DENSITY)
            if (folder / DENSITY).exists()
            else None
        )
        return cls(name, record, without_paths(settings), read_log(folder), density)

    @property
    def state(self) -> str:
        if self.record.get("finished"):
            return f"finished, {self.record['tokens']['trained_on']:,} tokens"
        steps = self.settings["steps"] + self.settings["closing_steps"]
        done = self.log[-1]["tokens"] if self.log else 0
        return f"unfinished, {done:,} of {steps * self.settings['batch_size']:,} tokens"


def _flat(options: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        yield from _flat(value, f"{name}: ") if isinstance(value, dict) else [(prefix + name, value)]


def _cell(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "–" if value in (None, []) else str(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def sections(runs: Sequence[RunFiles], figures: Path) -> Iterator[Section]:
    header = ["", *(run.name for run in runs)]
    scores = [
        [label, *(_cell(run.record.get("scores", {}).get(key)) for run in runs)]
        for key, label in _SCORES.items()
    ]
    caveats = [f"{run.name}: {each}" for run in runs for each in run.record.get("caveats", ())]
    text = "Each finished run on its own held-out tokens. isotrope eval compares SAEs on the same text."
    yield Section(
        "Scores",
        [text, *caveats],
        [header, ["State", *(run.state for run in runs)], *scores],
    )

    keys = dict.fromkeys(key for run in runs for key in run.settings)
    settings = [[key, *(_cell(run.settings.get(key)) for run in runs)] for key in keys]
    if differing := [row for row in settings if len(set(row[1:])) > 1]:
        yield Section("Settings that differ", rows=[header, *differing])
    if any(run.log for run in runs):
        yield Section(
            "Curves", ["Of the training batches."], figure=_draw_curves(figures / "curves.png", runs)
        )
    counted = [
        f"{run.name}: {run.density['never']:,} latents did not fire in {run.density['tokens']:,} tokens."
        if run.density
        else f"{run.name} has recorded none."
        for run in runs
    ]
    figure = _draw_densities(figures / "densities.png", runs) if any(run.density for run in runs) else None
    yield Section(
        "Firing density", ["Over the latest eighth of each run's training.", *counted], figure=figure
    )
    shared = [row[:2] for row in settings if row not in differing and row[1] != "–"]
    yield Section("Settings" + " that all share" * (len(runs) > 1), rows=[["", "Value"], *shared])


def _styles(runs: Sequence[RunFiles]) -> Iterator[tuple[RunFiles, dict[str, Any]]]:
    styles = itertools.cycle(itertools.product(("-", "--", ":", "-."), COLOURS))
    return (
        (run, {"linestyle": line, "color": colour, "label": run.name})
        for run, (line, colour) in zip(runs, styles, strict=False)
    )


def _draw_curves(path: Path, runs: Sequence[RunFiles]) -> Path:
    logged = dict.fromkeys(
        key for run in runs for line in run.log for key in line if key not in ("step", "tokens")
    )
    keys = [key for key in _CURVES | logged if key in logged]
    rows = -(-len(keys) // 3)
    with drawing(path, 12, 2.8 * rows + 0.5) as figure:
        lines = {}
        for number, key in enumerate(keys, 1):
            axes = figure.add_subplot(rows, 3, number, title=_CURVES.get(key, key), xlabel="tokens")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            for run, style in _styles(runs):
                if points := [(line["tokens"], line[key]) for line in run.log if key in line]:
                    stretches = np.array_split(np.array(points, float), min(len(points), POINTS))
                    (lines[run.name],) = axes.plot(
                        *np.array([each.mean(0) for each in stretches]).T, linewidth=1.2, **style
                    )
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=min(len(lines), 5))
    return path


def _draw_densities(path: Path, runs: Sequence[RunFiles]) -> Path:
    with drawing(path, 8, 3.6) as figure:
        axes = figure.add_subplot(
            xlabel="log₁₀ of the share of tokens on which a latent fires", ylabel="share of the latents"
        )
        steps, lowest = {}, 0.0
        for run, style in _styles(runs):
            if density := run.density:
                steps[run.name] = axes.stairs(
                    np.array(density["counts"]) / (run.settings["width"] * run.settings.get("layers", 1)),
                    density["edges"],
                    **style,
                )
                lowest = min(lowest, -np.log10(density["tokens"]) - 0.3)
        axes.set_xlim(lowest, 0)
        figure.legend(steps.values(), steps, loc="outside right center")
    return path
