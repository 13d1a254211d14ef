"""The same operations as dense products, for codes in which a large share of the latents fire."""

import torch
from torch import Tensor

from isotrope.kernels.gradient import RowGradient
from isotrope.kernels.portable import FiringStats, PortableKernels


class DenseKernels:
    """A code is a [tokens, width] tensor here. It is valid until the next selection."""

    def __init__(self, sparse: PortableKernels) -> None:
        self.sparse = sparse
        self.dtype, self._matmul = sparse.code_dtype, sparse.matmul

    def positive(self, x: Tensor, encoder: Tensor, bias: Tensor, trimmed: bool = True) -> Tensor:
        code = self.sparse.scratch("code", len(x), len(encoder), self.dtype)
        start = 0
        for pre in self.sparse.pre_activations(x, encoder, bias):
            torch.clamp_min(pre, 0, out=code[start : start + len(pre)])
            start += len(pre)
        return code

    def spread(self, latents: Tensor, values: Tensor, width: int) -> Tensor:
        """From [tokens, k] tensors."""
        code = self.sparse.scratch("code", len(values), width, self.dtype).zero_()
        return code.scatter_add_(1, latents.long(), values.to(self.dtype))

    def decode(self, code: Tensor, decoder: Tensor) -> Tensor:
        return self._matmul(code, decoder.T, decoder.new_empty(len(code), decoder.shape[1]))

    def reconstruct(
        self, code: Tensor, decoder: Tensor, target: Tensor, weights: Tensor, cost: Tensor
    ) -> tuple[Tensor, Tensor]:
        decoder = self.sparse.rounded("weight", decoder, self.dtype)
        error = self._matmul(code, decoder.T, torch.empty_like(target)).sub_(target)
        return error, self.decode_backward(code, decoder, error * weights, cost)

    def decode_backward(self, code: Tensor, decoder: Tensor, d_output: Tensor, cost: Tensor) -> Tensor:
        d_pre = self.sparse.scratch("d_pre", len(code), len(decoder), self.dtype)
        self._matmul(d_output, decoder, d_pre, cost)
        return torch.ops.aten.threshold_backward(d_pre, code, 0, grad_input=d_pre)

    def gradients(
        self,
        code: Tensor,
        d_pre: Tensor,
        x: Tensor,
        d_output: Tensor,
        d_encoder: RowGradient,
        d_decoder: RowGradient,
    ) -> FiringStats:
        self._matmul(d_pre.T, x.T, d_encoder.values)
        self._matmul(code.T, d_output.T, d_decoder.values)
        return self.sparse.dense_firing(code, d_pre)
