"""Matrices as integers with a scale for each row, for processors without bfloat16.

In 16 bits, products are twice as fast as in float32 with VNNI, and 1.5 times with AVX2.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from isotrope.kernels.cpu import numba_fixed
from isotrope.kernels.cpu.numba_fixed import LANES, TILE_PANELS
from isotrope.kernels.cpu.numba_tools import arrays, match_threads

Room = Callable[[int, int, torch.dtype], Tensor]


def typical_error(length: int) -> float:
    """Of a 16-bit product of rows this long, relative to its result for rows in random directions."""
    return (length / 6) ** 0.5 / numba_fixed.NORM


def _fresh(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(rows, columns, dtype=dtype)


def _panels(rows: int, row_bytes: int, room: Room) -> np.ndarray:
    count, words = -(-rows // (LANES * TILE_PANELS)) * TILE_PANELS, -(-row_bytes // (4 * LANES)) * LANES
    return room(count, words * LANES, torch.int32).numpy()


@dataclass(frozen=True)
class FixedPoint:
    panels: np.ndarray
    scales: np.ndarray
    length: int  # of a row
    kind: type[np.int8 | np.int16]

    @classmethod
    def of(cls, matrix: Tensor, room: Room = _fresh) -> Self:
        """In 16 bits."""
        match_threads()
        panels, scales = _panels(len(matrix), 2 * matrix.shape[1], room), np.empty(len(matrix), np.float32)
        if matrix.T.is_contiguous():
            numba_fixed.pack_columns(*arrays(matrix.T.float()), panels, scales)
        else:
            numba_fixed.pack_rows(*arrays(matrix.float()), panels, scales)
        return cls(panels, scales, matrix.shape[1], np.int16)

    @classmethod
    def of_bytes(cls, rows: Tensor, scales: Tensor, offset: int, room: Room = _fresh) -> tuple[Self, Tensor]:
        """int8 rows plus an offset, and their sums without it. A second factor is read as unsigned."""
        panels, sums = _panels(len(rows), rows.shape[1], room), torch.empty(len(rows))
        numba_fixed.pack_bytes(rows.numpy(), offset, panels, sums.numpy())
        return cls(panels, scales.numpy(), rows.shape[1], np.int8), sums

    def times(
        self, other: Self, out: Tensor, bias: Tensor | None = None, margins: Tensor | None = None
    ) -> Tensor:
        """out = self @ other.T + bias, with a margin added to each row's integer sums. All are float32."""
        bias = out.new_zeros(out.shape[1]) if bias is None else bias.float()
        # The loops check no bounds.
        if (*out.shape, len(bias), self.length) != (len(self.scales), *[len(other.scales)] * 2, other.length):
            raise ValueError("the shapes of a product do not match")
        if out.dtype != torch.float32:
            raise ValueError("the output of a product must be float32")
        shifts = arrays(out.new_zeros(len(out)) if margins is None else margins, bias)
        left, right = (self.panels, self.scales, shifts[0]), (other.panels, other.scales, shifts[1])
        numba_fixed.product(*left, *right, out.numpy(), np.empty(0, self.kind))
        return out

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """x @ self.T + bias"""
        rows = x.reshape(-1, x.shape[-1])
        out = self.of(rows).times(self, _fresh(len(rows), len(self.scales), torch.float32), bias)
        return out.view(*x.shape[:-1], len(self.scales))
