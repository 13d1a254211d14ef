"""`isotrope study`: train, score and compare a grid of paired runs."""

import os
from typing import Any

from isotrope.commands.study.forecast import Forecast, forecast
from isotrope.commands.study.runner import Runner
from isotrope.config import StudyConfig
from isotrope.jobs import JobFolder
from isotrope.paths import expanded
from isotrope.reports.study import StudyReport, write_report
from isotrope.study.plan import read_plan


def run_study(
    file: str | os.PathLike[str], config: StudyConfig | None = None, /, **options: Any
) -> StudyReport | Forecast:
    """Run what the study in a TOML file still lacks, and write its report."""
    config = StudyConfig.of(config, options)
    plan = read_plan(expanded(file), config.out, config.runtime)
    if config.dry_run:
        return forecast(plan)
    # Each run guards its own settings, so the grid is free to grow.
    folder = JobFolder(config.out, "study.json", {})
    runner = Runner(plan, config.out)
    with folder.claimed():
        folder.update(defaults=plan.defaults.options, whitenings=plan.defaults.whitenings)
        runner.run()
        return folder.world.by_leader(lambda: write_report(plan, runner.results(), config.out))
