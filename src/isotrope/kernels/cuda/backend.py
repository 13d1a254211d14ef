"""The Triton back end: cuBLAS for the encoder's product, Triton for all that is sparse."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from isotrope.kernels.by_latent import RUN, ByLatent
from isotrope.kernels.code import SparseCode
from isotrope.kernels.cuda import selection, triton_rows
from isotrope.kernels.gradient import RowGradient, RowSums
from isotrope.kernels.portable import FiringStats, PortableKernels

# The columns that a warp holds, and the entries that it takes at a time.
DECODE, MEASURE, UPDATE, RUNS = (256, 8), (256, 4), (256, 4), (256, 16)
# The share of the last batch's cutoff above which this one's is expected.
FLOOR = 0.8


def _row_shape(d: int, tile: tuple[int, int]) -> dict[str, int]:
    lanes = next_power_of_2(d)
    warps = min(cdiv(lanes, tile[0]), 16)
    return {"D": lanes, "E": max(tile[1] // cdiv(lanes, warps * tile[0]), 1), "num_warps": warps}


class TritonKernels(PortableKernels):
    dense_above = 0.03
    replays = True

    def keep_rounded(self, matrix: Tensor) -> None:
        """In one place for good, where `adam` writes it and a captured step finds it."""
        if self.dtype == torch.bfloat16 and self._current_copy(matrix) is None:
            _, copy = self._copies.get(matrix, (None, None))
            self._copies[matrix] = matrix._version, matrix.bfloat16() if copy is None else copy.copy_(matrix)

    def _top_k(self, pre: Tensor, k: int) -> tuple[Tensor, Tensor]:
        group = selection.group_size(pre.shape[1], k)
        return selection.top_k(pre, k, group) if group else super()._top_k(pre, k)

    def _positive(self, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        code = selection.positive(pre)
        return code.offsets.diff(), code.latents, code.values

    def largest(
        self, x: Tensor, encoder: Tensor, bias: Tensor, count: int, guess: Tensor | None = None
    ) -> SparseCode:
        if self.dtype != torch.bfloat16 or len(x) > self.chunk_rows(len(encoder)):
            return super().largest(x, encoder, bias, count)
        (pre,) = self.pre_activations(x, encoder, bias)
        floor = pre.new_zeros(()) if guess is None else FLOOR * guess
        return selection.largest(pre, min(count, pre.numel()), floor)

    def _offsets_by_layer(self, code: SparseCode) -> Tensor:
        return code.offsets

    def _decode(self, code: SparseCode, decoder: Tensor, **given: Tensor) -> tuple[Any, Any]:
        """The output and the entries' gradients, as far as what is `given` allows."""
        tokens, entries, layers, d = len(code.offsets) - 1, len(code.values), self.layers, decoder.shape[1]
        outputs = None if "d_outputs" in given else decoder.new_empty(tokens, layers * d)
        allocate = decoder.new_empty if layers == 1 else decoder.new_zeros
        d_pre = allocate(layers, entries) if given else None
        inputs = [given[name].contiguous() if name in given else None for name in _DECODE_INPUTS]
        copy = self._current_copy(decoder)
        triton_rows.decode[tokens, layers](
            self._offsets_by_layer(code), code.latents, code.values, decoder if copy is None else copy,
            outputs, *inputs, d_pre, entries, code.width // layers, d, LAYERS=layers, **_row_shape(d, DECODE),
        )  # fmt: skip
        return outputs, d_pre if d_pre is None else d_pre[0] if layers == 1 else d_pre.sum(0)

    def decode(self, code: SparseCode, decoder: Tensor) -> Tensor:
        return self._decode(code, decoder)[0]

    def reconstruct(
        self, code: SparseCode, decoder: Tensor, target: Tensor, weights: Tensor, cost: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._decode(code, decoder, target=target, weights=weights, cost=cost)

    def decode_backward(self, code: SparseCode, decoder: Tensor, d_output: Tensor, cost: Tensor) -> Tensor:
        return self._decode(code, decoder, d_outputs=d_output, cost=cost)[1]

    def per_latent(self, code: SparseCode, *entries: Tensor) -> list[Tensor]:
        return list(_sum_by_latent(code.by_latent(), *entries)[1])

    def gradients(
        self,
        code: SparseCode,
        d_pre: Tensor,
        x: Tensor,
        d_output: Tensor,
        d_encoder: RowGradient | None,
        d_decoder: RowGradient | None,
    ) -> FiringStats:
        by_latent = code.by_latent()
        tokens = torch.searchsorted(code.offsets[1:], by_latent.order, right=True, out_int32=True)
        (values, d_values), totals = _sum_by_latent(by_latent, code.values, d_pre)
        if d_decoder:
            self._sum_rows(d_decoder, by_latent, tokens, values, d_output)
        if d_encoder:
            self._sum_rows(d_encoder, by_latent, tokens, d_values, x)
        return FiringStats(by_latent.starts.diff().float(), *totals)

    def _sum_rows(
        self, into: RowGradient, by_latent: ByLatent, tokens: Tensor, factors: Tensor, rows: Tensor
    ) -> None:
        """Only the runs that are cut off. Each latent's first is left to `squared_norm` and `adam`."""
        columns = rows.shape[1]
        into.sums = RowSums(by_latent.starts, tokens, factors, rows.to(self.row_dtype).contiguous())
        into.run_sums = rows.new_empty(len(tokens) // RUN + 1, columns)
        if len(tokens):
            triton_rows.sum_runs[cdiv(len(tokens), RUN), cdiv(columns, RUNS[0])](
                *into.sums, by_latent.latents, into.run_sums, by_latent.width, columns,
                RUN=RUN, **_row_shape(RUNS[0], RUNS),
            )  # fmt: skip

    def _blocks(self, per_latent: int) -> Tensor | None:
        """As `row_gradient` takes them, for a matrix with this many rows for each of a layer's latents."""
        return None

    def _per_row(
        self, mode: Any, gradient: RowGradient, rows: Tensor, out: Tensor | None, *adam: Tensor
    ) -> None:
        places, extra = gradient.extra_by_row(len(rows)) or (None, None)
        sums = gradient.sums or (None, None, None, gradient.values)
        layer_width = (len(gradient.sums.starts) - 1) // self.layers if gradient.sums else len(rows)
        blocks = self._blocks(len(rows) // layer_width)
        shape = _row_shape(rows.shape[1], UPDATE if adam else MEASURE)
        triton_rows.row_gradient[len(rows),](
            rows, *sums, gradient.run_sums, blocks, places, extra, gradient.radial,
            out, *(adam or [None] * 3), layer_width, sums[-1].shape[1], rows.shape[1],
            MODE=mode, TANGENT=gradient.tangent, RUN=RUN, **shape,
        )  # fmt: skip

    def materialise(self, gradient: RowGradient, rows: Tensor) -> Tensor:
        self._per_row(triton_rows.STORE, gradient, rows, gradient.values)
        gradient.reset()
        return gradient.values

    def squared_norm(self, gradient: RowGradient, rows: Tensor) -> Tensor:
        self._per_row(triton_rows.MEASURE, gradient, rows, squares := rows.new_empty(len(rows)))
        return squares.sum()

    def adam(
        self, rows: Tensor, gradient: RowGradient, exp_avg: Tensor, exp_avg_sq: Tensor, scalars: Tensor
    ) -> None:
        copy = self._current_copy(rows)
        self._per_row(triton_rows.UPDATE, gradient, rows, copy, exp_avg, exp_avg_sq, scalars)

    def dense_adam(
        self, weights: Tensor, gradient: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, scalars: Tensor
    ) -> None:
        count = weights.numel()
        triton_rows.dense_adam[cdiv(count, 512),](
            weights, gradient, exp_avg, exp_avg_sq, scalars, count, D=512
        )


_DECODE_INPUTS = "target", "weights", "d_outputs", "cost"


def _sum_by_latent(by_latent: ByLatent, *entries: Tensor) -> tuple[Tensor, Tensor]:
    """Each tensor's numbers in the latents' order, and their sums."""
    numbers = torch.stack(entries)
    in_order, totals = torch.empty_like(numbers), numbers.new_empty(len(entries), by_latent.width)
    triton_rows.sum_by_latent[by_latent.width, len(entries)](
        by_latent.starts, by_latent.order, numbers, in_order, totals, numbers.shape[1], E=128, num_warps=1
    )
    return in_order, totals
