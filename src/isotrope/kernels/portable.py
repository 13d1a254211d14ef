"""The sparse operations in plain PyTorch, for any device. Other back ends override these methods."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from isotrope.kernels import update
from isotrope.kernels.by_latent import ByLatent
from isotrope.kernels.code import SparseCode
from isotrope.kernels.gradient import RowGradient
from isotrope.kernels.matmul import linear
from isotrope.kernels.update import Terms


class FiringStats(NamedTuple):
    """Per-latent sums over a batch."""

    count: Tensor  # type: ignore[assignment]  # tokens on which the latent fired
    activation_sum: Tensor  # its activations
    d_bias: Tensor  # its pre-activations' gradients


def float_keys(floats: Tensor) -> Tensor:
    """Positive floats order like the integers with the same bits."""
    return floats.view(torch.int16 if floats.dtype == torch.bfloat16 else torch.int32)


class PortableKernels:
    """Shapes: x [tokens, d], encoder and decoder [width, d]. `positive` and `above` wait for the device."""

    # Share of firing latents above which dense products beat the sparse kernels.
    dense_above = 0.01
    # Of pre-activations held at once.
    chunk_bytes = 2**30
    # Whether a step may be captured as a CUDA graph.
    replays = False
    # Whether steps keep to shapes that the host knows, so that it need not wait for the device.
    runs_ahead = True
    # Those with latents of their own. See `cross_layer.py`.
    layers = 1

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of the factors in products; sums and updates are float32
        self.row_dtype = dtype  # of rows that are read at random
        self.code_dtype = dtype  # of dense pre-activations and codes
        self._scratch: dict[str, Tensor] = {}
        # For matrices whose 16-bit form was asked for: their version when `adam` last wrote that, and it.
        self._copies = WeakTensorKeyDictionary()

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
        if matrix.dtype == dtype:
            return matrix
        if dtype == torch.bfloat16 and not matrix.is_inference():
            self._copies.setdefault(matrix, (None, None))
            if (bfloat16_copy := self._current_copy(matrix)) is not None:
                return bfloat16_copy
        return self.scratch(name, len(matrix), matrix.shape[1], dtype).copy_(matrix)

    def _current_copy(self, matrix: Tensor) -> Tensor | None:
        version, bfloat16_copy = self._copies.get(matrix, (None, None))
        # PyTorch raises the version when it changes a tensor in place. Numba and Triton do not.
        return bfloat16_copy if bfloat16_copy is not None and version == matrix._version else None

    def weighted_rows(self, factors: Tensor, matrix: Tensor) -> Tensor:
        """factors @ matrix. It is rounded even where no copy is kept yet, so that resuming is exact."""
        rows = self.rounded("weight", matrix, self.row_dtype)
        return (factors.to(rows.dtype) @ rows).float()

    def chunk_rows(self, columns: int) -> int:
        return max(self.chunk_bytes // (columns * self.code_dtype.itemsize) // 16 * 16, 192)

    def pre_activations(self, x: Tensor, encoder: Tensor, bias: Tensor) -> Iterator[Tensor]:
        weight = self.rounded("weight", encoder, self.dtype)
        for chunk in self.rounded("rows", x, self.dtype).split(self.chunk_rows(len(encoder))):
            yield linear(chunk, weight, bias)

    def _candidates(self, x: Tensor, encoder: Tensor, bias: Tensor) -> Iterator[Tensor]:
        """The pre-activations from which a sparse code is picked."""
        return self.pre_activations(x, encoder, bias)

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
        chunks = (self._top_k(pre, k) for pre in self._candidates(x, encoder, bias))
        values, latents = (torch.cat(parts) for parts in zip(*chunks, strict=True))
        return SparseCode.from_rows(latents, values, len(encoder))

    def positive(self, x: Tensor, encoder: Tensor, bias: Tensor) -> SparseCode:
        """All positive pre-activations."""
        chunks = map(self._positive, self._candidates(x, encoder, bias))
        counts, latents, values = (torch.cat(parts) for parts in zip(*chunks, strict=True))
        return SparseCode.from_counts(counts, latents, values, len(encoder))

    def above(self, x: Tensor, encoder: Tensor, bias: Tensor, floors: Tensor) -> SparseCode:
        """The pre-activations that exceed their latent's floor."""
        code = self.positive(x, encoder, bias - floors)
        return code.with_values(code.values + code.per_entry(floors))

    def largest(self, x: Tensor, encoder: Tensor, bias: Tensor, count: int) -> SparseCode:
        """The whole batch's `count` largest pre-activations, as far as they are positive."""
        parts, done = [], 0
        for pre in self.pre_activations(x, encoder, bias):
            own, where = pre.flatten().topk(min(count, pre.numel()), sorted=False)
            parts.append((own, where + done))
            done += pre.numel()
        values, places = (torch.cat(each) for each in zip(*parts, strict=True))
        if len(values) > count:
            values, chosen = values.topk(count, sorted=False)
            places = places[chosen]
        return SparseCode.from_places(places, values.relu(), len(x), len(encoder))

    def _top_k(self, pre: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, latents = pre.topk(k, sorted=False)
        return values.relu(), latents

    def _positive(self, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        code = SparseCode.from_dense(pre.relu_())
        return code.offsets.diff(), code.latents, code.values

    def decode(self, code: SparseCode, decoder: Tensor) -> Tensor:
        return code.times(decoder)

    def transposed_matmul(self, code: SparseCode, rows: Tensor) -> Tensor:
        """code.T @ rows."""
        by_latent = code.by_latent()
        return by_latent.sums(code.tokens()[by_latent.order], code.values[by_latent.order], rows).whole()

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
        d_encoder: RowGradient | None,
        d_decoder: RowGradient | None,
    ) -> FiringStats:
        """Set `d_encoder` to d_pre.T @ x, and `d_decoder` to code.T @ d_output."""
        by_latent = code.by_latent()
        tokens = code.tokens()[by_latent.order]
        if d_decoder:
            self._sum_rows(d_decoder, by_latent, tokens, code.values[by_latent.order], d_output)
        if d_encoder:
            self._sum_rows(d_encoder, by_latent, tokens, d_pre[by_latent.order], x)
        return FiringStats(by_latent.starts.diff().float(), *by_latent.totals(code.values, d_pre))

    def _sum_rows(
        self, into: RowGradient, by_latent: ByLatent, tokens: Tensor, factors: Tensor, rows: Tensor
    ) -> None:
        into.placed = by_latent.sums(tokens, factors.to(self.row_dtype), rows.to(self.row_dtype))

    def dense_firing(self, code: Tensor, d_pre: Tensor) -> FiringStats:
        """Of [tokens, width] tensors. `d_pre` is spent."""
        d_bias, activation_sum = d_pre.sum(0).float(), code.sum(0).float()
        return FiringStats(torch.sign(code, out=d_pre).sum(0).float(), activation_sum, d_bias)

    def materialise(self, gradient: RowGradient, rows: Tensor) -> Tensor:
        """The whole gradient of the weights `rows`, as a matrix."""
        whole = update.summed(rows, Terms.of(gradient, len(rows)))
        gradient.values = update.projected(rows, whole)[0] if gradient.tangent else whole
        gradient.reset()
        return gradient.values

    def squared_norm(self, gradient: RowGradient, rows: Tensor) -> Tensor:
        # Row by row, because one float32 sum over millions of squares loses digits.
        squares, along = update.measure(rows, Terms.of(gradient, len(rows)), gradient.tangent)
        if along is not None:
            gradient.radial = -along if gradient.radial is None else gradient.radial - along
        return squares.sum()

    def adam(
        self, rows: Tensor, gradient: RowGradient, exp_avg: Tensor, exp_avg_sq: Tensor, scalars: Tensor
    ) -> None:
        """Update `rows` and both moments, after `squared_norm`."""
        rounds = rows in self._copies and not gradient.tangent
        bfloat16_copy = update.adam(rows, Terms.of(gradient, len(rows)), exp_avg, exp_avg_sq, scalars, rounds)
        gradient.reset()
        if gradient.tangent:
            update.normalise(rows)
        if rounds:
            self._copies[rows] = rows._version, bfloat16_copy
