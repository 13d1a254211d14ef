"""The user's own activations, as an iterable of batches."""

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from isotrope.activations.arrays import as_rows, in_memory
from isotrope.activations.duplicates import MOST_RECORDED, as_documents, row_keys
from isotrope.activations.from_arrays import OwnRows
from isotrope.activations.source import Chunk
from isotrope.config import TrainConfig
from isotrope.errors import InputError

SKETCHED_ROWS = 64
_PLAIN_SAMPLERS = SequentialSampler, RandomSampler
_LOADER_OPTIONS = (
    "collate_fn",
    "generator",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


class IterableSource(OwnRows):
    """Batches in the order given. Unless they are all in memory, none is read before it is needed."""

    def __init__(self, batches: Iterable[Any], config: TrainConfig) -> None:
        if config.tokens is None and not _length(batches):
            raise InputError(
                "give tokens=: the length of this iterable is unknown, and the schedule needs it"
            )
        self._is_version_1, self._columns = config.data_version == 1, 0
        self._positions = 1  # of an item, if batches are [items, positions, d]
        self._one_shot = isinstance(batches, Iterator)
        rows, content = None, 0
        if isinstance(batches, Sequence) or (self._is_version_1 and _length(batches)):
            sizes_and_keys = [(len(x), int(row_keys(x).sum())) for x in self._read(batches)]
            rows, content = sum(size for size, _ in sizes_and_keys), sum(key for _, key in sizes_and_keys)

        examples = _Examples(batches) if _Examples.suits(batches) and not self._is_version_1 else None
        self._for_scoring = examples.for_scoring if examples else batches
        stream = self._read(self._for_scoring)
        head = list(itertools.islice(stream, 1))
        rows = rows or sum(map(len, head)) * _length(batches) or None
        wanted = max(min(config.held_out_tokens, (rows or config.tokens or 0) // 10), 2)
        while sum(map(len, head)) < wanted and (batch := next(stream, None)) is not None:
            head.append(batch)
        if sum(map(len, head)) < wanted:
            raise InputError(f"the iterable gave only {sum(map(len, head))} rows, too few to fit a whitener")
        first = torch.cat(head)
        if not self._is_version_1 and self._positions <= wanted:
            # Whole items, counted back from the end of the last batch.
            wanted += (len(first) - wanted) % self._positions
        self._sketch, self.chunk_rows = _sketch(head[0]), max(len(first) // len(head), 1)
        super().__init__(first if examples else first[:wanted], config)
        self._content = content % 2**64
        self.size = None if rows is None else rows - wanted
        if not self._is_version_1:
            self._held_out = self._held_out.keep_rarest((self._held_out.counts - 1) / len(self.held_out()))

        # What a later pass has to skip. An iterable that makes other rows each time may keep its order.
        self._leading_rows = 0
        if examples:
            self._batches = examples.for_training(len(head))
            stream = self._read(self._batches)
        else:
            self._batches, stream = batches, itertools.chain([first[wanted:]], stream)
            self._leading_rows = 0 if self._is_version_1 else wanted
        self._position, self._numbered = 0, enumerate(self._epochs(stream))
        self._fixes_examples, self._keys = bool(examples), array("q")

    def _read(self, batches: Iterable[Any]) -> Iterator[Tensor]:
        for batch in batches:
            # A DataLoader over a TensorDataset wraps each batch in a list.
            batch = batch[0] if isinstance(batch, list | tuple) and len(batch) == 1 else batch
            rows = in_memory(as_rows(batch, "each batch"))
            self._positions = batch.shape[1] if batch.ndim == 3 else 1
            self._columns = self._columns or rows.shape[1]
            if rows.shape[1] != self._columns:
                raise InputError(f"a batch has {rows.shape[1]} columns, but the first had {self._columns}")
            # Copied, because a generator may reuse its buffer.
            yield rows.read(0, rows.shape[0]).clone()

    def _epochs(self, first: Iterator[Tensor]) -> Iterator[Chunk]:
        for rows in first:
            yield self._chunk(rows if self._is_version_1 else self._held_out.without(rows), 0)
        for epoch in () if self._one_shot else itertools.count(1):
            total, skip = 0, self._leading_rows
            for rows in self._read(self._batches):
                chunk = self._chunk(self._held_out.without(rows[skip:]), epoch)
                total, skip = total + len(chunk.rows), max(skip - len(rows), 0)
                yield chunk
            if not total:
                return

    def chunks(self, start: int, stride: int, device: torch.device) -> Iterator[Chunk]:
        if start < self._position:
            raise InputError("an iterable cannot be rewound this far; lower whitener_tokens, or pass arrays")
        for number, chunk in self._numbered:
            self._position = number + 1
            if not chunk.epoch and len(self._keys) < MOST_RECORDED:
                self._keys.extend(as_documents(chunk.rows).tolist())
            if number >= start and (number - start) % stride == 0:
                yield chunk

    def training_documents(self) -> np.ndarray:
        return np.array(self._keys, np.int64)

    def identity(self, recorded: Any) -> dict[str, Any]:
        """That which a folder has recorded, if these rows differ from it only as they do from themselves."""
        own = {"content": self.fingerprint(), "sketch": self._sketch.tolist()}
        if self._one_shot or not isinstance(recorded, dict) or recorded["content"] == own["content"]:
            return own
        before, now = np.array(recorded.get("sketch", ())), self._sketch
        again = _sketch(next(self._read(self._for_scoring)))
        if not before.shape == now.shape == again.shape:
            return own
        noise = np.abs(again - now).mean()
        # Otherwise it shuffles, and the rows that it now holds out have been trained on.
        same_examples = self._fixes_examples or noise < np.abs(np.roll(again, 1) - now).mean() / 2
        return recorded if same_examples and np.abs(before - now).mean() < 2 * noise else own


def _length(batches: Iterable[Any]) -> int:
    """0 if it is unknown, as for a DataLoader over a stream."""
    try:
        return len(batches)  # type: ignore[arg-type]
    except TypeError:
        return 0


def _sketch(rows: Tensor) -> np.ndarray:
    direction = torch.randn(rows.shape[1], generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return (rows[:SKETCHED_ROWS].cpu().double() @ direction).numpy()


class _Examples:
    """Splits a DataLoader by the examples' numbers, which neither shuffling nor augmentation changes."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._batched = loader, loader.batch_sampler is not None
        numbers: Sequence[int] = range(len(loader.dataset))
        if isinstance(loader.sampler, Sized) and len(loader.sampler) < len(numbers):
            numbers = sorted(map(int, set(loader.sampler)))  # type: ignore[call-overload]
        self._order, self._size = (
            np.random.default_rng(0).permutation(numbers).tolist(),
            loader.batch_size or 1,
        )
        self.for_scoring = self._with(
            BatchSampler(self._order, self._size, False) if self._batched else self._order
        )

    @staticmethod
    def suits(loader: Any) -> bool:
        """A subclass, or a sampler of whole batches, may do more than can be built from its parts."""
        if type(loader) is not DataLoader or isinstance(loader.dataset, IterableDataset):
            return False
        return bool(loader.batch_size) or (
            loader.batch_sampler is None and type(loader.sampler) in _PLAIN_SAMPLERS
        )

    def for_training(self, held_out_batches: int) -> Iterable[Any]:
        sampler = _Without(self._loader.sampler, set(self._order[: held_out_batches * self._size]))
        return self._with(
            BatchSampler(sampler, self._size, self._loader.drop_last) if self._batched else sampler
        )

    def _with(self, sampler: Any) -> Iterable[Any]:
        options = {name: getattr(self._loader, name) for name in _LOADER_OPTIONS}
        options |= {"batch_sampler": sampler} if self._batched else {"sampler": sampler, "batch_size": None}
        return DataLoader(self._loader.dataset, **options)


@dataclass
class _Without:
    sampler: Iterable[int]
    held_out: set[int]

    def __iter__(self) -> Iterator[int]:
        return (number for number in self.sampler if int(number) not in self.held_out)
