"""A dry run: each run's time, memory and disk, from arithmetic and two rates measured on the device."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch

from isotrope.activations.models import ModelFiles
from isotrope.activations.sites import find_site
from isotrope.commands.evaluate import load_tasks
from isotrope.config import EvalConfig
from isotrope.devices import fast_dtype, pick_device
from isotrope.errors import InputError
from isotrope.evaluation.scoring import PROBE_METRICS
from isotrope.kernels.product import linear, packed
from isotrope.report.text import aligned
from isotrope.storage import read_json
from isotrope.study.plan import Plan, PlannedRun
from isotrope.training.recipe import make_recipe
from isotrope.training.run import RECORD
from isotrope.training.trainer import memory_needed

# A fixed penalty's L0 is not known beforehand.
ASSUMED_L0 = 100
# What attention, norms and activation functions add to a model's products.
MODEL_OVERHEAD = 1.45
SAEBENCH_TASK_TOKENS = 15_000_000


@dataclass(frozen=True)
class Forecast:
    rows: list[list[str]]
    seconds: float
    disk: float

    def __str__(self) -> str:
        total = (
            f"In all: about {_duration(self.seconds)} and {_gigabytes(self.disk)} of disk. Times are rough."
        )
        return f"{aligned([['Job', 'State', 'Time', 'Memory', 'Disk'], *self.rows])}\n\n{total}"


def forecast(plan: Plan) -> Forecast:
    device = pick_device(plan.scoring.device)
    flops, exact_flops = _product_rate(device, fast_dtype(device)), _product_rate(device, torch.float32)
    bandwidth = _bandwidth(device)
    with_text = not all(run.options.synthetic for run in plan.runs)
    scored_tokens = (_task_tokens(plan) if with_text else 0) + plan.scoring.tokens
    jobs: dict[str, tuple[str, float, float, float]] = {}
    # Which rate wins a tuning is not known yet, so any one stands for it.
    for run in {run.name if run.trial else (run.pair, run.condition): run for run in plan.runs}.values():
        options, place = run.options, f"{run.options.model} layer {run.options.layer}"
        try:
            d, before_tap, parameters = (
                (options.dimensions, 0, 0)
                if options.synthetic
                else _shape(str(options.model), options.layer, options.revision)
            )
            inputs = d * options.transcode
            recipe = make_recipe(options, d + inputs, run.store.tokens if run.store else None, inputs)
        except InputError as error:
            jobs[run.name] = str(error), 0, 0, 0
            continue
        tokens, weights = recipe.steps * recipe.batch_size, 8 * d * recipe.width
        per_token, todo = 2 * before_tap * MODEL_OVERHEAD / flops, not _finished(run)
        if todo and parameters:
            jobs[f"read scoring text: {place}"] = (
                "to do",
                scored_tokens * per_token,
                4 * parameters,
                2 * (d + inputs) * scored_tokens,
            )
        if run.store and not _is_finished(run.store.out / "store.json"):
            jobs[f"collect {run.store.out.name}"] = (
                "to do",
                run.store.tokens * per_token,
                4 * parameters,
                2 * (d + inputs) * run.store.tokens,
            )
        elif todo and parameters and not run.store:
            jobs[f"run the model: {place}, {tokens:,} tokens"] = (
                "to do",
                tokens * per_token,
                4 * parameters,
                0,
            )
        moved = 10 * weights + recipe.batch_size * d * (8 * (recipe.l0 or ASSUMED_L0) + 64)
        step = 2 * recipe.batch_size * d * recipe.width / flops + moved / bandwidth
        saes = 1 + len(options.snapshots)
        scoring = (
            saes
            * 2
            * (scored_tokens * d * recipe.width + plan.scoring.ce_tokens * (parameters - before_tap))
            / exact_flops
        )
        closing = (
            (options.closing_tokens or 0) * (6 * parameters - 4 * before_tap) * MODEL_OVERHEAD / exact_flops
        )
        state = "to do" if todo else "trained"
        jobs[run.name] = (
            state,
            todo * (recipe.steps * step + scoring + closing),
            memory_needed(recipe),
            todo * saes * weights,
        )
    rows = [
        [name, state, _duration(seconds), _gigabytes(memory), _gigabytes(disk)]
        for name, (state, seconds, memory, disk) in jobs.items()
    ]
    return Forecast(rows, sum(job[1] for job in jobs.values()), sum(job[3] for job in jobs.values()))


def _task_tokens(plan: Plan) -> float:
    """At most: as if every text filled its context."""
    scoring = plan.scoring
    local = load_tasks(
        EvalConfig.of(scoring, {"tasks": [name for name in scoring.tasks if name != "saebench"]})
    )
    hub = (
        SAEBENCH_TASK_TOKENS * scoring.texts_per_class / 2500
        if "saebench" in scoring.tasks and set(scoring.metrics) & set(PROBE_METRICS)
        else 0
    )
    return hub + scoring.context * sum(len(task.texts) for task in local)


def _finished(run: PlannedRun) -> bool:
    return _is_finished(run.options.out / RECORD)


def _is_finished(record: Path) -> bool:
    return record.exists() and bool(read_json(record).get("finished"))


@cache
def _shape(model: str, layer: int | str, revision: str | None) -> tuple[int, int, int]:
    """The residual's size, the parameters run before the tap, and all parameters."""
    files = ModelFiles(model, revision)
    site = find_site(files.skeleton, layer)
    blocks = files.skeleton.get_submodule(site.blocks)[: None if site.block is None else site.block + 1]
    count = [sum(each.numel() for each in part.parameters()) for part in (blocks, files.skeleton)]
    return files.config.get_text_config().hidden_size, count[0], count[1]


def _fastest(action: Callable[[], torch.Tensor]) -> float:
    def once() -> float:
        start = time.perf_counter()
        action().view(-1)[0].item()
        return time.perf_counter() - start

    return min(once() for _ in range(4))


def _product_rate(device: torch.device, dtype: torch.dtype) -> float:
    size = 2048 if device.type == "cpu" else 8192
    matrix = torch.ones(size, size, device=device, dtype=dtype if dtype.is_floating_point else torch.float32)
    weight = packed(matrix, dtype)
    return 2 * size**3 / _fastest(lambda: linear(matrix, weight))


def _bandwidth(device: torch.device) -> float:
    numbers = torch.ones(2**26, device=device)
    return 2 * numbers.nbytes / _fastest(numbers.neg_)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"
