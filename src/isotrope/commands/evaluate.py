"""`isotrope eval`: score SAEs on SAEBench's metrics."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from isotrope.activations.model_and_data import documents_of
from isotrope.commands.given import Given, LoadedSaes, by_name, with_layers_apart
from isotrope.config import EvalConfig
from isotrope.devices import use_device
from isotrope.errors import InputError, explained
from isotrope.evaluation.budget import Budget, announcement
from isotrope.evaluation.cache_room import TEXT, CacheRoom
from isotrope.evaluation.context import EvalContext
from isotrope.evaluation.held_out import in_groups
from isotrope.evaluation.metrics import TASK_METRICS, check_metrics, of_tokens
from isotrope.evaluation.recovery import is_synthetic, score_synthetic
from isotrope.evaluation.references import Basis
from isotrope.evaluation.sae_probes_tasks import is_sae_probes, sae_probes_tasks
from isotrope.evaluation.saebench_tasks import saebench_tasks
from isotrope.evaluation.scoring import Scores, references, score
from isotrope.evaluation.stored import score_stored
from isotrope.evaluation.target import EvalTarget, check_compatible, target_of
from isotrope.evaluation.task_files import find_tasks, read_task
from isotrope.evaluation.tasks import EVERYTHING, Task
from isotrope.media.item import SUFFIXES
from isotrope.media.items import media_under
from isotrope.paths import cache_folder
from isotrope.progress import note
from isotrope.reports.scores import Evaluation
from isotrope.sae import SAE
from isotrope.storage import read_json, write_json
from isotrope.text.contexts import Packed
from isotrope.text.held_out import TrainedOn


def evaluate(
    saes: Given | Sequence[Given] | Mapping[str, Given], config: EvalConfig | None = None, /, **options: Any
) -> Evaluation:
    """Score one SAE, several, or several by name. `activations` may also be a tensor or an array."""
    given = (
        options.pop("activations") if isinstance(options.get("activations"), Tensor | np.ndarray) else None
    )
    config = EvalConfig.of(config, options)
    if config.json_file:
        _check_output(config.json_file)
    # Transcoders are scored as a set, in the place of all their MLPs.
    named = with_layers_apart(by_name(saes), transcoders_too=False)
    places = {name: place for place, name in enumerate(named)}
    scored = Evaluator(config, activations=given).each(named, on_core=partial(_show_core, config))
    results = Evaluation(sorted(scored, key=lambda scores: places.get(scores.name, len(places))))
    if config.json_file:
        write_json(
            config.json_file,
            results.as_json() | {"config": config.as_json(exclude={"cache", "cache_gb", "json_file"})},
        )
    return results


def _show_core(config: EvalConfig, scored: list[Scores]) -> None:
    note(f"\n{Evaluation(scored).tables}\n", config.quiet)


class Evaluator:
    """Keeps tasks, probes and the model between calls."""

    def __init__(
        self,
        config: EvalConfig,
        contexts: Packed | None = None,
        tasks: list[Task] | None = None,
        trained_on: TrainedOn | None = None,
        activations: Any = None,
    ) -> None:
        """`contexts`, `tasks` and `activations` stand in for those that the config names.

        `trained_on` is the documents of other SAEs that these will be compared with.
        """
        check_metrics(config.metrics)
        self.config, self._contexts, self._tasks, self._activations = config, contexts, tasks, activations
        self._trained_on, self._device = trained_on or TrainedOn([]), use_device(config.device)
        self._context: EvalContext | None = None
        self._loaded_tasks: dict[bool, list[Task]] = {}
        self._comes_again = tasks is not None
        self._reads_text = activations is None and not config.activations
        if (
            of_tokens(config.metrics)
            and contexts is None
            and self._reads_text
            and not any(media_under(config.data))
        ):
            # A missing file should show before any long work.
            documents_of(config)

    def each(
        self, given: Mapping[str, Given], on_core: Callable[[list[Scores]], None] | None = None
    ) -> Iterator[Scores]:
        """Scores as they finish, layer by layer. `on_core` is as in `score`."""
        saes, targets = LoadedSaes(given, self._device, self.config.kernels), dict[EvalTarget, list[str]]()
        documents: list[np.ndarray | None] = [self._trained_on.keys]
        for name in given:
            documents.append((sae := saes[name]).training_documents)
            if self._reads_text and is_synthetic(sae):
                yield score_synthetic(name, sae, self.config)
            elif self._reads_text:
                targets.setdefault(target_of(sae, name, self.config), []).append(name)
        # SAEs that stand side by side are scored on the same text, which none of them was trained on.
        if len((trained_on := TrainedOn(documents)).keys) > len(self._trained_on.keys):
            self._trained_on = trained_on
        if not self._reads_text:
            yield from score_stored(
                {name: saes[name] for name in given}, self.config, self._activations, self._trained_on
            )

        with_references = set()
        for target, names in targets.items():
            context = self._context_for(target)
            for name in names:
                check_compatible(saes[name], name, context.hooked, self.config.transfer)
            tasks = self._tasks_for(context, may_fail=bool(on_core and of_tokens(self.config.metrics)))
            left, texts = list(names), max((len(task.texts) for task in tasks), default=0)
            for group in in_groups((saes[name] for name in names), texts):
                if len(left) == len(names):
                    self._plan(context, tasks, group, len(names))
                named: dict[str, SAE | Basis] = {left.pop(0): sae for sae in group}
                if (
                    self.config.references
                    and (place := (target.model, context.hooked.point)) not in with_references
                ):
                    with_references.add(place)
                    named = named | references(context, group[0]) | named
                yield from score(context, named, tasks, on_core)

    def _tasks_for(self, context: EvalContext, may_fail: bool) -> list[Task]:
        config, layout = self.config, context.hooked.layout
        if layout.is_joint:
            if config.references or not of_tokens(config.metrics):
                raise InputError(
                    f"{layout.kind} has only core figures and your own metrics, and no references"
                )
            return []
        if context.vocabulary.reads != "text" and not config.changed("tasks"):
            if not of_tokens(config.metrics):
                raise InputError(f"the model reads {context.vocabulary.reads}; give --tasks some with labels")
            return []
        if self._tasks is not None:
            return self._tasks
        if (of_media := context.hooked.files.kind in SUFFIXES) not in self._loaded_tasks:
            self._loaded_tasks[of_media] = load_tasks(config, of_media, may_fail)
        return self._loaded_tasks[of_media]

    def _plan(self, context: EvalContext, tasks: list[Task], first_group: list[SAE], saes: int) -> None:
        budget = Budget.of(context, tasks)
        context.cache.room.take(0)
        # A part of the tasks is worth its disk only if it is sure to be read again.
        context.keeps_tasks = budget.fits or self._comes_again or len(first_group) < saes
        if not self.config.quiet:
            note(announcement(context, budget, first_group[0], saes))

    def _context_for(self, target: EvalTarget) -> EvalContext:
        old = self._context
        if old is None or old.target != target or old.trained_on is not self._trained_on:
            limits: dict[str, Any] = {"max_norm": target.max_norm, "max_norm_ratio": target.max_norm_ratio}
            hooked = (
                old.hooked if old and replace(old.target, **limits) == target else target.hooked(self._device)
            )
            room = CacheRoom(self.config.cache or cache_folder(), self.config.cache_gb)
            self._context = old = EvalContext(
                hooked, target, self.config, self._contexts, self._trained_on, room
            )
        return old


def load_tasks(config: EvalConfig, of_media: bool = False, may_fail: bool = False) -> list[Task]:
    """`may_fail` is for those from the Hub. A fault in the user's own files is always an error."""
    if not (metrics := set(config.metrics) & set(TASK_METRICS)):
        return []
    files = find_tasks(config.tasks, of_media)
    stems = [file.name.split(".")[0] for file in files]
    names = [stem if stems.count(stem) == 1 else str(file) for stem, file in zip(stems, files, strict=True)]
    tasks = [
        read_task(file, name, config.texts_per_class, config.context, config.seed, of_media)
        for file, name in zip(files, names, strict=True)
    ]
    if "sparse_probing" in metrics:
        published = (task for name in filter(is_sae_probes, config.tasks) for task in sae_probes_tasks(name))
        tasks += {task.name: task for task in published}.values()
    if "saebench" in config.tasks and not of_media:
        folder = (config.cache or cache_folder()) / TEXT
        tasks += saebench_tasks(metrics, config.texts_per_class, folder, config.quiet)
    if not may_fail and (failed := [task for task in tasks if EVERYTHING in task.skipped]):
        raise InputError(failed[0].skipped[EVERYTHING])
    return tasks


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
