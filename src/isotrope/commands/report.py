"""`isotrope report`: one page for finished or running runs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from isotrope.commands.given import by_name, with_layers_apart
from isotrope.config import ReportConfig
from isotrope.errors import InputError
from isotrope.jobs import JobFolder
from isotrope.paths import expanded, short_names
from isotrope.reports.page import write_page
from isotrope.reports.runs import RunFiles, sections

RunFolder = str | os.PathLike[str]


def report(
    runs: RunFolder | Sequence[RunFolder] | Mapping[str, RunFolder],
    config: ReportConfig | None = None,
    /,
    **options: Any,
) -> Path:
    """Write a page for one run's folder, several, or several by name, and return its path."""
    config, named = ReportConfig.of(config, options), with_layers_apart(by_name(runs), transcoders_too=True)
    folders = [expanded(each) for each in named.values() if isinstance(each, str | os.PathLike)]
    if not folders or len(folders) < len(named):
        raise InputError("report takes the folders of one or more runs")
    names = (
        list(named)
        if isinstance(runs, Mapping) and not isinstance(runs, os.PathLike)
        else short_names(list(named))
    )
    files = [RunFiles.read(name, folder) for name, folder in zip(names, folders, strict=True)]
    folder = JobFolder(config.out, "report.json", {"report": "runs"})
    with folder.claimed():
        folder.update()
        (config.out / "figures").mkdir(exist_ok=True)
        return write_page(
            config.out,
            ", ".join(names[:4]) + " and more" * (len(names) > 4),
            list(sections(files, config.out / "figures")),
        )
