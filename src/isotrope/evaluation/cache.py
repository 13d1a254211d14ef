"""Activations of texts on disk, keyed by their tokens and by all that shapes the result."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.arrays import on_disk
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.store import write_shard
from isotrope.errors import InputError, explained
from isotrope.progress import Progress, note
from isotrope.resources import check_disk

SHARD_TOKENS = 16_384
SHARD_TEXTS = 256


class Shard(NamedTuple):
    texts: np.ndarray  # their places in the list that was given
    lengths: Tensor  # [texts]
    tokens: Tensor  # [sum of lengths]
    x: Tensor  # [sum of lengths, d]


class ActivationCache:
    """Results are always read back from disk, so a cold cache gives the same figures as a warm one."""

    def __init__(self, folder: Path, hooked: HookedModel, as_float16: bool, quiet: bool) -> None:
        self.folder, self.hooked, self.as_float16, self.quiet = folder, hooked, as_float16, quiet

    def shards(self, texts: Sequence[np.ndarray], title: str) -> Iterator[Shard]:
        """Texts come by length, so that batches need next to no padding. Equal lengths keep their order."""
        groups = list(_groups(texts))
        missing = [group for group in groups if not self._path(texts, group).exists()]
        if missing:
            self._fill(texts, missing, title)
        for group in groups:
            try:
                x = self._read(texts, group)
            except InputError as error:
                note(f"{error}. It is made again.")
                self._fill(texts, [group], title)
                x = self._read(texts, group)
            tokens = torch.from_numpy(np.concatenate([texts[i] for i in group]))
            lengths = torch.tensor([len(texts[i]) for i in group])
            yield Shard(group, *(each.to(self.hooked.device) for each in (lengths, tokens, x)))

    def _path(self, texts: Sequence[np.ndarray], group: np.ndarray) -> Path:
        key = hashlib.sha256(
            np.concatenate([[len(texts[i]) for i in group], *(texts[i] for i in group)]).data
        )
        return self.folder / f"{key.hexdigest()[:24]}.safetensors"

    def _read(self, texts: Sequence[np.ndarray], group: np.ndarray) -> Tensor:
        array = on_disk(self._path(texts, group))
        return array.read(0, array.shape[0])

    def _fill(self, texts: Sequence[np.ndarray], groups: list[np.ndarray], title: str) -> None:
        total, done = sum(len(texts[i]) for group in groups for i in group), 0
        check_disk(self.folder, total * self.hooked.layout.columns * (2 if self.as_float16 else 4))
        with explained(f"cannot create {self.folder}", OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
        with Progress(f"read {title}", total, self.quiet) as progress:
            for group in groups:
                x = torch.cat(list(self._run([torch.from_numpy(texts[i]) for i in group])))
                write_shard(self._path(texts, group), x, self.as_float16)
                progress.show(done := done + len(x))

    def _run(self, texts: list[Tensor]) -> Iterator[Tensor]:
        while texts:
            rows = max(self.hooked.batch_tokens // len(texts[0]), 1)
            batch, texts = texts[:rows], texts[rows:]
            # In a causal model, what pads a text on the right cannot reach it.
            x = self.hooked.read(torch.nn.utils.rnn.pad_sequence(batch, batch_first=True))
            yield from (each[: len(text)] for each, text in zip(x, batch, strict=True))


def _groups(texts: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    order = np.argsort([-len(text) for text in texts], kind="stable")
    while len(order):
        # A multiple of 16, so that SAEBench's batches of contexts never span two shards.
        size = min(max(SHARD_TOKENS // len(texts[order[0]]) // 16, 1) * 16, SHARD_TEXTS)
        yield order[:size]
        order = order[size:]
