"""The sparse operations as differentiable functions. Their cost grows with the entries alone."""

from typing import Any

import torch
from torch import Tensor

from isotrope.kernels.code import SparseCode
from isotrope.kernels.portable import PortableKernels


def at_entries(kernels: PortableKernels, code: SparseCode, x: Tensor, rows: Tensor, bias: Tensor) -> Tensor:
    """x @ rows.T + bias at each entry of the code, whatever its value."""
    return kernels.decode_backward(code.with_values(torch.ones_like(code.values)), rows, x, bias)


class _PreActivations(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: PortableKernels, code: SparseCode, x: Tensor, encoder: Tensor, bias: Tensor
    ) -> Tensor:
        ctx.kernels, ctx.code = kernels, code
        ctx.save_for_backward(x, encoder)
        return code.values.clone()

    @staticmethod
    def backward(ctx: Any, d_values: Tensor) -> tuple[Tensor | None, ...]:
        x, encoder = ctx.saved_tensors
        d_pre = ctx.code.with_values(d_values * (ctx.code.values != 0))
        d_x = ctx.kernels.decode(d_pre, encoder) if x.requires_grad else None
        return None, None, d_x, ctx.kernels.transposed_matmul(d_pre, x), *d_pre.per_latent(d_pre.values)


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: PortableKernels, code: SparseCode, values: Tensor, decoder: Tensor
    ) -> Tensor:
        ctx.kernels, ctx.code = kernels, code
        ctx.save_for_backward(decoder)
        return kernels.decode(code, decoder)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (decoder,), d_output = ctx.saved_tensors, d_output.contiguous()
        d_values = at_entries(ctx.kernels, ctx.code, d_output, decoder, decoder.new_zeros(len(decoder)))
        return None, None, d_values, ctx.kernels.transposed_matmul(ctx.code, d_output)


def tracked(
    kernels: PortableKernels, code: SparseCode, x: Tensor, encoder: Tensor, bias: Tensor
) -> SparseCode:
    """A code whose values are x @ encoder.T + bias, with the gradients that this implies."""
    return code.with_values(_PreActivations.apply(kernels, code, x, encoder, bias))


def decode(kernels: PortableKernels, code: SparseCode, decoder: Tensor) -> Tensor:
    return _Decode.apply(kernels, code.with_values(code.values.detach().contiguous()), code.values, decoder)
