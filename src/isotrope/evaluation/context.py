"""The text and the tasks, as one hooked model reads them. All SAEs that are scored on it share this."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from isotrope.activations.calibration import calibrate_later_blocks
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.mixed_precision import later_precisions
from isotrope.activations.model_and_data import contexts_of, documents_of
from isotrope.config import EvalConfig
from isotrope.errors import InputError
from isotrope.evaluation.cache import ActivationCache, Shard
from isotrope.evaluation.cache_room import TEXT, CacheRoom
from isotrope.evaluation.first_letters import FirstLetters, Words, word_prompts
from isotrope.evaluation.model_loss import Scored
from isotrope.evaluation.pooling import PooledLatents, pool
from isotrope.evaluation.prepared import PreparedTask
from isotrope.evaluation.sae_probes_tasks import LastTokenTask
from isotrope.evaluation.target import EvalTarget, sample_contexts
from isotrope.evaluation.tasks import Task
from isotrope.formats.common import unrecorded_data, without_paths
from isotrope.media.item import Item
from isotrope.media.items import Items
from isotrope.media.medium import Medium
from isotrope.sae import SAE
from isotrope.text.contexts import Packed
from isotrope.text.documents import Documents
from isotrope.text.fetched import fetched_start
from isotrope.text.held_out import TrainedOn
from isotrope.text.padding import counted, lengths, typical_count
from isotrope.text.pieces import CHARACTERS_PER_TOKEN, key_of

# SAEBench's batch. Two of its figures depend on it.
CONTEXTS_PER_BATCH = 16
LAST_TOKEN_CONTEXT = 1024
# Characters. Sizes are powers of two from here on, so that most settings share one fetch.
LEAST_FETCHED, MOST_FETCHED = 2**22, 2**27


class EvalContext:
    def __init__(
        self,
        hooked: HookedModel,
        target: EvalTarget,
        config: EvalConfig,
        contexts: Packed | None,
        trained_on: TrainedOn,
        room: CacheRoom,
    ) -> None:
        """`contexts` replaces the text of `config.data`. Neither is scored where it was `trained_on`."""
        self.hooked, self.target, self.config = hooked, target, config
        self._given, self.trained_on = contexts, trained_on
        self.vocabulary = vocabulary = hooked.files.vocabulary
        is_set = "context" in config.model_fields_set or vocabulary.is_causal
        self.length = config.context if is_set else min(vocabulary.default_context, vocabulary.longest)
        if config.changed("context") or hooked.files.tokenizer:
            vocabulary.check_context(self.length)
        if contexts and isinstance(vocabulary, Medium):
            vocabulary.keep(contexts.items)
        folder, coding = target.calibrate(hooked, config.precision, room.root)
        if "core" in config.metrics:
            hooked.weights.check(range(hooked.files.depth), head=True)
            ladder = later_precisions(hooked.device, config.precision)
            if ladder and vocabulary.is_causal and not hooked.layout.is_joint:
                calibrate_later_blocks(hooked, sample_contexts(hooked.files), ladder)
        self.cache = ActivationCache(folder, room, hooked, coding, config.quiet)
        self.keeps_tasks = True  # whether their tokens' activations go to the cache
        self._tasks: dict[str, tuple[Task, list[np.ndarray]]] = {}
        self._prepared: dict[str, PreparedTask] = {}

    @cached_property
    def contexts(self) -> Packed:
        if self._given is None:
            return self._unseen()
        if not len(unseen := np.flatnonzero(~self.trained_on.includes(self._given.documents).any(1))):
            raise InputError(
                "the SAE of --init was trained on all of the held-out text; give [eval] other data"
            )
        return self._given.rows(unseen)

    def _unseen(self) -> Packed:
        """From the Hub, twice as much is fetched while it falls short. Too much to keep is streamed."""
        config, folder = self.config, self.cache.room.root / TEXT
        wanted = max(LEAST_FETCHED, 2 ** (2 * CHARACTERS_PER_TOKEN * config.tokens).bit_length())
        while True:
            documents, is_whole = self._documents, True
            is_kept = documents.on_hub and not isinstance(documents, Items)
            if is_kept and wanted <= min(MOST_FETCHED, 1e9 * config.cache_gb / 4):
                documents, is_whole = fetched_start(documents, wanted, folder, config.quiet)
            text = contexts_of(self.hooked.files, config, documents=documents)
            if found := text.unseen(config.tokens, self.trained_on, must_fill=not is_whole):
                return found
            wanted *= 2

    @cached_property
    def _documents(self) -> Documents:
        return documents_of(self.config, self.hooked.files.kind)

    def notes(self, sae: SAE) -> Iterator[str]:
        """On the text of the core figures."""
        if self.trained_on.met:
            tokens = counted(
                torch.from_numpy(self.contexts.tokens), self.hooked.files.vocabulary.padding
            ).sum()
            yield (
                f"Core figures are from {int(tokens):,} tokens, "
                f"without {len(self.trained_on.met):,} documents that were trained on."
            )
        if self._given is None and self._documents.short_name in unrecorded_data(sae):
            yield (
                f"An SAE was trained on {self._documents.short_name} and does not record on which documents, "
                "so they may be among those scored. Give --data other text."
            )

    @cached_property
    def core_texts(self) -> list[np.ndarray]:
        rows, padding = torch.from_numpy(self.contexts.tokens), self.hooked.files.vocabulary.padding
        return [row[:length].numpy() for row, length in zip(rows, lengths(rows, padding), strict=True)]

    def core_batches(self, tokens: int | None = None) -> Iterator[Scored]:
        """Of all the text, or of about that many tokens."""
        padding = self.hooked.files.vocabulary.padding
        per_row = typical_count(torch.from_numpy(self.contexts.tokens), padding)
        left = -(-tokens // per_row) if tokens else len(self.contexts.tokens)
        texts, is_padded = self.core_texts, per_row < self.contexts.tokens.shape[1]
        for shard in self.cache.shards(texts[:left] if is_padded else texts, "text"):
            x = pad_sequence(shard.x.split(shard.lengths.tolist()), batch_first=True)
            ids, documents = (
                torch.from_numpy(each[shard.texts, : x.shape[1]]).to(x.device) for each in self.contexts[:2]
            )
            whole = ids, x, documents
            yield from map(Scored, *(each[:left].split(CONTEXTS_PER_BATCH) for each in whole))
            if (left := left - len(documents)) <= 0:
                return

    def describe(self, with_text: bool) -> dict[str, Any]:
        hooked = self.hooked
        return {
            "model": without_paths(hooked.files.name),
            "revision": hooked.files.revision,
            "module": hooked.name,
            "precision": hooked.precision.name,
            "later_precision": hooked.later_precision.name,
            "max_norm": hooked.exclusion.max_norm,
            "core_text": f"{key_of(self.contexts.tokens):x}" if with_text else None,
        }

    def as_read(self, task: Task) -> Task:
        """Texts that are the same as far as the model reads them are one text."""
        if task.name not in self._tasks and isinstance(task, LastTokenTask):
            # Its rows stay as they are published.
            self._tasks[task.name] = task, list(self._ends_of(task.texts))
        if task.name not in self._tasks:
            tokens = list(self._tokenised(task.texts))
            keys: list[Any] = (
                self._keys(task.texts)
                if isinstance(self.vocabulary, Medium)
                else [each.tobytes() for each in tokens]
            )
            if None in keys or len(set(keys)) < len(keys):
                task = task.without_repeats(self._keys)
                task.skipped |= {"items": f"{keys.count(None):,} cannot be read"} if None in keys else {}
                tokens = list(self._tokenised(task.texts))
            self._tasks[task.name] = task, tokens
        return self._tasks[task.name][0]

    def _keys(self, texts: Sequence[Any]) -> list[bytes | None]:
        if not isinstance(self.vocabulary, Medium):
            return [each.tobytes() for each in self._tokenised(texts)]
        rows, checked = itertools.tee(self._tokenised(texts))
        pairs = zip(self.vocabulary.usable(checked), rows, strict=True)
        return [row[:1].tobytes() if usable else None for usable, row in pairs]

    def _tokenised(self, texts: Sequence[Any]) -> Iterator[np.ndarray]:
        """The first context of each."""
        if isinstance(self.vocabulary, Medium) and not all(isinstance(each, Item) for each in texts):
            raise InputError(f"the model reads {self.vocabulary.reads}, and a task holds text")
        for start in range(0, len(texts), 1024):
            cut = [each[: 32 * (self.length - 1)] for each in texts[start : start + 1024]]
            yield from (next(iter(rows)) for rows in self.vocabulary.contexts(cut, self.length))

    def _ends_of(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        self.hooked.files.check_causal("sae-probes")
        length = min(LAST_TOKEN_CONTEXT, self.vocabulary.longest)
        for text, ids in zip(
            texts, self.vocabulary.encode([text[-32 * length :] for text in texts]), strict=True
        ):
            yield self.vocabulary.rows(text, ids[1 - length :], length)[0]

    @cached_property
    def word_prompts(self) -> list[Words]:
        """Empty where absorption is not asked for, or has no meaning."""
        suits = self.vocabulary.is_causal and len(self.hooked.layout.spans) == 1
        return (
            word_prompts(self.vocabulary, self.config.seed)
            if suits and "absorption" in self.config.metrics
            else []
        )

    @cached_property
    def first_letters(self) -> FirstLetters:
        x, (train, test, again) = zip(
            *(self.cache.last_tokens(each.prompts, "first letters") for each in self.word_prompts),
            strict=True,
        )
        kept = train, test & again, test & again
        letters = [words.letters[own] for words, own in zip(self.word_prompts, kept, strict=True)]
        return FirstLetters.of(
            [rows[own] for rows, own in zip(x, kept, strict=True)], letters, self.config.seed
        )

    def texts_of(self, task: Task) -> list[np.ndarray]:
        return self._tasks[self.as_read(task).name][1]

    def shards(self, task: Task) -> Iterator[Shard]:
        return self.cache.shards(self.texts_of(task), task.name, self.keeps_tasks)

    def pooled(self, task: Task, saes: Sequence[SAE]) -> tuple[PreparedTask, list[PooledLatents]]:
        residual, counts, latents = pool(self.shards(task), self.hooked, saes)
        # SAEBench pads texts, and has no rule for anything else.
        padding, config = (self.length - counts) / counts.clip(1) * self.vocabulary.is_causal, self.config
        prepared = PreparedTask(self.as_read(task), residual, padding, config.probe_seeds, config.seed)
        # Its probes are trained once, however many groups of SAEs come.
        return self._prepared.setdefault(task.name, prepared), latents
