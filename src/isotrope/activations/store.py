"""The sharded store that `collect` writes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.arrays import ROW_CHECKSUMS, Array, Blocks, on_disk, row_checksums
from isotrope.activations.coding import Coding
from isotrope.activations.exclusion import Exclusion, TokenCounts
from isotrope.activations.source import Chunk, Origins, Provenance, Source
from isotrope.errors import InputError
from isotrope.fingerprints import sampled_fingerprint
from isotrope.layout import Layout
from isotrope.migrations import read_record
from isotrope.paths import expanded, found_again
from isotrope.storage import digest, entries_of
from isotrope.tensor_files import read_notes, read_tensors, tensor_names, write_tensors
from isotrope.text.held_out import read_document_keys
from isotrope.whitening import RowWhitener, whitener_from

RECORD = "store.json"
HELD_OUT = "held-out.safetensors"
CODING = "coding.safetensors"


def store_in(names: Sequence[str]) -> Path | None:
    """The folder, if that is all that --activations names and `collect` wrote it."""
    return folder if len(names) == 1 and ((folder := expanded(names[0])) / RECORD).exists() else None


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:06d}.safetensors"


def whitener_of(folder: Path, record: dict[str, Any]) -> RowWhitener | None:
    """Of a store in int8."""
    return whitener_from(read_tensors(folder / CODING)) if record.get("dtype") == "int8" else None


def write_shard(
    path: Path, rows: Tensor, coding: Coding, items: dict[int, Any] | None = None, **others: Tensor
) -> None:
    values, scale = coding.encode(rows)
    values = values.cpu().contiguous()
    checksums = torch.tensor(row_checksums(values), dtype=torch.int64)
    notes = {"scale": scale} | ({"items": items} if items else {})
    write_tensors(path, {"activations": values, ROW_CHECKSUMS: checksums, **others}, **notes)


class Store(Source):
    """A finished store, as a source for training."""

    def __init__(self, folder: Path, seed: int = 0) -> None:
        self.folder, self.seed = folder, seed
        self.record = record = read_record(folder / RECORD)
        if not record.get("finished"):
            raise InputError(f"{folder} is unfinished; run the same collect command again to finish it")
        with entries_of(folder / RECORD):
            model = found_again(record.get("model_folder", ()), folder) or record["provenance"]["model"]
            moved = {"model": model, "data_version": record["settings"]["data_version"]}
            if second := found_again(record.get("second_model_folder", ()), folder):
                moved["second"] = record["provenance"]["second"] | {"model": second}
            self.provenance = Provenance(**record["provenance"] | moved)
            rule = record["exclusion"]
            self.exclusion = Exclusion.from_stored(rule)
            self.counts, self.options = TokenCounts(**record["counts"]), {**record["config"]}
            self._shards = [shard_path(folder, number) for number in range(record["shards"])]
            self.chunk_whitener = whitener_of(folder, record)
            self.blocks = Blocks([on_disk(path, self.chunk_whitener) for path in self._shards])
            self.layout = Layout.from_stored(self.blocks.d, rule)
        self._held_out = on_disk(folder / HELD_OUT)
        self.size: int | None = self.blocks.rows

    def fingerprint(self) -> str:
        outline = digest([self.record["counts"], sampled_fingerprint([self.folder / HELD_OUT])])
        checksums = [read_notes(path).get("checksums") for path in self._shards]
        return f"{outline}-{digest(checksums)}" if any(checksums) else outline

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        origin = self.provenance
        stored = f" and rows are stored in {self.record['dtype']}" if "dtype" in self.record else ""
        error = (
            f", with a median error of {origin.precision_error:.1%} after whitening"
            if origin.precision_error
            else ""
        )
        return f"{self.folder} holds {self.counts}.\nProducts ran in {origin.precision}{stored}{error}."

    def chunks(self, start: int, stride: int, device: torch.device) -> Iterator[Chunk]:
        for rows, epoch in self.blocks.shuffled(
            np.arange(len(self.blocks)), self.seed, start, stride, device
        ):
            yield Chunk(rows, TokenCounts(kept=len(rows)), epoch)

    def shards(self) -> Iterator[tuple[Array, Origins]]:
        """Each one's rows in the model's order, and their tokens, positions and documents."""
        for path, array in zip(self._shards, self.blocks.arrays, strict=True):
            if not set(Origins._fields) <= set(tensor_names(path)):
                raise InputError(
                    f"{self.folder} does not keep its rows' tokens; collect it again, or give --data"
                )
            yield array, Origins(**read_tensors(path, Origins._fields))

    def items(self) -> dict[int, tuple[str, int]]:
        """Of images or sounds, by the ids in `Origins.tokens`: a name, and the window's first frame."""
        notes = (read_notes(path).get("items", {}) for path in self._shards)
        return {int(key): (name, start) for each in notes for key, (name, start) in each.items()}

    def held_out(self) -> Tensor:
        return self._held_out.read(0, self._held_out.shape[0])

    def held_out_contexts(self) -> Tensor:
        return read_tensors(self.folder / HELD_OUT, ["tokens"])["tokens"]

    def held_out_documents(self) -> tuple[Tensor, Tensor] | None:
        if self.provenance.data_version == 1:
            return None
        saved = read_tensors(self.folder / HELD_OUT, ["row_documents", "token_documents"])
        return saved["row_documents"], saved["token_documents"]

    def training_documents(self) -> np.ndarray | None:
        return None if self.provenance.data_version == 1 else read_document_keys(self.folder)
