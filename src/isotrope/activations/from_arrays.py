"""The user's own activations, from any model or modality."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.arrays import Array, Blocks
from isotrope.activations.duplicates import MOST_RECORDED, HeldOutRows, as_documents
from isotrope.activations.exclusion import Exclusion, TokenCounts
from isotrope.activations.source import Chunk, Provenance, Source
from isotrope.config import TrainConfig
from isotrope.errors import InputError
from isotrope.layout import Layout
from isotrope.storage import digest

_SCAN_ROWS = 8192


class OwnRows(Source):
    """What arrays and iterables share."""

    def __init__(self, sample: Tensor, config: TrainConfig) -> None:
        """The sample sets the limit on norms, and is held out."""
        columns = sample.shape[1]
        if config.transcode and columns % 2:
            raise InputError(
                f"--transcode reads rows as two halves, input and output, but they have {columns} columns"
            )
        self.layout, self._content = Layout.of(columns, columns // 2 * config.transcode), 0
        self.provenance = Provenance(held_out_rows=len(sample), data_version=config.data_version)
        self.exclusion = Exclusion.calibrated(self.layout.targets(sample), None, (), config.max_norm_ratio)
        self._held_out = HeldOutRows(self._chunk(sample, 0).rows.cpu())

    def _chunk(self, rows: Tensor, epoch: int) -> Chunk:
        kept, counts = self.exclusion.apply(rows, layout=self.layout)
        return Chunk(rows if counts.kept == len(rows) else rows[kept], counts, epoch)

    def held_out_documents(self) -> tuple[Tensor, None]:
        return torch.from_numpy(as_documents(self.held_out())), None

    def held_out(self) -> Tensor:
        return self._held_out.rows

    def fingerprint(self) -> str:
        """Of the held-out rows, and of all others if they can be read ahead of training."""
        return digest([_checksum(self.held_out()), self._content])


class ArraySource(OwnRows):
    def __init__(self, arrays: Sequence[Array], config: TrainConfig) -> None:
        # Format version 1 held out runs of rows without regard to items.
        arrays = [replace(each, positions=1) for each in arrays] if config.data_version == 1 else arrays
        self.blocks, self.seed = Blocks(arrays), config.order_seed
        if self.blocks.rows < 20:
            raise InputError(f"{arrays[0].name}: {self.blocks.rows} rows are too few to fit a whitener")
        # The held-out rows are the same for every seed.
        order = self.blocks.held_out_first()
        held_out = min(-(-config.held_out_tokens // self.blocks.block_rows), max(len(order) // 10, 1))
        self._training = order[held_out:]
        rows = self.blocks.read(order[:held_out], torch.device("cpu"))
        super().__init__(rows.nan_to_num(0, 0, 0), config)
        self._copies = -self._held_out.counts
        size = sum(map(self._scan, arrays), TokenCounts()).kept - len(self.held_out())
        self._has_copies = config.data_version > 1 and bool(self._copies.any())
        if self._has_copies:
            sample = self._held_out
            self._held_out = sample.keep_rarest(self._copies / max(size, 1))
            size -= int(self._copies[sample.find(self.held_out()).unique()].sum())
        self.size: int | None = size

    def _scan(self, array: Array) -> TokenCounts:
        """One NaN should stop the job now, not in its last hour."""
        counts = TokenCounts()
        for start in range(0, array.shape[0], _SCAN_ROWS):
            rows = array.read(start, min(start + _SCAN_ROWS, array.shape[0]))
            self._content = _checksum(rows, self._content)
            self._copies += (self._held_out.find(rows) + 1).bincount(minlength=len(self._copies) + 1)[1:]
            try:
                counts += self.exclusion.apply(rows, layout=self.layout)[1]
            except InputError as error:
                row = start + int(rows.norm(dim=1).isfinite().logical_not().nonzero()[0])
                raise InputError(f"{error} (row {row:,} of {array.name})") from None
        return counts

    def chunks(self, start: int, stride: int, device: torch.device) -> Iterator[Chunk]:
        chunks = self.blocks.shuffled(self._training, self.seed, start, stride, device)
        if self._has_copies:
            chunks = ((self._held_out.without(rows), epoch) for rows, epoch in chunks)
        return itertools.starmap(self._chunk, chunks)

    def training_documents(self) -> np.ndarray:
        return self._first_rows_keys

    @cached_property
    def _first_rows_keys(self) -> np.ndarray:
        """Of all rows that a pass would read, up to a limit."""
        keys: list[np.ndarray] = []
        for chunk in self.chunks(0, 1, torch.device("cpu")):
            if chunk.epoch or sum(map(len, keys)) >= MOST_RECORDED:
                break
            keys.append(as_documents(chunk.rows))
        return np.concatenate(keys)


def _checksum(rows: Tensor, before: int = 0) -> int:
    return zlib.crc32(rows.cpu().contiguous().numpy().data, before)
