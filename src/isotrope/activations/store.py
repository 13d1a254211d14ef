"""The sharded store that `collect` writes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.arrays import Blocks, on_disk
from isotrope.activations.calibration import to_halves
from isotrope.activations.exclusion import Exclusion, TokenCounts
from isotrope.activations.source import Chunk, Provenance
from isotrope.errors import InputError
from isotrope.storage import check_version, read_json, read_tensors, write_tensors

RECORD = "store.json"
HELD_OUT = "held-out.safetensors"


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:06d}.safetensors"


def write_shard(path: Path, rows: Tensor, halves: bool, **others: Tensor) -> None:
    values, scale = to_halves(rows) if halves and len(rows) else (rows, 1.0)
    write_tensors(path, {"activations": values.cpu(), **others}, scale=scale)


class Store:
    """A finished store, as a source for training."""

    def __init__(self, folder: Path, seed: int = 0) -> None:
        self.folder, self.seed = folder, seed
        self.record = check_version(read_json(folder / RECORD), folder / RECORD)
        if not self.record.get("finished"):
            raise InputError(f"{folder} is unfinished; run the same collect command again to finish it")
        self.provenance = Provenance(**self.record["provenance"])
        rule = self.record["exclusion"]
        self.exclusion = Exclusion(**rule | {"special_ids": tuple(rule["special_ids"])})
        self.counts = TokenCounts(**self.record["counts"])
        self.blocks = Blocks([on_disk(shard_path(folder, number)) for number in range(self.record["shards"])])
        self.d = self.blocks.d
        self.size: int | None = self.blocks.rows

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        origin = self.provenance
        error = (
            f", with a median error of {origin.precision_error:.1%} after whitening"
            if origin.precision_error
            else ""
        )
        return f"{self.folder} holds {self.counts}.\nProducts ran in {origin.precision}{error}."

    def chunks(self, start: int, stride: int, device: torch.device) -> Iterator[Chunk]:
        for rows, epoch in self.blocks.shuffled(
            np.arange(len(self.blocks)), self.seed, start, stride, device
        ):
            yield Chunk(rows, TokenCounts(kept=len(rows)), epoch)

    def held_out(self) -> Tensor:
        array = on_disk(self.folder / HELD_OUT)
        return array.read(0, array.shape[0])

    def held_out_contexts(self) -> Tensor:
        return read_tensors(self.folder / HELD_OUT)["tokens"]
