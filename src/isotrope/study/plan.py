"""From a study's TOML file to its runs."""

import difflib
import glob
import itertools
import math
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrope.config import CollectConfig, EvalConfig, Runtime, SourceOptions, TrainConfig
from isotrope.errors import InputError, explained
from isotrope.storage import digest
from isotrope.training.recipe import text_options

MAX_RUNS = 10_000
_TABLES = "source", "store", "train", "grid", "compare", "eval"
# For these a list is the value, not an axis of the grid.
_LISTS = "data", "snapshots"
_NOT_IN_NAME = {"out", "checkpoint_seconds", *Runtime.model_fields}


@dataclass(frozen=True)
class PlannedRun:
    name: str
    pair: str  # shared by the runs that differ only in their condition
    condition: str
    comparison: str  # the report's table
    options: TrainConfig  # as the file gives them
    text: SourceOptions  # the model and text behind the run
    store: CollectConfig | None

    @property
    def config(self) -> TrainConfig:
        """What `train` is called with."""
        if self.store is None:
            return self.options
        own = self.options.model_dump(
            exclude=set(SourceOptions.model_fields) - {"seed", "precision", *Runtime.model_fields}
        )
        return TrainConfig.of(own, {"activations": self.store.out})


@dataclass(frozen=True)
class Plan:
    title: str
    runs: list[PlannedRun]
    conditions: list[str]  # the baseline first
    scoring: EvalConfig


def read_plan(path: Path, out: Path, runtime: dict[str, Any]) -> Plan:
    with explained(f"cannot read {path}", OSError, ValueError):
        file = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    try:
        return _plan(_with_paths_from(path.parent, file), path.stem, out, runtime)
    except InputError as error:
        raise InputError(f"{path}: {str(error).replace('--', '')}") from None


def _plan(file: dict[str, Any], stem: str, out: Path, runtime: dict[str, Any]) -> Plan:
    title = str(file.pop("title", stem))
    for key in file.keys() - _TABLES:
        guess = difflib.get_close_matches(key.lower(), (*_TABLES, "title"), n=1)
        raise InputError(
            f"unknown key '{key}'; "
            + (f"did you mean '{guess[0]}'?" if guess else f"the tables are {', '.join(_TABLES)}")
        )
    sources, grids = _tables(file, "source"), _tables(file, "grid")
    shared, store, scoring, compare = (_table(file, name) for name in ("train", "store", "eval", "compare"))
    conditions = _conditions(compare or {"whitening": ["none", "pca"]})
    if idle := {"out", "activations", "model", "layer", "json", "references", "transfer"} & scoring.keys() | {
        "out",
        "activations",
    } & {key for table in (*sources, *grids, shared) for key in table}:
        raise InputError(f"a study sets '{min(idle)}' itself; leave it out")

    tables = [shared | source | grid for source in sources for grid in grids]
    total = len(conditions) * sum(math.prod(map(len, _axes(table).values())) for table in tables)
    if total > MAX_RUNS:
        raise InputError(f"the grid has {total:,} runs, and the limit is {MAX_RUNS:,}")
    runs: dict[tuple[str, str], PlannedRun] = {}
    for options in itertools.chain.from_iterable(map(_expanded, tables)):
        table_name = options.pop("table", None)
        if clash := options.keys() & next(iter(conditions.values())).keys():
            raise InputError(f"'{min(clash)}' is what the study compares, so only [compare] may set it")
        members = {
            label: _run(options | change | runtime, store, out) for label, change in conditions.items()
        }
        baseline = next(iter(members.values()))[1]
        pair = next(iter(members.values()))[0]
        for label, (name, config, text, collected) in members.items():
            runs[pair, label] = PlannedRun(
                name, pair, label, str(table_name or _comparison(baseline)), config, text, collected
            )
    return Plan(title, list(runs.values()), list(conditions), EvalConfig(**scoring | runtime))


def _tables(file: dict[str, Any], name: str) -> list[dict[str, Any]]:
    tables = value if isinstance(value := file.get(name, {}), list) else [value]
    if not tables or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"'{name}' should be a table, such as [{name}]")
    return tables


def _table(file: dict[str, Any], name: str) -> dict[str, Any]:
    if len(tables := _tables(file, name)) > 1:
        raise InputError(f"there can be only one [{name}]")
    return tables[0]


def _conditions(compare: dict[str, Any]) -> dict[str, dict[str, Any]]:
    (option, values), *others = compare.items()
    if others or not isinstance(values, list) or len(set(map(str, values))) < 2:
        raise InputError('[compare] takes one option with two or more values: whitening = ["none", "pca"]')
    return {f"{option} = {value}": {option: value} for value in values}


def _axes(table: dict[str, Any]) -> dict[str, list[Any]]:
    if empty := [key for key, value in table.items() if value == [] and key not in _LISTS]:
        raise InputError(f"'{empty[0]}' is an empty list")
    return {key: value for key, value in table.items() if isinstance(value, list) and key not in _LISTS}


def _expanded(table: dict[str, Any]) -> Iterator[dict[str, Any]]:
    axes = _axes(table)
    return (table | dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _run(
    options: dict[str, Any], store: dict[str, Any], out: Path
) -> tuple[str, TrainConfig, SourceOptions, CollectConfig | None]:
    # Without a store, all seeds read the text in one order, so that the model runs once for them.
    config = TrainConfig.of({} if store else {"data_seed": 0}, options | {"out": out})
    if config.model is None or config.layer is None:
        raise InputError("each [[source]] needs a model and a layer")
    place = f"{Path(config.model).name}-{config.layer}"
    text, collected = text_options(config), None
    if store:
        given: dict[str, Any] = text.model_dump() | {"seed": 0} | store
        key = digest(CollectConfig(**given, out=out).as_json(exclude=_NOT_IN_NAME, chosen=True))
        text = collected = CollectConfig(**given, out=out / "activations" / _slug(f"{place}-{key[:6]}"))
    sparsity = "".join(
        f"-{name}={getattr(config, name):g}" for name in ("k", "l1", "l0") if getattr(config, name)
    )
    key = digest([config.as_json(exclude=_NOT_IN_NAME, chosen=True), collected and collected.out.name])
    shape = f"{config.arch}-{config.width or 'auto'}{sparsity}"
    name = _slug(f"{place}-{shape}-{config.whitening}-seed{config.seed}-{key[:6]}")
    return name, TrainConfig.of(config, {"out": out / "runs" / name}), text, collected


def _slug(text: str) -> str:
    return re.sub(r"[^\w.=-]+", "_", text)


def _comparison(config: TrainConfig) -> str:
    return "TopK" if config.arch == "topk" else "ReLU at equal λ" if config.l1 else "ReLU at equal L0"


def _with_paths_from(folder: Path, value: Any, key: str = "") -> Any:
    """Relative paths start at the study file, where they lead to something from there."""
    if isinstance(value, dict):
        return {name: _with_paths_from(folder, each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_paths_from(folder, each, key) for each in value]
    if (
        key in ("data", "tasks", "model")
        and isinstance(value, str)
        and glob.glob(value, root_dir=folder, recursive=True)
    ):
        return str((folder / value).resolve())
    return value
