"""From a study's TOML file to its runs."""

import difflib
import glob
import itertools
import math
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from isotrope.config import INCIDENTAL, CollectConfig, EvalConfig, Runtime, SourceOptions, TrainConfig
from isotrope.errors import InputError, explained
from isotrope.storage import digest
from isotrope.training.recipe import text_options

MAX_RUNS = 10_000
_TABLES = "source", "store", "train", "grid", "compare", "eval"
_NOT_FOR_EVAL = {"out", "model", "layer", "json", "references", "transfer"}
_TEXT_OPTIONS = "data", "split", "text_column", "context", "held_out_tokens", "data_seed", "recipe"
# For these a list is the value, not an axis of the grid.
_LISTS = "data", "snapshots", "log_to"


@dataclass(frozen=True)
class PlannedRun:
    name: str
    options: TrainConfig  # as the file gives them
    text: SourceOptions  # the model and text behind the run
    store: CollectConfig | None
    pair: str = ""  # shared by the runs that differ only in their condition
    condition: str = ""
    comparison: str = ""  # the report's table

    @property
    def config(self) -> TrainConfig:
        """What `train` is called with."""
        if self.store is None:
            return self.options
        own = self.options.model_dump(
            exclude_unset=True,
            exclude=set(SourceOptions.model_fields) - {"seed", "precision", *Runtime.model_fields},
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
        return _plan(file, path, out, runtime)
    except InputError as error:
        raise InputError(f"{path}: {str(error).replace('--', '')}") from None


def _plan(file: dict[str, Any], path: Path, out: Path, runtime: dict[str, Any]) -> Plan:
    title = str(file.pop("title", path.stem))
    for key in file.keys() - _TABLES:
        guess = difflib.get_close_matches(key.lower(), (*_TABLES, "title"), n=1)
        raise InputError(
            f"unknown key '{key}'; "
            + (f"did you mean '{guess[0]}'?" if guess else f"the tables are {', '.join(_TABLES)}")
        )
    sources, grids = _tables(file, "source"), _tables(file, "grid")
    shared, store, scoring, compare = (_table(file, name) for name in ("train", "store", "eval", "compare"))
    conditions = _conditions(compare or {"whitening": ["none", "pca"]})
    training = {key for table in (*sources, *grids, shared, compare) for key in table}
    if idle := scoring.keys() & _NOT_FOR_EVAL or training & {"out", "activations"}:
        raise InputError(f"a study sets '{min(idle)}' itself; leave it out")
    # Both sides of a pair must be scored on the same tokens.
    if compare.keys() & _TEXT_OPTIONS and "data" not in scoring:
        raise InputError(f"to compare '{min(compare)}', give [eval] the data to score both sides on")
    if compare.keys() & {*_TEXT_OPTIONS, "max_norm_ratio", "precision"}:
        scoring = {"max_norm_ratio": SourceOptions().max_norm_ratio} | scoring

    tables = [shared | source | grid for source in sources for grid in grids]
    total = len(conditions) * sum(math.prod(map(len, _axes(table).values())) for table in tables)
    if total > MAX_RUNS:
        raise InputError(f"the grid has {total:,} runs, and the limit is {MAX_RUNS:,}")
    runs: dict[tuple[str, str, str], PlannedRun] = {}
    for options in itertools.chain.from_iterable(map(_expanded, tables)):
        table = options.pop("table", None)
        if clash := options.keys() & next(iter(conditions.values())).keys():
            raise InputError(f"'{min(clash)}' is what the study compares, so only [compare] may set it")
        members = [
            _run(options | change | runtime, store, path.parent, out) for change in conditions.values()
        ]
        pair, table = members[0].name, str(table or _comparison(members[0].options))
        for label, member in zip(conditions, members, strict=True):
            runs[table, pair, label] = replace(member, pair=pair, condition=label, comparison=table)
    return Plan(
        title, list(runs.values()), list(conditions), EvalConfig(**_located(scoring, path.parent) | runtime)
    )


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


def _run(options: dict[str, Any], store: dict[str, Any], folder: Path, out: Path) -> PlannedRun:
    """Names come from paths as they are written, so that a study can be moved."""
    # Without a store, all seeds read the text in one order, so that the model runs once for them.
    written = TrainConfig.of({} if store else {"data_seed": 0}, options | {"out": out})
    if written.model is None or written.layer is None:
        raise InputError("each [[source]] needs a model and a layer")
    place, collected = f"{Path(written.model).name}-{written.layer}", None
    if store:
        given: dict[str, Any] = text_options(written).model_dump() | {"seed": 0} | store
        key = digest(CollectConfig(**given, out=out).as_json(exclude=INCIDENTAL, chosen=True))
        collected = CollectConfig(
            **_located(given, folder), out=out / "activations" / _slug(f"{place}-{key[:6]}")
        )
    sparsity = "".join(
        f"-{name}={value:g}" for name in ("k", "l1", "l0") if (value := getattr(written, name))
    )
    key = digest([written.as_json(exclude=INCIDENTAL, chosen=True), collected and collected.out.name])
    shape = f"{written.arch}-{written.width or 'auto'}{sparsity}"
    name = _slug(f"{place}-{shape}-{written.whitening}-seed{written.seed}-{key[:6]}")
    config = TrainConfig.of(written, _located(options, folder) | {"out": out / "runs" / name})
    return PlannedRun(name, config, collected or text_options(config), collected)


def _slug(text: str) -> str:
    return re.sub(r"[^\w.=-]+", "_", text)


def _comparison(config: TrainConfig) -> str:
    return "TopK" if config.arch == "topk" else "ReLU at equal λ" if config.l1 else "ReLU at equal L0"


def _located(options: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Relative paths start at the study file, where they lead to something from there."""

    def locate(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(locate, value))
        found = isinstance(value, str) and next(glob.iglob(value, root_dir=folder, recursive=True), None)
        return str((folder / value).resolve()) if found else value

    return options | {
        key: locate(options[key]) for key in ("data", "tasks", "model", "init") if key in options
    }
