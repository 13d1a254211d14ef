"""The Triton back end: cuBLAS for the encoder's product, Triton for all that is sparse."""

from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from isotrope.kernels.by_latent import RUN, ByLatent
from isotrope.kernels.code import SparseCode
from isotrope.kernels.cuda import triton_rows, triton_select
from isotrope.kernels.gradient import RowGradient, RowSums
from isotrope.kernels.portable import PortableKernels, float_keys

SCAN_BLOCK = 1024


def _row_shape(d: int) -> dict[str, int]:
    lanes = next_power_of_2(d)
    return {"D": lanes, "E": max(min(4096 // lanes, 8), 1), "num_warps": min(max(lanes // 256, 4), 16)}


class TritonKernels(PortableKernels):
    dense_above = 0.03
    replays = True

    def _top_k(self, pre: Tensor, k: int) -> tuple[Tensor, Tensor]:
        tokens, width = pre.shape
        values = torch.zeros(tokens, k, device=self.device)
        latents = torch.zeros_like(values, dtype=torch.int32)
        groups = min(next_power_of_2(width), max(min(next_power_of_2(6 * k), 8192), SCAN_BLOCK))
        shortlists = torch.empty_like(pre, dtype=torch.int32)
        shape = {"BITS": 8 * pre.itemsize, "GROUPS": max(groups, 32), "BLOCK": 64}
        triton_select.top_k[tokens,](float_keys(pre), shortlists, values, latents, width, k, **shape)
        return values, latents

    def _positive(self, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens, width = pre.shape
        counts = torch.empty(tokens, dtype=torch.int32, device=self.device)
        triton_select.count_positive[tokens,](float_keys(pre), counts, width, BLOCK=SCAN_BLOCK)
        values = torch.empty(int(counts.sum()) + 1, device=self.device)
        latents = torch.empty_like(values, dtype=torch.int32)
        starts = counts.cumsum(0, dtype=torch.int32) - counts
        shape = {"BITS": 8 * pre.itemsize, "BLOCK": SCAN_BLOCK}
        triton_select.gather_positive[tokens,](float_keys(pre), starts, values, latents, width, **shape)
        return counts, latents[:-1], values[:-1]

    def _decode(self, code: SparseCode, decoder: Tensor, *loss: Tensor) -> tuple[Tensor, Tensor]:
        tokens, d = len(code.offsets) - 1, decoder.shape[1]
        out, d_pre = decoder.new_empty(tokens, d), torch.empty_like(code.values)
        given: list[Any] = [each.contiguous() for each in loss] or [None] * 3
        triton_rows.reconstruct[tokens,](
            code.offsets,
            code.latents,
            code.values,
            decoder,
            *given,
            out,
            d_pre,
            d,
            WITH_LOSS=bool(loss),
            **_row_shape(d),
        )
        return out, d_pre

    def decode(self, code: SparseCode, decoder: Tensor) -> Tensor:
        return self._decode(code, decoder)[0]

    def reconstruct(
        self, code: SparseCode, decoder: Tensor, target: Tensor, weights: Tensor, cost: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._decode(code, decoder, target, weights, cost)

    def decode_backward(self, code: SparseCode, decoder: Tensor, d_output: Tensor, cost: Tensor) -> Tensor:
        d_pre, d = torch.empty_like(code.values), decoder.shape[1]
        entries = code.offsets, code.latents, code.values
        triton_rows.decode_backward[len(d_output),](
            *entries, decoder, d_output.contiguous(), cost.contiguous(), d_pre, d, **_row_shape(d)
        )
        return d_pre

    def _sum_rows(
        self, into: RowGradient, by_latent: ByLatent, tokens: Tensor, factors: Tensor, rows: Tensor
    ) -> None:
        """Only the runs that are cut off. Each latent's first is left to `squared_norm` and `adam`."""
        d = rows.shape[1]
        into.sums = RowSums(by_latent.starts, tokens, factors, rows.contiguous())
        into.run_sums = rows.new_empty(len(tokens) // RUN + 1, d)
        if len(tokens):
            triton_rows.sum_runs[-(-len(tokens) // RUN),](
                *into.sums, by_latent.latents, into.run_sums, by_latent.width, d, RUN=RUN, **_row_shape(d)
            )

    def _per_row(
        self, mode: Any, gradient: RowGradient, rows: Tensor, out: Tensor | None, *adam: Tensor
    ) -> None:
        places, extra = gradient.extra_by_row(len(rows)) or (None, None)
        sums = gradient.sums or (None, None, None, gradient.values)
        triton_rows.row_gradient[len(rows),](
            rows, *sums, gradient.run_sums, places, extra, gradient.radial,
            out, *(adam or [None] * 3), rows.shape[1],
            MODE=mode, TANGENT=gradient.tangent, RUN=RUN, **_row_shape(rows.shape[1]),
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
        self._per_row(triton_rows.UPDATE, gradient, rows, None, exp_avg, exp_avg_sq, scalars)
