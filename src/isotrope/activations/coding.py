"""Activations in fewer bytes than float32."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from isotrope.whitening import RowWhitener, side_by_side

SCALE_BYTES = 4


class Coding(NamedTuple):
    """How rows are kept. In int8, a row is whitened first, and ends with its scale as a float32.

    Rounding then adds the same error in every direction. Raw rows would lose their weak directions.
    """

    dtype: torch.dtype
    whitener: RowWhitener | None = None

    @classmethod
    def in_bytes(cls, pca: RowWhitener) -> "Coding":
        return cls(torch.int8, side_by_side(each.invertible() for each in pca.parts))

    def row_bytes(self, columns: int) -> int:
        return columns * self.dtype.itemsize + SCALE_BYTES * (self.dtype == torch.int8)

    def encode(self, rows: Tensor) -> tuple[Tensor, float]:
        """The values, and a factor for all of them."""
        if self.whitener:
            return _to_int8(self.whitener.whiten(rows)), 1.0
        return _to_float16(rows) if self.dtype == torch.float16 and len(rows) else (rows, 1.0)

    def decode(self, values: Tensor, scale: float) -> Tensor:
        return raw(as_float32(values, scale), self.whitener)


def _to_float16(x: Tensor) -> tuple[Tensor, float]:
    """The factor is a power of two, chosen so that nothing overflows."""
    low, high = torch.aminmax(x)
    scale = 2.0 ** (math.frexp(max(-float(low), float(high)))[1] - 15)
    return (x / scale).half(), scale


def _to_int8(z: Tensor) -> Tensor:
    scales = z.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
    return torch.cat([(z / scales).round_().to(torch.int8), scales.view(torch.int8)], 1)


def as_float32(values: Tensor, scale: Tensor | float = 1.0) -> Tensor:
    """Rows in int8 are still whitened after this."""
    if values.dtype == torch.int8:
        scale = values[:, -SCALE_BYTES:].flatten().clone().view(torch.float32)[:, None]
        values = values[:, :-SCALE_BYTES]
    return (
        values.float()
        if isinstance(scale, float) and scale == 1
        else values.to(torch.float32, copy=True).mul_(scale)
    )


def raw(rows: Tensor, whitener: RowWhitener | None) -> Tensor:
    return whitener.dewhiten(rows) if whitener else rows
