"""A dry run: what a study still has to do, with the memory and the disk that it needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from isotrope.activations.models import ModelFiles
from isotrope.commands.evaluate import load_tasks
from isotrope.commands.study.runner import media_of
from isotrope.config import CollectConfig, EvalConfig, TrainConfig
from isotrope.errors import InputError
from isotrope.evaluation.metrics import TASK_METRICS
from isotrope.layout import Layout
from isotrope.reports.text import aligned
from isotrope.storage import read_json
from isotrope.study.plan import Plan, PlannedRun
from isotrope.training.presets import make_recipe
from isotrope.training.trainer import memory_needed

SAEBENCH_TOKENS_PER_TEXT_PER_CLASS = 6000


class Job(NamedTuple):
    name: str
    state: str
    tokens: int = 0
    memory: int = 0
    disk: int = 0


@dataclass(frozen=True)
class Forecast:
    jobs: list[Job]

    @property
    def disk(self) -> int:
        return sum(job.disk for job in self.jobs if job.state == "to do")

    def __str__(self) -> str:
        rows = [
            [job.name, job.state, f"{job.tokens:,}", f"{job.memory / 1e9:,.2f}", f"{job.disk / 1e9:,.2f}"]
            for job in self.jobs
        ]
        table = aligned([["Job", "State", "Tokens", "Memory, GB", "Disk, GB"], *rows])
        return f"{table}\n\nWhat is left to do needs about {self.disk / 1e9:,.2f} GB of disk."


def forecast(plan: Plan) -> Forecast:
    scored = (
        0
        if all(run.options.synthetic for run in plan.runs)
        else _scored_tokens(plan.scoring, bool(media_of(plan)))
    )
    # Which rate wins a tuning is not known yet, so any one stands for it.
    runs = {run.name if run.trial else (run.pair, run.condition): run for run in plan.runs}.values()
    return Forecast(
        list({job.name: job for run in runs for job in _jobs(run, scored, plan.scoring.cache_gb)}.values())
    )


def _jobs(run: PlannedRun, scored_tokens: int, cache_gb: float) -> Iterator[Job]:
    options, state = run.options, _state(run.options)
    try:
        d, model_bytes = (
            (options.dimensions, 0) if options.synthetic else _size(options.model, options.revision)
        )
        layout = Layout.of(d + d * options.transcode, d * options.transcode)
        recipe = make_recipe(options, layout, run.store.tokens if run.store else None)
    except InputError as error:
        yield Job(run.name, str(error))
        return
    if store := run.store:
        # A row also has its scale, token, position and document.
        yield Job(
            f"collect {store.out.name}",
            _state(store),
            store.tokens,
            model_bytes,
            (layout.columns + 28) * store.tokens,
        )
    if model_bytes and state == "to do":
        name = f"read scoring text: {options.model} layer {options.layer}"
        cached = int(min(2 * layout.columns * scored_tokens, 1e9 * cache_gb))
        yield Job(name, state, scored_tokens, model_bytes, cached)
    memory = memory_needed(recipe) + (0 if run.store else model_bytes)
    yield Job(
        run.name,
        state,
        recipe.all_steps * recipe.batch_size,
        memory,
        8 * d * recipe.width * (1 + len(options.snapshots)),
    )


def _scored_tokens(scoring: EvalConfig, of_media: bool) -> int:
    """At most: as if every text filled its context."""
    own = load_tasks(
        EvalConfig.of(scoring, {"tasks": [name for name in scoring.tasks if name != "saebench"]}), of_media
    )
    from_hub = "saebench" in scoring.tasks and not TASK_METRICS.keys().isdisjoint(scoring.metrics)
    hub = from_hub * SAEBENCH_TOKENS_PER_TEXT_PER_CLASS * scoring.texts_per_class
    return scoring.tokens + hub + scoring.context * sum(len(task.texts) for task in own)


def _state(job: CollectConfig | TrainConfig) -> str:
    record = job.out / str(job.record_name)
    return "done" if record.exists() and read_json(record).get("finished") else "to do"


@cache
def _size(model: str, revision: str | None) -> tuple[int, int]:
    """Of the residual stream, and of the model in bytes."""
    files = ModelFiles(model, revision)
    # By the config's type, since the weights may not have been fetched yet.
    itemsize = (files.stated_dtype or torch.float32).itemsize
    return files.hidden_size, itemsize * sum(each.numel() for each in files.skeleton.parameters())
