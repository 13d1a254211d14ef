"""From a study's TOML file to its runs."""

import difflib
import itertools
import math
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from isotrope.activations.exclusion import SINK_RATIO
from isotrope.architectures import architecture_for, architecture_named
from isotrope.config import (
    INCIDENTAL,
    NOT_SYNTHETIC,
    WHITENING_OPTIONS,
    CollectConfig,
    EvalConfig,
    Runtime,
    SourceOptions,
    TrainConfig,
)
from isotrope.errors import InputError, explained
from isotrope.evaluation.metrics import check_metrics
from isotrope.migrations import VERSION_1_DEFAULTS, read_record
from isotrope.paths import expanded, matching
from isotrope.storage import digest
from isotrope.training.presets import text_options

MAX_RUNS = 10_000
_TABLES = "source", "store", "train", "grid", "compare", "tune", "eval"
_NOT_FOR_EVAL = {"out", "model", "layer", "json", "references", "transfer", "activations"}
_TEXT_OPTIONS = (
    "data",
    "split",
    "text_column",
    "context",
    "chat_template",
    "roles",
    "held_out_tokens",
    "data_seed",
    "recipe",
)
# For these a list is the value, and only a list of lists is an axis of the grid.
_LISTS = "roles", "data", "snapshots", "log_to", "prefixes", "betas"


@dataclass(frozen=True)
class PlannedRun:
    name: str
    options: TrainConfig  # as the file gives them
    text: SourceOptions  # the model and text behind the run
    store: CollectConfig | None
    pair: str = ""  # shared by the runs that differ only in their condition
    condition: str = ""
    comparison: str = ""  # the report's table
    tuned: str = ""  # shared by the runs that take one tuned learning rate: all seeds, at every rate
    trial: bool = False  # whether it is of the first seed, on which that rate is chosen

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
class Defaults:
    """What a study's file means by what it leaves out. Its folder records this for later releases."""

    options: dict[str, Any]
    whitenings: list[str]  # that are compared

    @classmethod
    def of(cls, out: Path) -> "Defaults":
        record = read_record(path) if (path := out / "study.json").is_file() else {}
        today = {name: value for name, value in TrainConfig.defaults().items() if name in VERSION_1_DEFAULTS}
        return cls(record.get("defaults", today), record.get("whitenings", ["none", "pca", "gentle"]))

    def under(self, options: dict[str, Any]) -> dict[str, Any]:
        implied = options.get("recipe") == "paper" or not options.keys().isdisjoint(WHITENING_OPTIONS)
        # Since format version 2, an SAE that is fine-tuned keeps its own.
        implied |= "init" in options and self.options["data_version"] > 1
        return {
            name: each for name, each in self.options.items() if not (name == "whitening" and implied)
        } | options


@dataclass(frozen=True)
class Plan:
    title: str
    runs: list[PlannedRun]
    conditions: list[str]  # the baseline first
    scoring: EvalConfig
    defaults: Defaults


def read_plan(path: Path, out: Path, runtime: dict[str, Any]) -> Plan:
    with explained(f"cannot read {path}", OSError, ValueError, RecursionError):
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
    shared, store, scoring, compare, tune = (
        _table(file, name) for name in ("train", "store", "eval", "compare", "tune")
    )
    check_metrics(EvalConfig(metrics=scoring.get("metrics", ())).metrics)
    defaults = Defaults.of(out)
    conditions, rates = _conditions(compare or {"whitening": defaults.whitenings}), _rates(tune)
    compared = {key for change in conditions.values() for key in change}
    training = compared | {key for table in (*sources, *grids, shared) for key in table}
    if tune and "lr" in training:
        raise InputError("'lr' is what the study tunes, so only [tune] may set it")
    if unused := scoring.keys() & _NOT_FOR_EVAL or (training | store.keys()) & {"out", "activations"}:
        raise InputError(f"a study sets '{min(unused)}' itself; leave it out")
    # Both sides of a pair must be scored on the same tokens.
    if compared.intersection(_TEXT_OPTIONS) and "data" not in scoring:
        raise InputError(f"to compare '{min(compared)}', give [eval] the data to score both sides on")
    if compared & {*_TEXT_OPTIONS, "max_norm_ratio", "precision"}:
        scoring = {"max_norm_ratio": SINK_RATIO} | scoring

    tables = [_crossed(shared, source, grid) for source in sources for grid in grids]
    total = len(conditions) * len(rates) * sum(math.prod(map(len, _axes(table).values())) for table in tables)
    if total > MAX_RUNS:
        raise InputError(f"the grid has {total:,} runs, and the limit is {MAX_RUNS:,}")
    runs: dict[tuple[str, ...], PlannedRun] = {}
    first_seeds: dict[str, int] = {}
    planned = partial(_run, store=store, folder=path.parent, out=out, defaults=defaults)
    for options in itertools.chain.from_iterable(map(_expanded, tables)):
        table = options.pop("table", None)
        if clash := options.keys() & compared:
            raise InputError(f"'{min(clash)}' is what the study compares, so only [compare] may set it")
        members = {label: options | change | runtime for label, change in conditions.items()}
        baseline = planned(next(iter(members.values())))
        table = str(table or _comparison(baseline.options))
        for (label, member), rate in itertools.product(members.items(), rates):
            run, tuned = planned(member | rate), planned(member | {"seed": 0}).name if tune else ""
            trial = bool(tune) and first_seeds.setdefault(tuned, run.options.seed) == run.options.seed
            runs[table, baseline.name, label, run.name] = replace(
                run, pair=baseline.name, condition=label, comparison=table, tuned=tuned, trial=trial
            )
    return Plan(
        title,
        list(runs.values()),
        list(conditions),
        EvalConfig(**_located(scoring, path.parent) | runtime),
        defaults,
    )


