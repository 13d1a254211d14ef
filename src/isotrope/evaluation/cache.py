"""Activations of texts on disk, keyed by their tokens and by all that shapes the result."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.arrays import on_disk
from isotrope.activations.coding import Coding
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.store import write_shard
from isotrope.errors import InputError, explained
from isotrope.evaluation.cache_room import CacheRoom
from isotrope.progress import Progress, note

SHARD_TOKENS = 16_384
SHARD_TEXTS = 256


class Shard(NamedTuple):
    texts: np.ndarray  # their places in the list that was given
    lengths: Tensor  # [texts]
    tokens: Tensor  # [sum of lengths]
    x: Tensor  # [sum of lengths, d]


class ActivationCache:
    """Rows are rounded as on disk whether or not they are kept, so figures never depend on the cache."""

    def __init__(
        self, folder: Path, room: CacheRoom, hooked: HookedModel, coding: Coding, quiet: bool
    ) -> None:
        self.folder, self.room, self.hooked, self.coding, self.quiet = folder, room, hooked, coding, quiet

    def missing(self, texts: Sequence[np.ndarray], last_only: bool = False) -> tuple[int, int]:
        """The tokens that the model has to read, and the bytes to keep. What is here already is kept."""
        tokens, size = 0, 0
        for group in _groups(texts, self.hooked.layout.sources):
            if (path := self._path(own := [texts[i] for i in group], last_only)).exists():
                self.room.use(path)
            else:
                tokens += (count := sum(map(len, own)))
                size += self._bytes(len(own) if last_only else count)
        return tokens, size

    def shards(
        self, texts: Sequence[np.ndarray], title: str, keep: bool = True, last_only: bool = False
    ) -> Iterator[Shard]:
        """Texts come by length, so that batches need next to no padding. Equal lengths keep their order."""
        done, quiet = 0, self.quiet or not self.missing(texts, last_only)[0]
        with Progress(f"read {title}", sum(map(len, texts)), quiet) as progress:
            for group in _groups(texts, self.hooked.layout.sources):
                own = [texts[i] for i in group]
                shown = [each[-1:] for each in own] if last_only else own
                lengths, tokens = torch.tensor(list(map(len, shown))), torch.from_numpy(np.concatenate(shown))
                parts = lengths, tokens, self._activations(own, keep, last_only)
                yield Shard(group, *(each.to(self.hooked.device) for each in parts))
                progress.show(done := done + sum(map(len, own)))

    def last_tokens(self, texts: Sequence[np.ndarray], title: str) -> tuple[Tensor, np.ndarray]:
        """Each text's last activation, and whether it counts. They take little room, so all are kept."""
        shards = list(self.shards(texts, title, last_only=True))
        order = torch.from_numpy(np.argsort(np.concatenate([shard.texts for shard in shards])))
        x, tokens = (
            torch.cat([each.x for each in shards])[order],
            torch.cat([each.tokens for each in shards])[order],
        )
        return x, self.hooked.kept(x, tokens)[0].cpu().numpy()

    def _path(self, texts: list[np.ndarray], last_only: bool) -> Path:
        key = hashlib.sha256(np.concatenate([list(map(len, texts)), *texts]).data)
        return self.folder / f"{key.hexdigest()[:24]}{'-last' * last_only}.safetensors"

    def _bytes(self, tokens: int) -> int:
        """With a byte a row for checksums, and the header."""
        return tokens * (self.coding.row_bytes(self.hooked.layout.columns) + 1) + 1024

    def _activations(self, texts: list[np.ndarray], keep: bool, last_only: bool) -> Tensor:
        if is_damaged := (path := self._path(texts, last_only)).exists():
            try:
                array = on_disk(path)
                return array.read(0, array.shape[0])
            except InputError as error:
                note(f"{error}. It is made again.")
        self.hooked.files.vocabulary.prepare(torch.tensor([text[:1].tolist() for text in texts]))
        rows = self._run(list(map(torch.from_numpy, texts)))
        x = torch.cat([each[-1:].clone() if last_only else each for each in rows])
        if is_damaged or (keep and self.room.take(self._bytes(len(x)))):
            with explained(f"cannot create {self.folder}", OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
            write_shard(path, x, self.coding)
            self.room.use(path)
        return self.coding.decode(*self.coding.encode(x))

    def _run(self, texts: list[Tensor]) -> Iterator[Tensor]:
        while texts:
            rows = max(self.hooked.batch_tokens // len(texts[0]), 1)
            batch, texts = texts[:rows], texts[rows:]
            padding = self.hooked.files.vocabulary.padding
            x = self.hooked.read(torch.nn.utils.rnn.pad_sequence(batch, True, padding))
            yield from (each[: len(text)] for each, text in zip(x, batch, strict=True))


def _groups(texts: Sequence[np.ndarray], sources: int) -> Iterator[np.ndarray]:
    order = np.argsort([-len(text) for text in texts], kind="stable")
    while len(order):
        # A multiple of 16, so that SAEBench's batches of contexts never span two shards.
        size = min(max(SHARD_TOKENS // sources // len(texts[order[0]]) // 16, 1) * 16, SHARD_TEXTS)
        yield order[:size]
        order = order[size:]
