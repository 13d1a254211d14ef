"""One training run and its folder."""

import math
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from isotrope.activations.batches import Cursor
from isotrope.activations.repeats import Repeats
from isotrope.activations.source import Source, training_documents
from isotrope.architectures.batch import Downstream
from isotrope.config import MODEL_ONLY, WHITENING_OPTIONS, TrainConfig
from isotrope.errors import InputError, explained
from isotrope.formats import load, saelens, write_sae
from isotrope.formats.common import unrecorded_data
from isotrope.jobs import JobFolder
from isotrope.recipe import Recipe
from isotrope.sae import SAE
from isotrope.text.contexts import Contexts
from isotrope.text.held_out import TrainedOn
from isotrope.training.checkpoint import INDEX, save_checkpoint
from isotrope.training.extension import earlier_sae, keep_earlier_sae
from isotrope.training.log import Callback, LogLine, open_log, write_density
from isotrope.training.trainer import STEPS_AHEAD, Trainer
from isotrope.world import world

RECORD = "run.json"
# A run has blown up when its error is this many times both the data's variance and its own best.
BLOW_UP = 10
# It has diverged after this many such log lines in a row; one odd batch should not end it.
PATIENCE = 3
# Firing is counted over this many stretches of a run.
DENSITY_STRETCHES = 8


class Diverged(InputError):
    def __init__(self, reasons: dict[Path, str]) -> None:
        super().__init__("; ".join(f"{folder} {reason}" for folder, reason in reasons.items()))
        self.reasons = reasons


