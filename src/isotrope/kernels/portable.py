"""The sparse operations in plain PyTorch, for any device. Other back ends override these methods."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isotrope.kernels.code import SparseCode
from isotrope.kernels.gradient import RowGradient
from isotrope.kernels.matmul import linear


class FiringStats(NamedTuple):
    """Per-latent sums over a batch."""

    count: Tensor  # type: ignore[assignment]  # tokens on which the latent fired
    activation_sum: Tensor  # its activations
    d_bias: Tensor  # its pre-activations' gradients


def float_keys(floats: Tensor) -> Tensor:
    """Positive floats order like the integers with the same bits."""
    return floats.view(torch.int16 if floats.dtype == torch.bfloat16 else torch.int32)


class AdamScalars(NamedTuple):
    """The entries of the tensor that back ends take as `scalars`, in order."""

    step_size: Any  # the learning rate over the first moment's bias correction
    one_minus_beta1: Any
    one_minus_beta2: Any
    root_correction: Any  # of the second moment's bias
    epsilon: Any
    clip: Any  # the factor that clips the gradient


def dense_adam(
    weights: Tensor, gradient: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, scalars: Tensor
) -> None:
    """In place. The gradient is spent."""
    adam = AdamScalars(*scalars)
    gradient *= adam.clip
    exp_avg.lerp_(gradient, adam.one_minus_beta1)
    exp_avg_sq.lerp_(gradient.square_(), adam.one_minus_beta2)
    denominator = torch.sqrt(exp_avg_sq, out=gradient).div_(adam.root_correction).add_(adam.epsilon)
    weights.addcdiv_(exp_avg, denominator.div_(adam.step_size), value=-1)


class PortableKernels:
    """Shapes: x [tokens, d], encoder and decoder [width, d]. Only `positive` waits for the device."""

    # Share of firing latents above which dense products beat the sparse kernels.
    dense_above = 0.01
    # Of pre-activations held at once.
    chunk_bytes = 2**30
    # Whether a step may be captured as a CUDA graph.
    replays = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of the factors in products; sums and updates are float32
        self.row_dtype = dtype  # of rows that are read at random
        self.code_dtype = dtype  # of dense pre-activations and codes
        self._scratch: dict[str, Tensor] = {}

    def scratch(self, name: str, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        """A reused buffer. Fresh tensors this large cost a CPU more in page faults than in arithmetic."""
        if self.device.type != "cpu":
            # There PyTorch's allocator reuses memory by itself.
            return torch.empty(rows, columns, dtype=dtype, device=self.device)
        size = rows * columns * dtype.itemsize
        if name not in self._scratch or len(self._scratch[name]) < size:
            self._scratch[name] = torch.zeros(size, dtype=torch.uint8)
        return self._scratch[name][:size].view(dtype).view(rows, columns)

    def rounded(self, name: str, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        """Valid until the next use of that name."""
        return (
            matrix
            if matrix.dtype == dtype
            else self.scratch(name, len(matrix), matrix.shape[1], dtype).copy_(matrix)
        )

    def chunk_rows(self, columns: int) -> int:
        return max(self.chunk_bytes // (columns * self.code_dtype.itemsize) // 16 * 16, 192)

    def pre_activations(self, x: Tensor, encoder: Tensor, bias: Tensor) -> Iterator[Tensor]:
        weight = self.rounded("weight", encoder, self.dtype)
        for chunk in self.rounded("rows", x, self.dtype).split(self.chunk_rows(len(encoder))):
            yield linear(chunk, weight, bias)

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> Tensor:
        """out = a @ b.T + bias, all dense."""
        a, b = a.to(self.dtype), b.to(self.dtype)
        if self.dtype == torch.float32:
            rows = self.chunk_rows(len(b))
            for part, result in zip(a.split(rows), out.split(rows), strict=True):
                result.copy_(linear(part, b, bias))
            return out
        room = out if out.dtype == self.dtype else self.scratch("product", len(a), len(b), self.dtype)
        out.copy_(torch.mm(a, b.T, out=room))
        return out if bias is None else out.add_(bias.to(out.dtype))

    def top_k(self, x: Tensor, encoder: Tensor, bias: Tensor, k: int) -> SparseCode:
        """Each token's k largest pre-activations, as far as they are positive."""
        chunks = (self._top_k(pre, k) for pre in self.pre_activations(x, encoder, bias))
        values, latents = (torch.cat(parts) for parts in zip(*chunks, strict=True))
        return SparseCode.from_rows(latents, values, len(encoder))

    def positive(self, x: Tensor, encoder: Tensor, bias: Tensor, trimmed: bool = True) -> SparseCode:
        """All positive pre-activations. An untrimmed code may have a tail that only kernels ignore."""
        chunks = map(self._positive, self.pre_activations(x, encoder, bias))
        counts, latents, values = (torch.cat(parts) for parts in zip(*chunks, strict=True))
        return SparseCode.from_counts(counts, latents, values, len(encoder))

    def above(self, x: Tensor, encoder: Tensor, bias: Tensor, floors: Tensor) -> SparseCode:
        """The pre-activations that exceed their latent's floor."""
        code = self.positive(x, encoder, bias - floors)
        return code.with_values(code.values + code.per_entry(floors))

    def _top_k(self, pre: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, latents = pre.topk(k, sorted=False)
        return values.relu(), latents

    def _positive(self, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        code = SparseCode.from_dense(pre.relu_())
        return code.offsets.diff(), code.latents, code.values

    def decode(self, code: SparseCode, decoder: Tensor) -> Tensor:
        return code.times(decoder)

    def reconstruct(
        self, code: SparseCode, decoder: Tensor, target: Tensor, weights: Tensor, cost: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For the loss ½·Σ weights·error² + Σ cost·code, with error = code @ decoder − target:
        the error, and the gradient at each entry's pre-activation."""
        error = self.decode(code, decoder) - target
        return error, self.decode_backward(code, decoder, error * weights, cost)

    def decode_backward(self, code: SparseCode, decoder: Tensor, d_output: Tensor, cost: Tensor) -> Tensor:
        """The gradient at each entry that fired, given that at the output and each latent's cost."""
        # The gradient of embedding_bag's weights, which spares a copy of each entry's row.
        d_values = torch.ops.aten._embedding_bag_per_sample_weights_backward(
            d_output.contiguous(), decoder, code.latents, code.offsets[:-1], code.tokens(), mode=0
        )
        return (d_values + code.per_entry(cost)) * (code.values > 0)

    def gradients(
        self,
        code: SparseCode,
        d_pre: Tensor,
        x: Tensor,
        d_output: Tensor,
        d_encoder: RowGradient,
        d_decoder: RowGradient,
    ) -> FiringStats:
        """Set `d_encoder` to d_pre.T @ x, and `d_decoder` to code.T @ d_output."""
        by_latent, order = code.transposed()
        d_decoder.values.copy_(by_latent.times(d_output))
        d_encoder.values.copy_(by_latent.with_values(d_pre[order]).times(x))
        return FiringStats(*map(code.per_latent, ((code.values > 0).float(), code.values, d_pre)))

    def dense_firing(self, code: Tensor, d_pre: Tensor) -> FiringStats:
        """Of [tokens, width] tensors. `d_pre` is spent."""
        d_bias, activation_sum = d_pre.sum(0).float(), code.sum(0).float()
        return FiringStats(torch.sign(code, out=d_pre).sum(0).float(), activation_sum, d_bias)

    def materialise(self, gradient: RowGradient, rows: Tensor) -> Tensor:
        """The whole gradient of the weights `rows`, as a matrix."""
        if gradient.extra:
            gradient.values.index_add_(0, *gradient.extra)
        if gradient.radial is not None:
            gradient.values.addcmul_(rows, gradient.radial[:, None])
        if gradient.tangent:
            gradient.values.addcmul_(torch.linalg.vecdot(gradient.values, rows)[:, None], rows, value=-1)
        gradient.reset()
        return gradient.values

    def squared_norm(self, gradient: RowGradient, rows: Tensor) -> Tensor:
        # Row by row, because one float32 sum over millions of squares loses digits.
        return self.materialise(gradient, rows).norm(dim=1).square().sum()

    def adam(
        self, rows: Tensor, gradient: RowGradient, exp_avg: Tensor, exp_avg_sq: Tensor, scalars: Tensor
    ) -> None:
        """Update `rows` and both moments, after `squared_norm`."""
        dense_adam(rows, gradient.values, exp_avg, exp_avg_sq, scalars)
        if gradient.tangent:
            rows /= rows.norm(dim=1, keepdim=True).clamp_min(1e-12)
