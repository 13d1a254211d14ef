"""Collects, trains and scores what a plan still lacks. A failure stops only the runs that it touches."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from isotrope.activations.encoders import CAUSAL
from isotrope.activations.model_and_data import documents_of, open_model_and_text
from isotrope.activations.models import kind_if_known
from isotrope.commands.collect import collect_layers
from isotrope.commands.evaluate import Evaluator, load_tasks
from isotrope.commands.train import train_configs
from isotrope.config import CollectConfig, EvalConfig, Runtime, TrainConfig
from isotrope.errors import InputError
from isotrope.evaluation.sae_probes_tasks import QUICK, is_sae_probes, task_files
from isotrope.evaluation.task_files import files_of, find_tasks
from isotrope.evaluation.tasks import Task
from isotrope.fingerprints import fingerprint
from isotrope.formats.saelens import WHITENER
from isotrope.media.item import SUFFIXES
from isotrope.progress import note
from isotrope.storage import check_version, digest, read_json, stamped, write_json
from isotrope.study.plan import Plan, PlannedRun
from isotrope.study.results import RunResult
from isotrope.tensor_files import read_tensors
from isotrope.text.contexts import Packed
from isotrope.text.held_out import DOCUMENT_KEYS, TrainedOn, read_document_keys
from isotrope.training.run import RECORD, Diverged
from isotrope.world import alone, world


def media_of(plan: Plan) -> str | None:
    """Images or sounds, if that is what its models read."""
    models = dict.fromkeys(
        (run.options.model, run.options.revision) for run in plan.runs if run.options.changed("data")
    )
    return next((kind for each in models if (kind := kind_if_known(*each)) in SUFFIXES), None)


class Runner:
    def __init__(self, plan: Plan, out: Path) -> None:
        self.plan, self.out = plan, out
        self.scoring = EvalConfig.of(plan.scoring, {"cache": plan.scoring.cache or out / "cache"})
        self.failures: dict[str, str] = {}
        self.world = world()
        self._trials: dict[str, dict[float, float | None]] = {}
        own_text = "data" in plan.scoring.model_fields_set
        settings = plan.scoring.chosen({"cache", "cache_gb", "data", "tasks", *Runtime.model_fields})
        self._media = media_of(plan)
        found = find_tasks(plan.scoring.tasks, bool(self._media))
        files = [file for task in found for file, _ in files_of(task) if file.exists()]
        published = list(filter(is_sae_probes, plan.scoring.tasks))
        tasks = fingerprint([*files, *itertools.chain(*map(task_files, published))]) + QUICK * (
            published == [QUICK]
        )
        text = documents_of(plan.scoring, self._media or CAUSAL).identity() if own_text else None
        # Scores of an earlier format version were computed otherwise, and cannot stand beside today's.
        self._key = digest(stamped({"of": [settings, "saebench" in plan.scoring.tasks, tasks, text]}))[:8]

    def run(self) -> None:
        layers: dict[str, list[PlannedRun]] = {}
        for run in self.plan.runs:
            layers.setdefault(run.text.model_dump_json(), []).append(run)
        # A bad task file should show now, not after the training.
        unscored = any(
            not self._scores_path(run, None).exists() for run in self.plan.runs if not run.options.synthetic
        )
        tasks = load_tasks(self.scoring, bool(self._media)) if unscored else []
        distinct = [list({run.name: run for run in runs}.values()) for runs in layers.values()]
        passes: dict[str, list[PlannedRun]] = {}
        for run in itertools.chain(*distinct):
            passes.setdefault(run.text.model_dump_json(exclude={"layer", "input_layer", "out"}), []).append(
                run
            )
        names = {run.name for runs in passes.values() for run in self._trained(runs)}
        trained = [[run for run in runs if run.name in names] for runs in distinct]
        # All are trained first, so that the text that they are scored on is new to every one.
        folders = (run.options.out for runs in trained for run in runs)
        documents = TrainedOn(read_document_keys(each) for each in folders if (each / DOCUMENT_KEYS).exists())
        newly_scored = {run.name for runs in trained for run in self._score_pending(runs, tasks, documents)}
        # New runs may have been trained on some of the text that earlier ones were scored on.
        own_text, sharing = "data" in self.plan.scoring.model_fields_set, dict[object, list[PlannedRun]]()
        for number, runs in enumerate(trained):
            for run in runs:
                sharing.setdefault(run.options.model if own_text else number, []).append(run)
        for runs in sharing.values():
            self.world.by_leader(
                partial(self._forget_other_text, runs, [run for run in runs if run.name in newly_scored])
            )
        for runs in trained:
            self._score_pending([run for run in runs if run.name not in self.failures], tasks, documents)

    def _score_pending(
        self, runs: list[PlannedRun], tasks: list[Task], documents: TrainedOn
    ) -> list[PlannedRun]:
        pending = self.world.by_leader(lambda: list(filter(self._unscored, runs)))
        # Each process scores a share of the SAEs on its own.
        if own := pending[self.world.rank :: self.world.size]:
            with alone():
                self._attempt(own, partial(self._score, own, tasks, documents))
        for failures in self.world.gather(self.failures):
            self.failures |= failures
        return pending

    def _forget_other_text(self, runs: list[PlannedRun], newly_scored: list[PlannedRun]) -> None:
        def texts(some: list[PlannedRun]) -> dict[Path, str | None]:
            paths = (
                self._scores_path(run, tokens) for run in some for tokens in (None, *run.options.snapshots)
            )
            return {path: read_json(path)["about"].get("core_text") for path in paths if path.exists()}

        if latest := set(texts(newly_scored).values()):
            for path, text in texts(runs).items():
                if text not in latest:
                    path.unlink()

    def _trained(self, runs: list[PlannedRun]) -> list[PlannedRun]:
        """Trains the runs that share a pass over a model, and returns those to be scored."""
        if runs[0].store:
            one_each = {run.store: run for run in runs}
            self._isolating(list(one_each.values()), _collect)
            failed = {run.name: self.failures.get(one_each[run.store].name) for run in runs}
            self.failures |= {name: why for name, why in failed.items() if why}
            runs = [run for run in runs if not failed[run.name]]
        self._tune([run for run in runs if run.trial])
        runs = list(filter(self._is_chosen, runs))
        self._isolating([run for run in runs if run.name not in self.failures], _train)
        return [run for run in runs if run.name not in self.failures]

    def _tune(self, trials: Sequence[PlannedRun]) -> None:
        self._isolating(trials, _train)
        for run in trials:
            scores = {} if run.name in self.failures else read_json(run.options.out / RECORD)["scores"]
            self._trials.setdefault(run.tuned, {})[run.options.lr or 0] = scores.get("explained_variance")

    def _is_chosen(self, run: PlannedRun) -> bool:
        if not (tried := self._trials.get(run.tuned)):
            return True
        return run.options.lr == max(tried, key=lambda rate: tried[rate] or -math.inf)

    def _attempt(self, runs: Iterable[PlannedRun], action: Callable[[], object]) -> bool:
        try:
            action()
        except _survivable() as error:
            message = " ".join(str(error).split()) or type(error).__name__
            self.failures |= {run.name: message for run in runs}
            note(f"Failed: {message}")
            return False
        return True

    def _isolating(self, runs: Sequence[PlannedRun], action: Callable[[Sequence[PlannedRun]], None]) -> None:
        """All together. If that fails, each half on its own, until the failing runs stand alone."""
        if len(runs) == 1:
            self._attempt(runs, lambda: action(runs))
            return
        try:
            action(runs)
        except Diverged as error:
            # The others have finished, and these would only diverge again.
            self.failures |= {
                run.name: error.reasons[run.options.out] for run in runs if run.options.out in error.reasons
            }
        except _survivable():
            self._isolating(runs[: len(runs) // 2], action)
            self._isolating(runs[len(runs) // 2 :], action)

    def _scores_path(self, run: PlannedRun, snapshot: int | None) -> Path:
        """Named by the training's settings too, which include the data's content, in case it is redone."""
        record = run.options.out / RECORD
        key = digest([self._key, record.exists() and read_json(record)["settings"]])[:8]
        return self.out / "scores" / run.name / f"{snapshot or 'final'}-{key}.json"

    def _unscored(self, run: PlannedRun) -> dict[str, Path]:
        """Where scores are missing, and the SAE for each."""
        saes = {None: run.options.out} | {
            tokens: run.options.out / "snapshots" / str(tokens) for tokens in run.options.snapshots
        }
        return {
            os.fspath(path): sae
            for tokens, sae in saes.items()
            if not (path := self._scores_path(run, tokens)).exists()
        }

    def _score(self, runs: Sequence[PlannedRun], tasks: list[Task], trained_on: TrainedOn) -> None:
        # The study's file knows where a local model is now.
        model = runs[0].options.model
        scoring = EvalConfig.of(self.scoring, {"model": model} if model and Path(model).is_dir() else {})
        evaluator = Evaluator(scoring, self._held_out(runs[0]), tasks, trained_on)

        def score(some: Sequence[PlannedRun]) -> None:
            saes = {path: sae for run in some for path, sae in self._unscored(run).items()}
            names = {str(sae.relative_to(self.out / "runs")): path for path, sae in saes.items()}
            for scores in evaluator.each({name: saes[path] for name, path in names.items()}):
                Path(names[scores.name]).parent.mkdir(parents=True, exist_ok=True)
                write_json(Path(names[scores.name]), stamped(asdict(scores)))

        self._isolating(runs, score)

    def _held_out(self, run: PlannedRun) -> Packed | None:
        """Unless the study names other text, core figures come from what training set aside."""
        if "data" in self.plan.scoring.model_fields_set or run.options.synthetic:
            return None
        _, text = open_model_and_text(run.text)
        return text.held_out(self.scoring.context, self.scoring.tokens)

    def results(self) -> list[RunResult]:
        return [self._result(run) for run in self.plan.runs if self._is_chosen(run)]

    def _result(self, run: PlannedRun) -> RunResult:
        result = RunResult(run, failure=self.failures.get(run.name))
        result.trials = self._trials.get(run.tuned, {}) if run.trial else {}
        if result.failure or not self._scores_path(run, None).exists():
            return result
        record = read_json(run.options.out / RECORD)
        for snapshot in *sorted(run.options.snapshots), None:
            scores = check_version(read_json(path := self._scores_path(run, snapshot)), path)
            result.final = result.by_tokens[snapshot or record["tokens"]["trained_on"]] = scores["metrics"]
            result.skipped, result.notes = scores["skipped"], record.get("caveats", []) + scores["notes"]
        # Without the core metrics, training's own held-out L0 stands in.
        l0 = record["scores"]["l0"]
        result.final.setdefault("l0", {"value": l0, "low": None, "high": None})
        result.recipe = record["recipe"]
        if record["recipe"]["whiten"]:
            result.spectrum = read_tensors(run.options.out / WHITENER)["variances"].numpy()
        return result


def _survivable() -> type[Exception]:
    """Of several processes, all raise bad input together. Any other error would leave them out of step."""
    return Exception if world().size == 1 else InputError


def _collect(runs: Sequence[PlannedRun]) -> None:
    collect_layers([CollectConfig.continued(run.store, {}) for run in runs])


def _train(runs: Sequence[PlannedRun]) -> None:
    # Most trials are thrown away, so they are spared the model.
    train_configs(
        [TrainConfig.continued(run.config, {}) for run in runs], with_model=not any(run.tuned for run in runs)
    )