class Run:
    trainer: Trainer  # while it is `running`
    kernels: dict[str, Any]  # the `name` of its back end, and the `reason` for it
    cursor: Cursor  # of the window that holds its next batch, or of an earlier one

    def __init__(
        self,
        config: TrainConfig,
        folder: JobFolder,
        recipe: Recipe,
        source: Source,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.config, self.folder, self.recipe, self.source = config, folder, recipe, source
        self.checkpoint_folder, self.world, self._callbacks = config.out / "checkpoint", world(), callbacks
        self.extends: dict[str, Any] | None = folder.record.get("extends")
        self.figures: dict[str, float] = {}
        self.closing_text: Contexts | None = None
        self._best_error, self._blown_up = math.inf, 0
        steps = recipe.steps - recipe.first_step
        self._log_every, self._density_every = (
            max(min(steps // 100, STEPS_AHEAD), 1),
            -(-steps // DENSITY_STRETCHES),
        )
        self._snapshots = {tokens: max(tokens // recipe.batch_size, 1) for tokens in config.snapshots}
        if min(recipe.width, recipe.batch_size) < self.world.size:
            raise InputError(f"--width and --batch-size must be at least the {self.world.size} processes")
        if self._snapshots and max(self._snapshots.values()) > recipe.all_steps:
            raise InputError(f"--snapshots {max(config.snapshots):,} lies past the end of the run")

    @property
    def starting_sae(self) -> Path | str | None:
        return earlier_sae(self.config, self.extends) if self.extends else self.config.init

    def has_checkpoint(self) -> bool:
        return self.world.by_leader((self.checkpoint_folder / INDEX).exists)

    @contextmanager
    def running(self, trainer: Trainer, cursor: Cursor) -> Iterator[None]:
        self.trainer, self.cursor, config = trainer, cursor, self.config
        if start := self.extends:
            self.world.by_leader(lambda: keep_earlier_sae(config, start))
        unused = {
            name for name in MODEL_ONLY if name not in self.folder.settings and not config.changed(name)
        }
        self.folder.update(
            **config.for_record(config.out, unused),
            source=asdict(self.source.provenance),
            **self.source.provenance.model_folders(config.out),
            recipe=asdict(self.recipe),
            kernels=self.kernels,
            id=self.folder.record.get("id") or uuid.uuid4().hex,
        )
        self._saved_at = self._began_at = time.monotonic()
        self._saved_step = self._began_step = self._counted_from = trainer.steps_done

        def open_it() -> None:
            self._append = stack.enter_context(
                open_log(config.out, self.folder.record, trainer.steps_done, config.log_to)
            )

        with ExitStack() as stack:
            self.world.by_leader(open_it)
            yield

    def step(self, z: Tensor, cursor: Cursor, downstream: Downstream | None = None) -> None:
        self.trainer.step(z, downstream)
        self.cursor, done = cursor, self.trainer.steps_done
        for tokens, step in self._snapshots.items():
            if step == done:
                self._save(self.config.out / "snapshots" / str(tokens))
        if done == self._began_step + 1:
            self._best_error = 1 - self.trainer.report()["explained_variance"]
        if (self.recipe.all_steps - done) % self._density_every == 0:
            self._log_density()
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
        step, batch_size = self.trainer.steps_done, self.recipe.batch_size
        rate = (step - self._began_step) * batch_size / (time.monotonic() - self._began_at)
        line = {"step": step, "tokens": step * batch_size, **self.figures, "tokens_per_second": round(rate)}
        sae = cache(self._sae)
        # All processes have to take part in putting it together, and only the first is called back.
        if self._callbacks and self.world.size > 1:
            sae()

        def write() -> None:
            for callback in self._callbacks:
                figures = callback(LogLine(self.config.out, line.copy(), sae))
                line.update({name: float(value) for name, value in (figures or {}).items()})
            self._append(line)

        self.world.by_leader(write)

    def _log_density(self) -> None:
        trainer = self.trainer
        by_layer = trainer.times_fired.view(self.recipe.layers, -1).cpu().numpy()
        times_fired = np.concatenate(trainer.world.gather(by_layer), 1).ravel()
        tokens = (trainer.steps_done - self._counted_from) * self.recipe.batch_size
        self.world.by_leader(lambda: write_density(self.config.out, times_fired, tokens))
        trainer.times_fired.zero_()
        self._counted_from = trainer.steps_done

    def _diverged(self) -> Diverged:
        kept = "; its last good checkpoint is kept" if self.has_checkpoint() else ""
        return Diverged(
            {self.config.out: f"diverged by step {self.trainer.steps_done}{kept}; try a lower --lr"}
        )

    def _check_sound(self) -> None:
        if self._blown_up or not self.trainer.is_finite():
            raise self._diverged()

    def checkpoint(self) -> None:
        if self.trainer.steps_done > self._saved_step:
            self._check_sound()
            save_checkpoint(self.checkpoint_folder, self.trainer, self.cursor)
        self._saved_at, self._saved_step = time.monotonic(), self.trainer.steps_done

    def _save(self, folder: Path) -> None:
        self._check_sound()
        sae = self._sae()
        earlier = self._earlier
        closing = self.closing_text.training_documents() if self.closing_text else None
        documents = [
            own := training_documents(self.source),
            closing,
            earlier["documents"] if earlier else None,
        ]
        if any(each is not None for each in documents):
            sae.training_documents = TrainedOn(documents).keys
        unrecorded = [self.source.provenance.data] if own is None and self.source.provenance.data else []
        sae.metadata["isotrope"]["unrecorded_data"] = sorted(
            {*unrecorded, *(earlier["unrecorded"] if earlier else ())}
        )

        def write() -> None:
            with explained(f"cannot create {folder}", OSError):
                folder.mkdir(parents=True, exist_ok=True)
            write_sae(sae, folder)

        self.world.by_leader(write)

    @cached_property
    def _earlier(self) -> dict[str, Any] | None:
        """What the SAE that it started from was trained on."""
        if not self.starting_sae:
            return None
        sae = load(self.starting_sae)
        tokens = (sae.metadata.get("training_tokens") or 0) - self.recipe.first_step * self.recipe.batch_size
        return {"tokens": tokens, "documents": sae.training_documents, "unrecorded": unrecorded_data(sae)}

    def _sae(self) -> SAE:
        sae, source = self.trainer.folded(), self.source
        sae.metadata = saelens.describe(source.provenance, source.exclusion.stored(source.layout)) | {
            "training_architecture": self.recipe.arch,
            "whitening": self.config.whitening,
            "training_tokens": self._tokens_seen + (self._earlier["tokens"] if self._earlier else 0),
        }
        sae.metadata["isotrope"] |= self.config.model_dump(include=set(WHITENING_OPTIONS))
        return sae

    @property
    def _tokens_seen(self) -> int:
        return self.trainer.steps_done * self.recipe.batch_size

    def finish(self, end: Cursor, repeats: Repeats | None) -> None:
        self.trainer.release_optimiser()
        self._save(self.config.out)
        tokens = {"trained_on": self._tokens_seen, "epochs": end.epoch + 1, "read": asdict(end.counts)}
        if repeats and self._tokens_seen > end.counts.kept:
            tokens["passes"] = repeats.rounds.passes
        # For an extension: where the data stopped, and numbers such as a steered penalty's weight.
        state = {
            name: each.item() for name, each in self.trainer.architecture.named_buffers() if not each.ndim
        }
        self.folder.update(trained=True, tokens=tokens, cursor=asdict(end), state=state)
        self.world.by_leader(lambda: shutil.rmtree(self.checkpoint_folder, ignore_errors=True))
        del self.trainer
