"""One training run and its folder."""

import json
import math
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from isotrope.activations.batches import Cursor
from isotrope.activations.source import Source, training_documents
from isotrope.config import MODEL_ONLY, WHITENING_OPTIONS, TrainConfig
from isotrope.errors import InputError, explained
from isotrope.formats import load, saelens, write_sae
from isotrope.jobs import JobFolder
from isotrope.paths import whereabouts
from isotrope.sae import SAE
from isotrope.storage import write_text
from isotrope.text.contexts import Contexts
from isotrope.text.held_out import TrainedOn
from isotrope.training.checkpoint import INDEX, save_checkpoint
from isotrope.training.recipe import Recipe
from isotrope.training.trackers import TRACKERS
from isotrope.training.trainer import STEPS_AHEAD, Downstream, Trainer
from isotrope.world import world

RECORD = "run.json"
# A run has blown up when its error is this many times both the data's variance and its own best.
BLOW_UP = 10
# It has diverged after this many such log lines in a row; one odd batch should not end it.
PATIENCE = 3


class Diverged(InputError):
    def __init__(self, reasons: dict[Path, str]) -> None:
        super().__init__("; ".join(f"{folder} {reason}" for folder, reason in reasons.items()))
        self.reasons = reasons


class Run:
    trainer: Trainer
    cursor: Cursor  # of the window that holds its next batch, or of an earlier one

    def __init__(self, config: TrainConfig, folder: JobFolder, recipe: Recipe, source: Source) -> None:
        self.config, self.folder, self.recipe = config, folder, recipe
        self.checkpoint_folder, self._log_path = config.out / "checkpoint", config.out / "log.jsonl"
        self.world = world()
        self.figures: dict[str, float] = {}
        self._best_error, self._blown_up = math.inf, 0
        self.source = source
        self.closing_text: Contexts | None = None
        self._log_every = max(min(recipe.steps // 100, STEPS_AHEAD), 1)
        self._snapshots = {tokens: max(tokens // recipe.batch_size, 1) for tokens in config.snapshots}
        if min(recipe.width, recipe.batch_size) < self.world.size:
            raise InputError(f"--width and --batch-size must be at least the {self.world.size} processes")
        if self._snapshots and max(self._snapshots.values()) > recipe.all_steps:
            raise InputError(f"--snapshots {max(config.snapshots):,} lies past the end of the run")

    def has_checkpoint(self) -> bool:
        return self.world.by_leader((self.checkpoint_folder / INDEX).exists)

    def begin(self, trainer: Trainer, cursor: Cursor) -> None:
        self.trainer, self.cursor = trainer, cursor
        idle = {
            name for name in MODEL_ONLY if name not in self.folder.settings and not self.config.changed(name)
        }
        self.folder.update(
            config=self.config.as_json(exclude=idle),
            source=asdict(self.source.provenance),
            model_folder=whereabouts(self.source.provenance.model, self.config.out),
            recipe=asdict(self.recipe),
            id=self.folder.record.get("id") or uuid.uuid4().hex,
        )
        self._saved_at = self._began_at = time.monotonic()
        self._saved_step = self._first_step = trainer.steps_done
        self.world.by_leader(self._trim_log)

    @contextmanager
    def tracked(self) -> Iterator[None]:
        def start() -> None:
            trackers = (
                TRACKERS[name](self.config.out, self.folder.record, self._first_step)
                for name in self.config.log_to
            )
            self._trackers = list(map(stack.enter_context, trackers))

        with ExitStack() as stack:
            self.world.by_leader(start)
            yield

    def _trim_log(self) -> None:
        """Steps past the checkpoint are about to be logged again, and the last line may be cut short."""
        lines = self._log_path.read_text().splitlines(keepends=True) if self._log_path.exists() else []
        whole = (line for line in lines if line.endswith("}\n"))
        write_text(
            self._log_path, "".join(line for line in whole if json.loads(line)["step"] <= self._saved_step)
        )

    def step(self, z: Tensor, cursor: Cursor, downstream: Downstream | None = None) -> None:
        self.trainer.step(z, downstream)
        self.cursor, done = cursor, self.trainer.steps_done
        for tokens in (tokens for tokens, step in self._snapshots.items() if step == done):
            self._save(self.config.out / "snapshots" / str(tokens))
        if done == self._first_step + 1:
            self._best_error = 1 - self.trainer.report()["explained_variance"]
        if done % self._log_every == 0 or done in (self.recipe.steps, self.recipe.all_steps):
            self._log()
            due = any(self.world.gather(time.monotonic() - self._saved_at > self.config.checkpoint_seconds))
            if due and not self._blown_up:
                self.checkpoint()

    def _log(self) -> None:
        self.figures = self.trainer.report()
        error = 1 - self.figures["explained_variance"]
        self._blown_up = self._blown_up + 1 if error > BLOW_UP * max(self._best_error, 1) else 0
        self._best_error = min(self._best_error, error)
        if not math.isfinite(error) or self._blown_up == PATIENCE:
            raise self._diverged()
        step, batch = self.trainer.steps_done, self.recipe.batch_size
        rate = (step - self._first_step) * batch / (time.monotonic() - self._began_at)
        line: dict[str, Any] = {
            "step": step,
            "tokens": step * batch,
            **self.figures,
            "tokens_per_second": round(rate),
        }
        self.world.by_leader(lambda: self._append(line))

    def _append(self, line: dict[str, Any]) -> None:
        with explained(f"cannot write {self._log_path}", OSError), self._log_path.open("a") as log:
            log.write(json.dumps(line) + "\n")
        for track in self._trackers:
            track(line, line["step"])

    def _diverged(self) -> Diverged:
        kept = "; its last good checkpoint is kept" if self.has_checkpoint() else ""
        return Diverged(
            {self.config.out: f"diverged by step {self.trainer.steps_done}{kept}; try a lower --lr"}
        )

    def checkpoint(self) -> None:
        if self.trainer.steps_done > self._saved_step:
            if self._blown_up or not self.trainer.is_finite():
                raise self._diverged()
            save_checkpoint(self.checkpoint_folder, self.trainer, self.cursor)
        self._saved_at, self._saved_step = time.monotonic(), self.trainer.steps_done

    def _save(self, folder: Path) -> None:
        if self._blown_up or not self.trainer.is_finite():
            raise self._diverged()
        sae = self.trainer.folded().joined(lambda rows: self.world.joined(rows, self.recipe.width))
        self._describe(sae)

        def write() -> None:
            with explained(f"cannot create {folder}", OSError):
                folder.mkdir(parents=True, exist_ok=True)
            write_sae(sae, folder)

        self.world.by_leader(write)

    @cached_property
    def _earlier(self) -> tuple[int, np.ndarray | None]:
        """The tokens and the documents that the SAE of --init was trained on."""
        if not self.config.init:
            return 0, None
        sae = load(self.config.init)
        return sae.metadata.get("training_tokens") or 0, sae.training_documents

    def _describe(self, sae: SAE) -> None:
        earlier_tokens, earlier_documents = self._earlier
        sae.metadata = saelens.describe(self.source.provenance, self.source.exclusion) | {
            "training_architecture": self.recipe.arch,
            "whitening": self.config.whitening,
            "training_tokens": earlier_tokens + self._tokens_seen,
        }
        sae.metadata["isotrope"] |= self.config.model_dump(include=set(WHITENING_OPTIONS))
        closing = self.closing_text.training_documents() if self.closing_text else None
        documents = [training_documents(self.source), closing, earlier_documents]
        if any(each is not None for each in documents):
            sae.training_documents = TrainedOn(documents).keys

    @property
    def _tokens_seen(self) -> int:
        return self.trainer.steps_done * self.recipe.batch_size

    def finish(self, end: Cursor) -> None:
        self.trainer.release_optimiser()
        self._save(self.config.out)
        tokens = {"trained_on": self._tokens_seen, "epochs": end.epoch + 1, "read": asdict(end.counts)}
        self.folder.update(trained=True, tokens=tokens)
        self.world.by_leader(lambda: shutil.rmtree(self.checkpoint_folder, ignore_errors=True))
        del self.trainer
