"""`isotrope eval`: score SAEs on SAEBench's metrics."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from isotrope.commands.given import Given, by_name, opened
from isotrope.config import EvalConfig
from isotrope.devices import use_device
from isotrope.errors import InputError, explained
from isotrope.evaluation.bench import Bench
from isotrope.evaluation.held_out import in_groups
from isotrope.evaluation.recovery import is_synthetic, score_synthetic
from isotrope.evaluation.saebench_tasks import saebench_tasks
from isotrope.evaluation.scoring import PROBE_METRICS, Scores, references, score
from isotrope.evaluation.subject import Subject, subject_of
from isotrope.evaluation.task_files import find_tasks, read_task
from isotrope.evaluation.tasks import Task
from isotrope.report.scores import Evaluation
from isotrope.sae import SAE
from isotrope.storage import read_json, write_json
from isotrope.text.contexts import Packed
from isotrope.text.documents import Documents
from isotrope.text.held_out import TrainedOn


def evaluate(
    saes: Given | Sequence[Given] | Mapping[str, Given], config: EvalConfig | None = None, /, **options: Any
) -> Evaluation:
    """Score one SAE, several, or several by name. The options are those of `EvalConfig`."""
    config = EvalConfig.of(config, options)
    if config.json_file:
        _check_output(config.json_file)
    named = by_name(saes)
    places = {name: place for place, name in enumerate(named)}
    scored = Evaluator(config).each(named)
    results = Evaluation(sorted(scored, key=lambda scores: places.get(scores.name, len(places))))
    if config.json_file:
        write_json(
            config.json_file, results.as_json() | {"config": config.as_json(exclude={"cache", "json_file"})}
        )
    return results


class Evaluator:
    """Keeps tasks, probes and the model between calls."""

    def __init__(
        self,
        config: EvalConfig,
        contexts: Packed | None = None,
        tasks: list[Task] | None = None,
        trained_on: Sequence[np.ndarray | None] = (),
    ) -> None:
        """`contexts` and `tasks` stand in for the text and the tasks that the config names.

        `trained_on` is the documents of other SAEs that these will be compared with.
        """
        self._trained_on = TrainedOn(trained_on)
        self.config, self._contexts, self._tasks = config, contexts, tasks
        self._device = use_device(config.device)
        self._bench: Bench | None = None
        if "core" in config.metrics and contexts is None:
            # A missing file should show before any long work.
            Documents(config.data, config.text_column, config.split)

    def each(self, saes: Mapping[str, Given]) -> Iterator[Scores]:
        """Scores as they finish, layer by layer."""
        subjects: dict[Subject, list[str]] = {}
        documents: list[np.ndarray | None] = [self._trained_on.keys]
        for name, given in saes.items():
            if is_synthetic(sae := self._load(given)):
                yield score_synthetic(name, sae, self.config)
            else:
                subjects.setdefault(subject_of(sae, name, self.config), []).append(name)
            # SAEs that stand side by side are scored on the same text, which none of them was trained on.
            documents.append(sae.training_documents)
            del sae
        if len((trained_on := TrainedOn(documents)).keys) > len(self._trained_on.keys):
            self._trained_on = trained_on
        with_references = set()
        for subject, names in subjects.items():
            bench = self._bench_for(subject)
            for name in names:
                bench.check(self._load(saes[name]), name)
            if self._tasks is None:
                self._tasks = load_tasks(self.config)
            remaining = iter(names)
            for group in in_groups(self._load(saes[name]) for name in names):
                yield from score(bench, [(next(remaining), sae) for sae in group], self._tasks)
            if self.config.references and (place := (subject.model, bench.tap.site)) not in with_references:
                with_references.add(place)
                yield from score(bench, references(bench, self._load(saes[names[0]])), self._tasks)

    def _load(self, given: Given) -> SAE:
        return opened(given, self._device, self.config.kernels)

    def _bench_for(self, subject: Subject) -> Bench:
        old = self._bench
        if old is None or old.subject != subject or old.trained_on is not self._trained_on:
            limits: dict[str, Any] = {"max_norm": subject.max_norm, "max_norm_ratio": subject.max_norm_ratio}
            tap = old.tap if old and replace(old.subject, **limits) == subject else subject.tap(self._device)
            self._bench = old = Bench(tap, subject, self.config, self._contexts, self._trained_on)
        return old


def load_tasks(config: EvalConfig) -> list[Task]:
    if not (metrics := set[str](config.metrics) & set(PROBE_METRICS)):
        return []
    files = find_tasks(config.tasks)
    stems = [file.name.split(".")[0] for file in files]
    names = [stem if stems.count(stem) == 1 else str(file) for stem, file in zip(stems, files, strict=True)]
    tasks = [
        read_task(file, name, config.texts_per_class, config.context, config.seed)
        for file, name in zip(files, names, strict=True)
    ]
    return tasks + (saebench_tasks(metrics, config.texts_per_class) if "saebench" in config.tasks else [])


def _check_output(path: Path) -> None:
    """Earlier results may be replaced; any other file may not."""
    try:
        ours = not path.exists() or read_json(path).keys() >= {"format_version", "results"}
    except InputError:
        ours = path.is_file() and not path.stat().st_size
    if not ours:
        raise InputError(f"{path} exists and holds something else; choose another --json")
    with explained(f"cannot write {path}", OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
