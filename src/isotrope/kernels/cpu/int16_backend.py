"""The CPU back end with 16-bit integers in its dense products."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from isotrope.kernels.cpu.backend import CpuKernels
from isotrope.kernels.cpu.fixed_point import FixedPoint


class FixedPointKernels(CpuKernels):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device, torch.int16)
        self.row_dtype, self.code_dtype = torch.bfloat16, torch.float32

    def _fixed(self, name: str, matrix: Tensor) -> FixedPoint:
        return FixedPoint.of(matrix, partial(self.scratch, name))

    def pre_activations(self, x: Tensor, encoder: Tensor, bias: Tensor) -> Iterator[Tensor]:
        weight = self._fixed("second factor", encoder)
        for chunk in x.split(self.chunk_rows(len(encoder))):
            out = self.scratch("sums", len(chunk), len(encoder), torch.float32)
            yield self._fixed("first factor", chunk).times(weight, out, bias)

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._fixed("first factor", a).times(self._fixed("second factor", b), out, bias)
