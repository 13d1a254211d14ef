"""[n, d] arrays in memory or on disk, read in random blocks."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrope.errors import InputError, explained
from isotrope.storage import open_tensors, read_notes

BLOCK_ROWS = 128
BLOCKS_PER_CHUNK = 32


@dataclass(frozen=True)
class Array:
    """Files are mapped anew for each read, so that their pages never pile up in the process."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[int, int], Tensor]  # rows from start to stop, as float32

    def __post_init__(self) -> None:
        if len(self.shape) != 2 or not self.shape[1]:
            raise InputError(f"{self.name} has shape {list(self.shape)}, but activations must be [n, d]")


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


def in_memory(values: Tensor | np.ndarray) -> Array:
    """Leading dimensions, such as rows and positions, are merged."""
    rows = values.reshape(-1, values.shape[-1]) if values.ndim > 2 else values
    return Array("the activations", tuple(rows.shape), lambda a, b: as_rows(rows[a:b], "the activations"))


def on_disk(path: Path) -> Array:
    if path.suffix.lower() == ".safetensors":
        return _safetensors(path)
    if path.suffix.lower() != ".npy":
        raise InputError(f"{path} is neither a folder from collect nor a .npy or .safetensors file")
    with explained(f"cannot read {path}", OSError, ValueError, EOFError):
        whole = np.load(path, mmap_mode="r")
    layout = whole.dtype, "r", whole.offset, whole.shape, "F" if np.isfortran(whole) else "C"
    return Array(str(path), whole.shape, lambda a, b: as_rows(np.memmap(path, *layout)[a:b], str(path)))  # type: ignore[call-overload]


def _safetensors(path: Path) -> Array:
    with open_tensors(path) as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    if len(shapes) != 1 and "activations" not in shapes:
        raise InputError(
            f"{path} should hold one tensor, or one called 'activations'; it has: {', '.join(shapes)}"
        )
    key = "activations" if "activations" in shapes else next(iter(shapes))
    scale = read_notes(path).get("scale", 1.0)

    def read(start: int, stop: int) -> Tensor:
        with open_tensors(path) as file:
            return as_rows(file.get_slice(key)[start:stop], str(path)) * scale

    return Array(str(path), shapes[key], read)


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
        self._firsts = np.cumsum([0, *(-(-array.shape[0] // self.block_rows) for array in arrays)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def read(self, blocks: np.ndarray) -> Tensor:
        parts = []
        for block, i in zip(blocks, np.searchsorted(self._firsts, blocks, side="right") - 1, strict=True):
            start = int(block - self._firsts[i]) * self.block_rows
            parts.append(self.arrays[i].read(start, min(start + self.block_rows, self.arrays[i].shape[0])))
        return torch.cat(parts)

    def shuffled(self, blocks: np.ndarray, seed: int, start: int) -> Iterator[tuple[Tensor, int]]:
        """Chunks of the given blocks with their epoch, from the `start`th chunk on."""
        first_epoch, skip = divmod(start, -(-len(blocks) // BLOCKS_PER_CHUNK))
        for epoch in itertools.count(first_epoch):
            order = np.random.default_rng([seed, epoch]).permutation(blocks)
            for first in range(skip * BLOCKS_PER_CHUNK, len(order), BLOCKS_PER_CHUNK):
                yield self.read(order[first : first + BLOCKS_PER_CHUNK]), epoch
            skip = 0
