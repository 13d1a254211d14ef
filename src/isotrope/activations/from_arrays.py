"""The user's own activations, from any model or modality."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.arrays import Array, Blocks, as_rows, in_memory
from isotrope.activations.exclusion import Exclusion, TokenCounts
from isotrope.activations.source import Chunk, Provenance
from isotrope.errors import InputError
from isotrope.storage import digest

_SCAN_ROWS = 8192


class _OwnRows:
    provenance = Provenance()

    def __init__(self, held_out: Tensor, max_norm_ratio: float, transcode: bool) -> None:
        self.d = held_out.shape[1]
        if transcode and self.d % 2:
            raise InputError(
                f"--transcode reads rows as two halves, input and output, but they have {self.d} columns"
            )
        self._content = 0
        self.exclusion = Exclusion.calibrated(held_out, None, (), max_norm_ratio, self.d // 2 * transcode)
        self._held_out = self._chunk(held_out, 0).rows.cpu()

    def _chunk(self, rows: Tensor, epoch: int) -> Chunk:
        kept, counts = self.exclusion.apply(rows)
        return Chunk(rows if counts.kept == len(rows) else rows[kept], counts, epoch)

    def held_out(self) -> Tensor:
        return self._held_out

    def held_out_contexts(self) -> None:
        return None

    def fingerprint(self) -> str:
        """Of the held-out rows, and of all others if they can be read ahead of training."""
        return digest([_checksum(self._held_out), self._content])


class ArraySource(_OwnRows):
    def __init__(
        self,
        arrays: Sequence[Array],
        held_out_tokens: int,
        max_norm_ratio: float,
        seed: int,
        transcode: bool = False,
    ) -> None:
        self.blocks, self.seed = Blocks(arrays), seed
        if self.blocks.rows < 20:
            raise InputError(f"{arrays[0].name}: {self.blocks.rows} rows are too few to fit a whitener")
        # The held-out rows are the same for every seed.
        order = np.random.default_rng(0).permutation(len(self.blocks))
        held_out = min(-(-held_out_tokens // self.blocks.block_rows), max(len(order) // 10, 1))
        self._training = order[held_out:]
        rows = self.blocks.read(order[:held_out], torch.device("cpu"))
        super().__init__(rows.nan_to_num(0, 0, 0), max_norm_ratio, transcode)
        self.size: int | None = sum(map(self._scan, arrays), TokenCounts()).kept - len(self._held_out)

    def _scan(self, array: Array) -> TokenCounts:
        """One NaN should stop the job now, not in its last hour."""
        counts = TokenCounts()
        for start in range(0, array.shape[0], _SCAN_ROWS):
            rows = array.read(start, min(start + _SCAN_ROWS, array.shape[0]))
            self._content = _checksum(rows, self._content)
            try:
                counts += self.exclusion.apply(rows)[1]
            except InputError as error:
                row = start + int(rows.norm(dim=1).isfinite().logical_not().nonzero()[0])
                raise InputError(f"{error} (row {row:,} of {array.name})") from None
        return counts

    def chunks(self, start: int, stride: int, device: torch.device) -> Iterator[Chunk]:
        return itertools.starmap(
            self._chunk, self.blocks.shuffled(self._training, self.seed, start, stride, device)
        )


class IterableSource(_OwnRows):
    """Batches in the order given. The first ones are held out. A one-shot iterator is read once."""

    def __init__(
        self,
        batches: Iterable[Any],
        tokens: int | None,
        held_out_tokens: int,
        max_norm_ratio: float,
        transcode: bool = False,
    ) -> None:
        self._batches = batches
        self._one_shot = isinstance(batches, Iterator)
        if tokens is None and not isinstance(batches, Sized):
            raise InputError(
                "give tokens=: the length of this iterable is unknown, and the schedule needs it"
            )
        sizes_and_keys = (
            [(len(x), int(_row_keys(x).sum())) for x in self._read()] if isinstance(batches, Sized) else []
        )
        rows = sum(size for size, _ in sizes_and_keys) or None
        wanted = max(min(held_out_tokens, (rows or tokens or 0) // 10), 2)
        self._stream, self._position = self._read(), 0
        head: list[Tensor] = []
        while sum(map(len, head)) < wanted and (batch := next(self._stream, None)) is not None:
            head.append(batch)
        if sum(map(len, head)) < wanted:
            raise InputError(f"the iterable gave only {sum(map(len, head))} rows, too few to fit a whitener")
        first = torch.cat(head)
        super().__init__(first[:wanted], max_norm_ratio, transcode)
        self._content = sum(key for _, key in sizes_and_keys) % 2**64
        self.size = None if rows is None else rows - wanted
        self._held_out_keys = _row_keys(first[:wanted])
        self._numbered = enumerate(self._epochs(itertools.chain([first[wanted:]], self._stream)))

    def _read(self) -> Iterator[Tensor]:
        d = None
        for batch in self._batches:
            # A DataLoader over a TensorDataset wraps each batch in a list.
            batch = batch[0] if isinstance(batch, list | tuple) and len(batch) == 1 else batch
            array = in_memory(as_rows(batch, "each batch"))
            if (d := d or array.shape[1]) != array.shape[1]:
                raise InputError(f"a batch has {array.shape[1]} columns, but the first had {d}")
            # Copied, because a generator may reuse its buffer.
            yield array.read(0, array.shape[0]).clone()

    def _epochs(self, first: Iterator[Tensor]) -> Iterator[Chunk]:
        yield from (self._chunk(rows, 0) for rows in first)
        for epoch in () if self._one_shot else itertools.count(1):
            total = 0
            # A DataLoader may shuffle, so held-out rows are recognised by content.
            for rows in self._read():
                chunk = self._chunk(
                    rows[~torch.isin(_row_keys(rows), self._held_out_keys).to(rows.device)], epoch
                )
                total += len(chunk.rows)
                yield chunk
            if not total:
                return

    def chunks(self, start: int, stride: int, device: torch.device) -> Iterator[Chunk]:
        if start < self._position:
            raise InputError("an iterable cannot be rewound this far; lower whitener_tokens, or pass arrays")
        for number, chunk in self._numbered:
            self._position = number + 1
            if number >= start and (number - start) % stride == 0:
                yield chunk


def _checksum(rows: Tensor, before: int = 0) -> int:
    return zlib.crc32(rows.cpu().contiguous().numpy().data, before)


def _row_keys(rows: Tensor) -> Tensor:
    bits = rows.contiguous().view(torch.int32).cpu().long()
    return (bits * torch.randint(2**62, bits.shape[1:], generator=torch.Generator().manual_seed(0))).sum(1)
