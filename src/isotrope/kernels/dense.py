"""The same operations as dense products, for codes in which a large share of the latents fire."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from isotrope.kernels.code import SparseCode
from isotrope.kernels.gradient import RowGradient
from isotrope.kernels.portable import FiringStats, PortableKernels


@dataclass(frozen=True)
class DenseCode:
    """As a `SparseCode` with an entry for every latent, so that one formula serves both."""

    values: Tensor  # [tokens, width], valid until the next selection

    def with_values(self, values: Tensor) -> Self:
        return type(self)(values)

    def per_entry(self, numbers: Tensor) -> Tensor:
        return numbers

    def per_latent(self, *entries: Tensor) -> list[Tensor]:
        return [each.sum(0, dtype=torch.float32) for each in entries]


class DenseKernels:
    def __init__(self, sparse: PortableKernels) -> None:
        self.sparse = sparse
        self.dtype, self._matmul = sparse.code_dtype, sparse.matmul

    def positive(self, x: Tensor, encoder: Tensor, bias: Tensor) -> DenseCode:
        code = self.sparse.scratch("code", len(x), len(encoder), self.dtype)
        start = 0
        for pre in self.sparse.pre_activations(x, encoder, bias):
            torch.clamp_min(pre, 0, out=code[start : start + len(pre)])
            start += len(pre)
        return DenseCode(code)

    def spread(self, code: SparseCode) -> DenseCode:
        dense = self.sparse.scratch("code", len(code.offsets) - 1, code.width, self.dtype).zero_()
        places = code.tokens().long() * code.width + code.latents
        dense.view(-1).scatter_add_(0, places, code.values.to(self.dtype))
        return DenseCode(dense)

    def decode(self, code: DenseCode, decoder: Tensor) -> Tensor:
        return self._matmul(code.values, decoder.T, decoder.new_empty(len(code.values), decoder.shape[1]))

    def reconstruct(
        self, code: DenseCode, decoder: Tensor, target: Tensor, weights: Tensor, cost: Tensor
    ) -> tuple[Tensor, Tensor]:
        decoder = self.sparse.rounded("weight", decoder, self.dtype)
        error = self._matmul(code.values, decoder.T, torch.empty_like(target)).sub_(target)
        return error, self.decode_backward(code, decoder, error * weights, cost)

    def decode_backward(self, code: DenseCode, decoder: Tensor, d_output: Tensor, cost: Tensor) -> Tensor:
        """Valid until the next call."""
        d_pre = self.sparse.scratch("d_pre", len(code.values), len(decoder), self.dtype)
        self._matmul(d_output, decoder, d_pre, cost)
        return torch.ops.aten.threshold_backward(d_pre, code.values.to(self.dtype), 0, grad_input=d_pre)

    def gradients(
        self,
        code: DenseCode,
        d_pre: Tensor,
        x: Tensor,
        d_output: Tensor,
        d_encoder: RowGradient,
        d_decoder: RowGradient,
    ) -> FiringStats:
        values, d_pre = code.values.to(self.dtype), d_pre.to(self.dtype)
        self._matmul(d_pre.T, x.T, d_encoder.values)
        self._matmul(values.T, d_output.T, d_decoder.values)
        return self.sparse.dense_firing(values, d_pre)
