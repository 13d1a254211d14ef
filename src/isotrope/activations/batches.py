"""Shuffled batches from a source, in bounded memory, with an exact place to resume from."""

import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.coding import raw
from isotrope.activations.exclusion import TokenCounts
from isotrope.activations.repeats import Repeats
from isotrope.activations.source import Chunk, Source, shared_chunks

WINDOW_BYTES = 2**29
WINDOW_ROWS = 2**18
# Rows of one context are alike, so a window straight from a model grows to hold this many, up to a limit.
WINDOW_CONTEXTS, MOST_WINDOW_BYTES = 256, 2**31


def default_window(source: Source) -> int:
    """In rows. It does not depend on the machine, since the order of the batches depends on it."""
    row_bytes = 4 * source.layout.columns
    most = MOST_WINDOW_BYTES * min(source.layout.sources, 4) // row_bytes
    for_contexts = min(WINDOW_CONTEXTS * getattr(source, "rows_per_context", 0), most)
    return max(min(WINDOW_BYTES // row_bytes, WINDOW_ROWS), for_contexts)


@dataclass(frozen=True)
class Cursor:
    """Where a window starts."""

    step: int = 0
    chunk: int = 0
    row: int = 0  # within that chunk
    epoch: int = 0
    distinct: int | None = None  # rows in one epoch, once one has ended
    counts: TokenCounts = field(default_factory=TokenCounts)  # of all chunks begun so far

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        return replace(cls(**saved), counts=TokenCounts(**saved["counts"]))


class Batches:
    """The source's rows fill a window, which is dealt out in random order and then filled again."""

    def __init__(
        self,
        source: Source,
        batch_size: int,
        steps: int,
        seed: int,
        device: torch.device,
        least_rows: int = 1,
        window_rows: int | None = None,
        first: Cursor = Cursor(),
        repeats: Repeats | None = None,
    ) -> None:
        """`window_rows` is the size of the shuffle buffer, unless `least_rows` is more."""
        self.source, self.batch_size, self.steps, self.seed = source, batch_size, steps, seed
        self.first, columns = first, source.layout.columns
        self.repeats = repeats
        self.whitener = repeats.coding.whitener if repeats else source.chunk_whitener
        self._stream = repeats.stream if repeats else partial(shared_chunks, source.chunks)
        # A window of more than a round would put a row's repeats side by side.
        window_rows = window_rows or min(default_window(source), repeats.rows if repeats else sys.maxsize)
        window_steps = max(window_rows // batch_size, -(-least_rows // batch_size))
        self.window_rows = min(window_steps, steps - first.step) * batch_size
        self._window = torch.empty(self.window_rows, columns, device=device)
        self.on_fill: Callable[[int, int], None] = lambda _filled, _wanted: None
        self._filled, self.next_chunk = 0, -1  # the latter while a window is being filled
        self.start: Cursor | None = None  # of the window that is held
        self.end = first
        self._chunks: Iterator[Chunk] | None = None
        self._begun: Chunk | None = None

    @property
    def end_in_source(self) -> Cursor:
        """Where a longer run would go on."""
        return (
            replace(self.end, chunk=self.repeats.rounds.next_fresh(self.end.chunk), row=0)
            if self.repeats
            else self.end
        )

    def first_window(self) -> Iterator[Tensor]:
        """The first window's batches, over and over."""
        while True:
            yield from itertools.islice(
                self.read(self.first, self.first.step), self.window_rows // self.batch_size
            )

    def read(self, cursor: Cursor, step: int) -> Iterator[Tensor]:
        """Batches from `step` on. `cursor` is a value that `start` had at or before that step."""
        return (raw(x, self.whitener) for x in self.read_as_kept(cursor, step) if x is not None)

    def read_as_kept(self, cursor: Cursor, step: int, stop: int = sys.maxsize) -> Iterator[Tensor | None]:
        """The same up to step `stop`, but still whitened by `whitener`, which training undoes as it whitens.

        None comes before each chunk is fetched, for `in_turns`.
        """
        while cursor.step < self.steps:
            if cursor != self.start:
                yield from self._fill(cursor)
            order = torch.from_numpy(
                np.random.default_rng([self.seed, cursor.step]).permutation(self._filled)
            )
            order = order.to(self._window.device)
            for i in range(max(step - cursor.step, 0), min(self.end.step, stop) - cursor.step):
                yield self._window.index_select(0, order[i * self.batch_size : (i + 1) * self.batch_size])
            if self._filled < self.window_rows or self.end.step >= stop:
                return
            cursor = self.end

    def _fill(self, start: Cursor) -> Iterator[None]:
        if self._chunks is None or start != self.end:
            self._chunks, self._begun = self._stream(start.chunk, self._window.device), None
        wanted = min(self.window_rows, (self.steps - start.step) * self.batch_size)
        at, self._filled, self.start = start, 0, None
        while self._filled < wanted:
            if self._begun is None:
                self.next_chunk = at.chunk
                yield None
            if self._begun is None and (begun := next(self._chunks, None)) is not None:
                self._begun = begun
                if begun.epoch and at.distinct is None:
                    at = replace(at, distinct=at.counts.kept)
                at = replace(at, epoch=begun.epoch, counts=at.counts if at.row else at.counts + begun.counts)
            if self._begun is None:
                break
            rows = self._begun.rows[at.row : at.row + wanted - self._filled]
            self._window[self._filled : self._filled + len(rows)] = rows
            self._filled += len(rows)
            at = replace(at, row=at.row + len(rows))
            if at.row >= len(self._begun.rows):
                at, self._begun = replace(at, chunk=at.chunk + 1, row=0), None
            self.on_fill(self._filled, wanted)
        self.start, self.end = start, replace(at, step=start.step + self._filled // self.batch_size)


def in_turns(readers: dict[Batches, Iterator[Tensor | None]]) -> Iterator[tuple[Batches, Tensor]]:
    """The batches of several layers. The one that is furthest back in the text always fetches next.

    So all ask for a chunk in turn, and share the model's pass over it. Each gets what it would get alone.
    """
    readers = dict(readers)
    for batches in readers:
        batches.next_chunk = -1
    while readers:
        for x in readers[batches := min(readers, key=lambda each: each.next_chunk)]:
            if x is None:
                break
            yield batches, x
        else:
            del readers[batches]
