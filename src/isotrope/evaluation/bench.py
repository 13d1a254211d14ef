"""One layer of one model, with all that the SAEs scored on it share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.calibration import calibrate
from isotrope.activations.exclusion import Exclusion, TokenCounts
from isotrope.activations.mixed_precision import PRECISIONS, reduced_precisions
from isotrope.activations.sites import find_site
from isotrope.activations.tap import Tap
from isotrope.config import EvalConfig
from isotrope.errors import InputError, explained
from isotrope.evaluation.cache import ActivationCache, Shard
from isotrope.evaluation.model_loss import Scored
from isotrope.evaluation.pooling import pool_residual
from isotrope.evaluation.prepared import PreparedTask
from isotrope.evaluation.subject import Subject, check_model
from isotrope.evaluation.tasks import Task
from isotrope.formats.common import recorded_layer, without_paths
from isotrope.paths import cache_folder
from isotrope.sae import SAE, Transcoder
from isotrope.storage import digest, read_json, stamped, write_json
from isotrope.text.contexts import Contexts, Packed
from isotrope.text.documents import Documents
from isotrope.text.held_out import TrainedOn

# SAEBench's batch. Two of its figures depend on it.
CONTEXTS_PER_BATCH = 16
SAMPLE_TOKENS = 32_768


class Bench:
    def __init__(
        self,
        tap: Tap,
        subject: Subject,
        config: EvalConfig,
        contexts: Packed | None = None,
        trained_on: TrainedOn | None = None,
    ) -> None:
        """`contexts` replaces the text of `config.data`. Neither is scored where it was `trained_on`."""
        self.trained_on = trained_on or TrainedOn([])
        self.tap, self.subject, self.config, self._given = tap, subject, config, contexts
        tap.check_context(config.context)
        self._ladder = reduced_precisions(tap.device, config.precision)
        key = [tap.files.content or tap.files.name, tap.files.revision, tap.site.module, tap.device.type]
        key += ["with input"] * tap.site.with_input
        folder = (config.cache or cache_folder()) / digest(stamped({"of": key, "in": str(self._ladder)}))
        if not (path := folder / "calibration.json").exists():
            with explained(f"cannot create {folder}", OSError):
                folder.mkdir(parents=True, exist_ok=True)
            write_json(path, self._calibrate())
        self._calibration = measured = read_json(path)
        tap.use(PRECISIONS[measured["precision"]])
        self.d: int = measured["d"]
        ratio = subject.max_norm_ratio
        limit = min(
            subject.max_norm, measured["sink_limit"] if ratio is None else ratio * measured["median_norm"]
        )
        self.exclusion = Exclusion(
            tuple(tap.vocabulary.special), limit if math.isfinite(limit) else None, measured["input_columns"]
        )
        self.cache = ActivationCache(folder, tap, self.d, measured["halves_suffice"], config.quiet)
        self._tasks: dict[str, tuple[Task, list[np.ndarray]]] = {}
        self._prepared: dict[str, PreparedTask] = {}

    @cached_property
    def _sample(self) -> np.ndarray:
        """Bundled text, so that precision and the norm limit do not depend on what is scored."""
        text = Contexts(
            Documents(["sample"]), self.tap.vocabulary, min(128, self.tap.longest), SAMPLE_TOKENS, seed=0
        )
        return np.random.default_rng(0).permutation(text.held_out(text.length).tokens)

    def _calibrate(self) -> dict[str, Any]:
        sample = torch.from_numpy(self._sample)
        found = calibrate(self.tap, sample, None, self._ladder)
        return {
            "d": self.tap.read(sample[:1, :2]).shape[-1],
            "input_columns": found.exclusion.input_columns,
            "median_norm": found.median_norm,
            "sink_limit": found.exclusion.max_norm,
            "precision": found.precision,
            "halves_suffice": found.halves_suffice,
        }

    def check(self, sae: SAE, name: str) -> None:
        """An SAE on the wrong activations should get an error, not a score."""
        place = f"{self.tap.site.module} of {self.tap.files.name}"
        inputs, site = self.exclusion.input_columns, self.tap.site
        if isinstance(sae, Transcoder) != site.with_input:
            raise InputError(f"{name} and the first SAE are not both transcoders")
        if (sae.d_in, sae.d_out) != (inputs or self.d, self.d - inputs):
            raise InputError(f"{name} takes {sae.d_in} dimensions, but {place} has {inputs or self.d}")
        own = recorded_layer(sae)
        if self.config.transfer:
            return
        surely_its_model = check_model(sae, name, self.tap.files)
        if own and find_site(self.tap.files.skeleton, own, site.with_input) != site:
            raise InputError(
                f"{name} was trained on {own}, not {self.tap.site.module}; add --transfer if that is meant"
            )
        if surely_its_model:
            return
        if (output := sae.metadata.get("hook_name_out")) not in (None, site.hook_name):
            raise InputError(f"{name} writes to {output}, which is not the output of {site.module}")
        read, x = sae.sides(next(self._kept(self._batches(self._sample[:CONTEXTS_PER_BATCH], "a sample"))))
        raw, centred = (
            (sae(a) - b).square().sum()
            for a, b in ((read, x), [each - each.mean(1, keepdim=True) for each in (read, x)])
        )
        if centred < 0.9 * raw and x.mean(1).square().sum() * sae.d_out < 0.5 * x.square().sum():
            raise InputError(
                f"{name} expects activations changed by TransformerLens's center_writing_weights"
            )
        if raw > (x - x.mean(0)).square().sum():
            raise InputError(
                f"{name} does worse than the mean on {place}; add --transfer if that is its place"
            )

    @cached_property
    def contexts(self) -> Packed:
        config = self.config
        if self._given is not None:
            unseen = self._given.rows(np.flatnonzero(~self.trained_on.includes(self._given.documents).any(1)))
            if not len(unseen.tokens):
                raise InputError(
                    "the SAE of --init was trained on all of the held-out text; give [eval] other data"
                )
            return unseen
        text = Contexts(self._documents, self.tap.vocabulary, config.context, None, config.seed)
        return text.unseen(-(-config.tokens // config.context), self.trained_on)

    @cached_property
    def _documents(self) -> Documents:
        return Documents(self.config.data, self.config.text_column, self.config.split)

    def notes(self, sae: SAE) -> Iterator[str]:
        """On the text of the core figures."""
        if self.trained_on.met:
            yield (
                f"Core figures are from {self.contexts.tokens.size:,} tokens, "
                f"without {len(self.trained_on.met):,} documents that were trained on."
            )
        same_name = self._given is None and sae.metadata.get("dataset_path") == self._documents.short_name
        if same_name and sae.training_documents is None:
            yield (
                f"An SAE was trained on {self._documents.short_name} and does not record on which documents, "
                "so they may be among those scored. Give --data other text."
            )

    def _batches(
        self, contexts: np.ndarray, title: str, rows: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        left = rows or len(contexts)
        for shard in self.cache.shards(list(contexts), title):
            tokens = shard.tokens.view(len(shard.texts), -1)[:left]
            x = shard.x.view(len(shard.texts), -1, self.d)[:left]
            yield from zip(tokens.split(CONTEXTS_PER_BATCH), x.split(CONTEXTS_PER_BATCH), strict=True)
            if not (left := left - len(tokens)):
                return

    def _kept(self, batches: Iterator[tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
        return (x[self.exclusion.apply(x, tokens)[0]] for tokens, x in batches)

    def core_batches(self, tokens: int | None = None) -> Iterator[Scored]:
        rows = tokens and -(-tokens // self.config.context)
        documents = torch.from_numpy(self.contexts.documents[:rows]).split(CONTEXTS_PER_BATCH)
        for (ids, x), own in zip(self._batches(self.contexts.tokens, "text", rows), documents, strict=True):
            yield Scored(ids, x, own.to(x.device))

    def core_rows(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The activations that count, with their documents."""
        for batch in self.core_batches():
            kept, _ = self.exclusion.apply(batch.x, batch.tokens)
            yield batch.x[kept], batch.documents[kept]

    def sample_rows(self) -> Iterator[Tensor]:
        return self._kept(self._batches(self._sample, "a sample"))

    def describe(self, with_core: bool) -> dict[str, Any]:
        about = {
            "model": without_paths(self.tap.files.name),
            "revision": self.tap.files.revision,
            "module": self.tap.site.module,
        }
        about |= {"precision": self._calibration["precision"]}
        counts = (
            (self.exclusion.apply(x, tokens)[1] for tokens, x, _ in self.core_batches()) if with_core else ()
        )
        return about | {
            "max_norm": self.exclusion.max_norm,
            "core_tokens": asdict(sum(counts, TokenCounts())),
        }

    def _as_read(self, task: Task) -> tuple[Task, list[np.ndarray]]:
        """The task and its tokens. Texts that are the same as far as the model reads them are one text."""
        if task.name not in self._tasks:
            tokens = list(self._tokenised(task.texts))
            if len({each.tobytes() for each in tokens}) < len(tokens):
                task = task.without_repeats(lambda texts: [each.tobytes() for each in self._tokenised(texts)])
                tokens = list(self._tokenised(task.texts))
            self._tasks[task.name] = task, tokens
        return self._tasks[task.name]

    def as_read(self, task: Task) -> Task:
        return self._as_read(task)[0]

    def shards(self, task: Task) -> Iterator[Shard]:
        return self.cache.shards(self._as_read(task)[1], task.name)

    def _tokenised(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        vocabulary, room = self.tap.vocabulary, self.config.context - 1
        for start in range(0, len(texts), 1024):
            ids = vocabulary.encode([text[: 32 * room] for text in texts[start : start + 1024]])
            yield from (np.concatenate([[vocabulary.opener], each[:room]]) for each in ids)

    def prepared(self, task: Task) -> PreparedTask:
        if task.name not in self._prepared:
            residual, counts = pool_residual(self.shards(task), self.exclusion)
            padding = (self.config.context - counts) / counts.clip(1)
            self._prepared[task.name] = PreparedTask(
                task, residual, padding, self.config.probe_seeds, self.config.seed
            )
        return self._prepared[task.name]
