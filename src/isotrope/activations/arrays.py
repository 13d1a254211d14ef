"""[n, d] arrays in memory or on disk, read in random blocks."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from isotrope.activations.coding import as_float32, raw
from isotrope.activations.prefetch import depth_for, prefetched
from isotrope.devices import sent
from isotrope.errors import InputError, explained
from isotrope.paths import find_files
from isotrope.tensor_files import damaged, open_tensors, read_notes, read_tensors
from isotrope.whitening import RowWhitener

BLOCK_ROWS = 128
BLOCKS_PER_CHUNK = 32
FEWEST_ITEMS = 10
# Shards are read in parts, so each run of this many rows has a checksum of its own.
CHECKED_ROWS, ROW_CHECKSUMS = 32, "row_checksums"


@dataclass(frozen=True)
class Array:
    """Files are not kept mapped, so that their pages never pile up in the process."""

    name: str
    shape: tuple[int, ...]
    stored: Callable[[int, int], Tensor]  # rows from start to stop, in their own number format
    scale: float = 1.0
    whitener: RowWhitener | None = None  # of rows in int8
    positions: int = 1  # rows of one item, which are held out together

    def read(self, start: int, stop: int) -> Tensor:
        return raw(as_float32(self.stored(start, stop), self.scale), self.whitener)

    def __post_init__(self) -> None:
        if len(self.shape) != 2 or not self.shape[1]:
            shapes = "[n, d] or [items, positions, d]"
            raise InputError(f"{self.name} has shape {list(self.shape)}, but activations must be {shapes}")


def as_rows(values: Any, name: str) -> Tensor:
    if not isinstance(values, Tensor | np.ndarray):
        raise InputError(f"{name} should be a tensor or an array, not a {type(values).__name__}")
    if not (values.is_floating_point() if isinstance(values, Tensor) else values.dtype.kind == "f"):
        raise InputError(f"{name} holds {values.dtype} values, but activations must be floating point")
    return (
        values.detach().float()
        if isinstance(values, Tensor)
        else torch.from_numpy(np.array(values, np.float32))
    )


def _of_items(name: str, shape: Sequence[int], items: Callable[[int, int], Any]) -> Array:
    """From [items, positions, d] or [n, d]. `items` gives a run along the first dimension."""
    if len(shape) <= 2:
        return Array(name, tuple(shape), lambda start, stop: as_rows(items(start, stop), name))
    each = math.prod(shape[1:-1]) or 1

    def rows(start: int, stop: int) -> Tensor:
        whole = items(start // each, -(-stop // each)).reshape(-1, shape[-1])
        return as_rows(whole[start % each :][: stop - start], name)

    # A few long items are more likely batches, which cannot be held out whole.
    positions = each if shape[0] >= FEWEST_ITEMS else 1
    return Array(name, (math.prod(shape[:-1]), shape[-1]), rows, positions=positions)


def in_memory(values: Tensor | np.ndarray) -> Array:
    return _of_items("the activations", values.shape, lambda start, stop: values[start:stop])


def on_disk(path: Path, whitener: RowWhitener | None = None) -> Array:
    """`whitener` is that of a store in int8."""
    if path.suffix.lower() == ".safetensors":
        return _safetensors(path, whitener)
    if path.suffix.lower() != ".npy":
        raise InputError(f"{path} is neither a folder from collect nor a .npy or .safetensors file")
    with explained(f"cannot read {path}", OSError), path.open("rb") as file:
        zipped = file.read(2) == b"PK"
    if zipped:
        raise InputError(f"{path} is an .npz archive; save its array with numpy.save")
    with explained(f"cannot read {path}", OSError, ValueError, EOFError):
        whole = np.lib.format.open_memmap(path, mode="r")
    layout = whole.dtype, "r", whole.offset, whole.shape, "F" if np.isfortran(whole) else "C"
    return _of_items(str(path), whole.shape, lambda a, b: np.memmap(path, *layout)[a:b])  # type: ignore[call-overload]


def row_checksums(rows: Tensor) -> list[int]:
    """Of contiguous rows on the CPU."""
    content = rows.view(torch.uint8).numpy()
    return [
        xxh3_64_intdigest(content[i : i + CHECKED_ROWS].data) >> 1 for i in range(0, len(rows), CHECKED_ROWS)
    ]


def _safetensors(path: Path, whitener: RowWhitener | None) -> Array:
    with open_tensors(path) as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        if len(shapes) != 1 and "activations" not in shapes:
            raise InputError(
                f"{path} should hold one tensor, or one called 'activations'; it has: {', '.join(shapes)}"
            )
        key = "activations" if "activations" in shapes else next(iter(shapes))
        dtype = (
            file.get_tensor(key).dtype
            if 0 in shapes[key] or not shapes[key]
            else file.get_slice(key)[:1].dtype
        )
    if dtype == torch.int8 and ROW_CHECKSUMS in shapes and not whitener:
        raise InputError(f"{path} is a shard of a store; give --activations the store's folder")
    if not whitener:
        as_rows(torch.empty(0, dtype=dtype), str(path))
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        offset = 8 + length + json.loads(file.read(length))[key]["data_offsets"][0]

    def read(start: int, stop: int) -> Tensor:
        """A plain read is several times faster than opening the file through safetensors."""
        rows = torch.empty(stop - start, *shapes[key][1:], dtype=dtype)
        with explained(f"cannot read {path}", OSError), path.open("rb") as file:
            file.seek(offset + start * math.prod(shapes[key][1:]) * dtype.itemsize)
            if file.readinto(rows.view(torch.uint8).numpy().data) != rows.nbytes:
                raise InputError(f"{path} has been cut short")
        return rows

    if len(shapes[key]) > 2:
        return _of_items(str(path), shapes[key], read)
    if ROW_CHECKSUMS not in shapes:
        return Array(str(path), shapes[key], read, read_notes(path).get("scale", 1.0))
    expected = read_tensors(path, [ROW_CHECKSUMS])[ROW_CHECKSUMS].numpy().copy()

    def checked(start: int, stop: int) -> Tensor:
        first, last = start // CHECKED_ROWS, -(-stop // CHECKED_ROWS)
        rows = read(first * CHECKED_ROWS, min(last * CHECKED_ROWS, shapes[key][0]))
        if row_checksums(rows) != expected[first:last].tolist():
            raise damaged(path)
        return rows[start % CHECKED_ROWS :][: stop - start]

    shape = (shapes[key][0], len(whitener.mean)) if whitener else shapes[key]
    return Array(str(path), shape, checked, read_notes(path).get("scale", 1.0), whitener)


class Blocks:
    """Arrays cut into short runs of rows. Drawing runs at random mixes data that is stored in order."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays = arrays
        self.d = arrays[0].shape[1]
        for array in arrays:
            if array.shape[1] != self.d:
                raise InputError(
                    f"{array.name} has {array.shape[1]} columns, but {arrays[0].name} has {self.d}"
                )
        self.rows = sum(array.shape[0] for array in arrays)
        self.block_rows = min(max(self.rows // 2048, 1), BLOCK_ROWS)
        self._sizes = [max(self.block_rows // array.positions, 1) * array.positions for array in arrays]
        self.block_rows = max(self._sizes)
        pairs = zip(arrays, self._sizes, strict=True)
        self._firsts = np.cumsum([0, *(-(-array.shape[0] // size) for array, size in pairs)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def held_out_first(self) -> np.ndarray:
        """All blocks in a random order, of which training holds out the first."""
        return np.random.default_rng(0).permutation(len(self))

    def read(self, blocks: np.ndarray, device: torch.device) -> Tensor:
        """Rows travel as they are stored, and become float32 on the device. Those in int8 stay whitened."""
        rows, scales = self.gather(blocks, pinned=device.type == "cuda")
        return as_float32(sent(rows, device), sent(scales, device)[:, None])

    def gather(self, blocks: np.ndarray, pinned: bool = False) -> tuple[Tensor, Tensor]:
        """The host's part of reading: the rows as they are stored, and a factor for each."""
        parts, scales = [], []
        for block, i in zip(blocks, np.searchsorted(self._firsts, blocks, side="right") - 1, strict=True):
            array, start = self.arrays[i], int(block - self._firsts[i]) * self._sizes[i]
            parts.append(array.stored(start, min(start + self._sizes[i], array.shape[0])))
            scales.append(array.scale)
        scale = torch.from_numpy(np.repeat(np.array(scales, np.float32), list(map(len, parts))))
        dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else torch.float32
        dtype = torch.float32 if dtype == torch.float64 else dtype
        rows = torch.empty(len(scale), parts[0].shape[1], dtype=dtype, pin_memory=pinned)
        return torch.cat(parts, out=rows), scale

    def shuffled(
        self, blocks: np.ndarray, seed: int, start: int, stride: int, device: torch.device
    ) -> Iterator[tuple[Tensor, int]]:
        """Every `stride`th chunk of the given blocks from the `start`th on, with its epoch."""
        order = lru_cache(1)(lambda epoch: np.random.default_rng([seed, epoch]).permutation(blocks))
        places = (divmod(i, -(-len(blocks) // BLOCKS_PER_CHUNK)) for i in itertools.count(start, stride))
        chunks = (
            (self.read(order(epoch)[i * BLOCKS_PER_CHUNK :][:BLOCKS_PER_CHUNK], device), epoch)
            for epoch, i in places
        )
        # About as much as the shuffle window holds, so that refilling it is a copy on the device.
        return prefetched(
            chunks,
            depth_for(
                device,
                2**29 // (4 * self.d * max(self.block_rows, BLOCK_ROWS) * BLOCKS_PER_CHUNK * stride) + 2,
            ),
            device,
        )


def array_files(names: Sequence[str]) -> list[Path]:
    files = find_files(
        names, lambda path: path.suffix.lower() in (".npy", ".safetensors"), ".npy or .safetensors files"
    )
    if any(file.name.startswith("held-out") and file.with_name("store.json").exists() for file in files):
        raise InputError("give --activations the folder that collect wrote, and nothing else")
    return files