def _crossed(shared: dict[str, Any], source: dict[str, Any], grid: dict[str, Any]) -> dict[str, Any]:
    """Beside models, a synthetic source ignores what [train] says about text."""
    if source.get("synthetic"):
        shared = {key: value for key, value in shared.items() if key not in NOT_SYNTHETIC}
    return shared | source | grid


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
    if len(compare) > 1 and all(isinstance(change, dict) for change in compare.values()):
        return compare
    (option, values), *others = compare.items()
    if others or not isinstance(values, list) or len(set(map(str, values))) < 2:
        raise InputError(
            '[compare] takes one option with two or more values, whitening = ["none", "pca"], '
            "or two or more named conditions, half = { strength = 0.5 }"
        )
    return {f"{option} = {value}": {option: value} for value in values}


def _rates(tune: dict[str, Any]) -> list[dict[str, Any]]:
    if tune and (tune.keys() != {"lr"} or not isinstance(tune["lr"], list) or len(tune["lr"]) < 2):
        raise InputError("[tune] takes two or more learning rates: lr = [0.001, 0.003]")
    return [{"lr": rate} for rate in tune["lr"]] if tune else [{}]


def _axes(table: dict[str, Any]) -> dict[str, list[Any]]:
    if empty := [key for key, value in table.items() if value == [] and key not in _LISTS]:
        raise InputError(f"'{empty[0]}' is an empty list")
    lists = {key: value for key, value in table.items() if isinstance(value, list) and value}
    return {key: value for key, value in lists.items() if key not in _LISTS or isinstance(value[0], list)}


def _expanded(table: dict[str, Any]) -> Iterator[dict[str, Any]]:
    axes = _axes(table)
    return (table | dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _run(
    options: dict[str, Any], store: dict[str, Any], folder: Path, out: Path, defaults: Defaults
) -> PlannedRun:
    """Names come from paths as they are written, so that a study can be moved."""
    # Without a store, all seeds read the text in one order, so that the model runs once for them.
    written = TrainConfig.of(
        {} if store and not options.get("synthetic") else {"data_seed": 0},
        defaults.under(options) | {"out": out},
    )
    if not written.init:
        architecture_for(written)
    if not written.synthetic and (written.model is None or written.layer is None):
        raise InputError("each [[source]] needs a model and a layer, or synthetic = true")
    if written.is_joint:
        raise InputError("a study compares SAEs and transcoders, and no crosscoder or cross-layer transcoder")
    if written.is_per_layer or written.reads_every_layer:
        raise InputError("list the layers, as in layer = [2, 4, 6]; they share one pass over the model")
    place = "synthetic" if written.synthetic else f"{Path(written.model or '').name}-{written.layer}"
    collected = None
    if store and not written.synthetic:
        given: dict[str, Any] = text_options(written).model_dump() | {"seed": 0} | store
        key = digest(CollectConfig(**given, out=out).chosen(INCIDENTAL, defaults.options))
        collected = CollectConfig(
            **_located(given, folder), out=out / "activations" / _slug(f"{place}-{key[:6]}")
        )
    sparsity = "".join(
        f"-{name}={value:g}" for name in ("k", "l1", "l0") if (value := getattr(written, name))
    )
    key = digest([written.chosen(INCIDENTAL, defaults.options), collected and collected.out.name])
    shape = f"{written.arch}-{written.width or 'auto'}{sparsity}"
    name = _slug(f"{place}-{shape}-{written.whitening}-seed{written.seed}-{key[:6]}")
    config = TrainConfig.of(written, _located(options, folder) | {"out": out / "runs" / name})
    return PlannedRun(name, config, collected or text_options(config), collected)


def _slug(text: str) -> str:
    return re.sub(r"[^\w.=-]+", "_", text)


def _comparison(config: TrainConfig) -> str:
    architecture = architecture_named(config.arch)
    name = (architecture.label if "label" in vars(architecture) else None) or architecture.name
    name += " transcoder" * config.transcode + ", synthetic" * config.synthetic
    return f"{name} at equal {'λ' if config.l1 else 'L0'}" if architecture.sparsity == "l1" else name


def _located(options: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Relative paths start at the study file, where they lead to something from there."""

    def locate(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(locate, value))
        found = isinstance(value, str) and value and matching(value, folder)
        return str((folder / expanded(value)).resolve()) if found else value

    return options | {
        key: locate(options[key])
        for key in ("data", "tasks", "model", "init", "chat_template")
        if key in options
    }
