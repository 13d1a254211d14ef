"""Several passes over activations that are made once."""

import io
import itertools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple, Self

import torch

from isotrope.activations.coding import Coding, as_float32
from isotrope.activations.exclusion import TokenCounts
from isotrope.activations.source import Chunk, Source, shared_chunks
from isotrope.devices import sent
from isotrope.errors import explained
from isotrope.paths import nearest_existing
from isotrope.resources import check_disk, memory_of
from isotrope.world import world

# Repeats are worth more the further apart they are. A round holds at most this many numbers, 32 GB in int8.
ROUND_NUMBERS = 32 * 10**9
# A round that takes more of the host's memory than this goes to disk.
MEMORY_SHARE = 0.25


@dataclass(frozen=True)
class Rounds:
    """A round is some fresh chunks, and then the same chunks again until each has had its passes."""

    passes: int
    chunks: int  # fresh ones in a round
    first: int = 0  # the source's chunk at which the first round starts

    @classmethod
    def of(cls, tokens: int, passes: int, source: Source, first: int) -> Self:
        """Of equal size, so that the last is no shorter than the others."""
        fresh = tokens / passes
        rounds = math.ceil(fresh * source.layout.columns / ROUND_NUMBERS)
        return cls(passes, math.ceil(fresh / rounds / source.chunk_rows), first)

    def locate(self, place: int) -> tuple[int, int, int]:
        """For a place in the repeated stream: its round's first chunk, its pass, and the source's chunk."""
        done, within = divmod(place - self.first, self.passes * self.chunks)
        earlier_passes, offset = divmod(within, self.chunks)
        start = self.first + done * self.chunks
        return start, earlier_passes, start + offset

    def next_fresh(self, place: int) -> int:
        """The source's first chunk that had not been begun at this place."""
        start, earlier_passes, number = self.locate(place)
        return start + self.chunks if earlier_passes else number + 1


class Room(NamedTuple):
    memory: float = 0  # bytes, on the host
    disk: float = 0
    layers: int = 1  # that keep their activations at the same time


class _Kept(NamedTuple):
    offset: int
    shape: torch.Size
    scale: float
    counts: TokenCounts
    epoch: int


class Repeats:
    """Each process keeps the chunks that it made. A resumed run makes them again as they come up."""

    def __init__(
        self, source: Source, rounds: Rounds, coding: Coding, folder: Path, seeks: bool, taken: Room
    ) -> None:
        """`folder` is on the disk to use if memory is short. A source that `seeks` can be read again.

        `taken` is what the rest of the job needs.
        """
        self.source, self.rounds, self.coding = source, rounds, coding
        self.rows = rounds.chunks * source.chunk_rows
        self._folder = nearest_existing(folder)
        size = taken.layers * self.rows * coding.row_bytes(source.layout.columns)
        world().each(partial(self._make_room, taken, size))
        self._kept: dict[int, _Kept] = {}
        self._round: int | None = None
        self._fresh: Iterator[Chunk] = iter(())
        self._seeks, self._next = seeks, sys.maxsize  # the number of the chunk that `_fresh` gives next

    def _make_room(self, taken: Room, size: int) -> None:
        self._file: IO[bytes] = io.BytesIO()
        memory = memory_of(torch.device("cpu"))
        if size / world().size > min(MEMORY_SHARE * memory, (memory - taken.memory) / 2):
            check_disk(self._folder, size + taken.disk, "repeating activations, which --passes 1 turns off,")
            # It has no name, so a kill leaves nothing behind.
            with explained(f"cannot write to {self._folder}", OSError):
                self._file = TemporaryFile(dir=self._folder)  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def stream(self, place: int, device: torch.device) -> Iterator[Chunk]:
        """As `shared_chunks`, from a place in the repeated stream. Only fresh chunks count their tokens."""
        while True:
            start, earlier_passes, number = self.rounds.locate(place)
            end, given = start + self.rounds.chunks, 0
            self._open_round(start)
            for chunk in shared_chunks(partial(self._own, start, end), number, device):
                given += 1
                yield chunk._replace(counts=TokenCounts()) if earlier_passes else chunk
            if given < end - number:
                # The source has ended. Empty chunks fill its last round, which still gets all its passes.
                if not any(world().gather(bool(self._kept))):
                    return
                nothing = Chunk(torch.empty(0, self.source.layout.columns, device=device), TokenCounts(), 0)
                yield from itertools.repeat(nothing, end - number - given)
            place += end - number

    def _open_round(self, start: int) -> None:
        if start != self._round:
            self._round, self._kept = start, {}
            self._file.seek(0)
            self._file.truncate()

    def _own(self, start: int, end: int, first: int, stride: int, device: torch.device) -> Iterator[Chunk]:
        for number in range(first, end, stride):
            if number not in self._kept and (number != self._next if self._seeks else number < self._next):
                self._next = number if self._seeks else start + (number - start) % stride
                self._fresh = self.source.chunks(self._next, stride, device)
            while number not in self._kept:
                if (chunk := next(self._fresh, None)) is None:
                    return
                self._keep(self._next, chunk)
                self._next += stride
            yield self._read(self._kept[number], device)

    def _keep(self, number: int, chunk: Chunk) -> None:
        values, scale = self.coding.encode(chunk.rows)
        self._kept[number] = _Kept(
            self._file.seek(0, io.SEEK_END), values.shape, scale, chunk.counts, chunk.epoch
        )
        with explained(f"cannot keep activations for --passes in {self._folder}", OSError):
            self._file.write(values.cpu().contiguous().view(torch.uint8).flatten().numpy().data)
            self._file.flush()

    def _read(self, kept: _Kept, device: torch.device) -> Chunk:
        values = torch.empty(kept.shape, dtype=self.coding.dtype, pin_memory=device.type == "cuda")
        self._file.seek(kept.offset)
        self._file.readinto(values.view(torch.uint8).flatten().numpy().data)  # type: ignore[attr-defined]
        return Chunk(as_float32(sent(values, device), kept.scale), kept.counts, kept.epoch)
