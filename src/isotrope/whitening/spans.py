"""A whitener for each span of a row. Cost grows with the number of spans, and not with its square."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from isotrope.whitening.whitener import Whitener


@dataclass(frozen=True)
class BlockDiagonal:
    """A matrix that is 0 outside these square blocks."""

    blocks: list[Tensor]

    @property
    def _sizes(self) -> list[int]:
        return list(map(len, self.blocks))

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self._sizes), sum(self._sizes)

    @property
    def T(self) -> "BlockDiagonal":
        return BlockDiagonal([block.T for block in self.blocks])

    def __matmul__(self, other: Tensor) -> Tensor:
        pairs = zip(self.blocks, other.split(self._sizes), strict=True)
        return torch.cat([block @ part for block, part in pairs])

    def __rmatmul__(self, rows: Tensor) -> Tensor:
        pairs = zip(rows.split(self._sizes, -1), self.blocks, strict=True)
        return torch.cat([part @ block for part, block in pairs], -1)


@dataclass(frozen=True)
class SpanWhiteners:
    """Together they act as one `Whitener` of the whole row."""

    parts: tuple[Whitener, ...]

    @property
    def mean(self) -> Tensor:
        return torch.cat([each.mean for each in self.parts])

    @property
    def matrix(self) -> BlockDiagonal:
        return BlockDiagonal([each.matrix for each in self.parts])

    @property
    def inverse(self) -> BlockDiagonal:
        return BlockDiagonal([each.inverse for each in self.parts])

    def whiten(self, x: Tensor) -> Tensor:
        return torch.cat([each.whiten(own) for each, own in by_span(self, x)], -1)

    def dewhiten(self, z: Tensor) -> Tensor:
        return torch.cat([each.dewhiten(own) for each, own in by_span(self, z)], -1)

    def tensors(self, prefix: str = "") -> dict[str, Tensor]:
        named = (each.tensors(f"{prefix}span_{i}.") for i, each in enumerate(self.parts))
        return {name: tensor for tensors in named for name, tensor in tensors.items()}


RowWhitener = Whitener | SpanWhiteners


def side_by_side(whiteners: Iterable[Whitener]) -> RowWhitener:
    parts = tuple(whiteners)
    return SpanWhiteners(parts) if len(parts) > 1 else parts[0]


def by_span(whitener: RowWhitener, rows: Tensor) -> list[tuple[Whitener, Tensor]]:
    """Each whitener with its own columns."""
    columns = rows.split([len(each.mean) for each in whitener.parts], -1)
    return list(zip(whitener.parts, columns, strict=True))


def whitener_from(tensors: dict[str, Tensor], prefix: str = "") -> RowWhitener:
    """The reverse of `tensors`."""
    numbered = (f"{prefix}span_{i}." for i in itertools.count())
    prefixes = list(itertools.takewhile(lambda each: f"{each}mean" in tensors, numbered))
    return side_by_side(Whitener.from_tensors(tensors, each) for each in prefixes or [prefix])
