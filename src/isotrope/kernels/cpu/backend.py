"""The CPU back end: oneDNN for the encoder's product, Numba for all that is sparse."""

from collections.abc import Iterator

import numba
import numpy as np
import torch
from torch import Tensor

from isotrope.devices import uses_onednn
from isotrope.kernels.code import SparseCode
from isotrope.kernels.cpu import numba_rows, numba_select, numba_update
from isotrope.kernels.cpu.numba_rows import block_rows
from isotrope.kernels.cpu.numba_tools import arrays, match_threads
from isotrope.kernels.cpu.screening import estimates
from isotrope.kernels.gradient import RowGradient, RowSums
from isotrope.kernels.portable import FiringStats, PortableKernels, float_keys

# Below these, the int8 product and the rescoring of its shortlist cost more than they save.
LATENTS_PER_LISTED, FEWEST_TOKENS, SHORTEST_ROW = 20, 256, 256
# Estimates are raised by this many deviations of their error, so that they bound the truth.
DEVIATIONS = 4.5
DENSE_ABOVE = {torch.float32: 0.2, torch.bfloat16: 0.06, torch.int16: 0.11}


def _keys(floats: Tensor) -> np.ndarray:
    return float_keys(floats).numpy()


class CpuKernels(PortableKernels):
    # Selection finds a chunk of this size still in the last-level cache.
    chunk_bytes = 2**23
    runs_ahead = False

    def __init__(self, device: torch.device, dtype: torch.dtype, exact: bool = True) -> None:
        """Unless it is `exact`, sparse codes come straight from an int8 product, as suits training."""
        super().__init__(device, dtype)
        self.exact = exact and dtype == torch.float32
        self.dense_above = DENSE_ABOVE[dtype]
        match_threads()

    def weighted_rows(self, factors: Tensor, matrix: Tensor) -> Tensor:
        """PyTorch's product of a vector and a matrix is slower in bfloat16."""
        return factors @ matrix

    def _screens(self, x: Tensor) -> bool:
        return uses_onednn(self.device) and len(x) >= FEWEST_TOKENS and x.shape[1] >= SHORTEST_ROW

    def _candidates(self, x: Tensor, encoder: Tensor, bias: Tensor) -> Iterator[Tensor]:
        if self.exact or not self._screens(x):
            return self.pre_activations(x, encoder, bias)
        return estimates(self, x.float(), self.rounded("weight", encoder, self.row_dtype), bias.float(), 0)

    def top_k(self, x: Tensor, encoder: Tensor, bias: Tensor, k: int) -> SparseCode:
        """For an exact result, an int8 product draws up a shortlist, which is then scored in float32."""
        # Among many latents a longer list costs little, and spares most tokens the second round below.
        listed = max(k + k // 2 + 8, len(encoder) // 200)
        if not self.exact or len(encoder) < LATENTS_PER_LISTED * listed or not self._screens(x):
            return super().top_k(x, encoder, bias, k)
        x, bias, rows = x.float(), bias.float(), encoder.float()
        parts = (self._top_k(pre, listed) for pre in estimates(self, x, rows, bias, DEVIATIONS))
        bounds, shortlist = (torch.cat(each) for each in zip(*parts, strict=True))
        listing = SparseCode.from_rows(shortlist, bounds, len(encoder))
        values, places = self._top_k(self._sampled_matmul(listing, x, rows, bias).view(-1, listed), k)
        latents = shortlist.gather(1, places.long())
        # Where a winner could lie beyond the list's end, do the token again.
        if (unsure := bounds.amin(1) > values.amin(1)).any():
            again = super().top_k(x[unsure], encoder, bias, k)
            values[unsure], latents[unsure] = again.values.view(-1, k), again.latents.view(-1, k)
        return SparseCode.from_rows(latents, values, len(encoder))

    def positive(self, x: Tensor, encoder: Tensor, bias: Tensor) -> SparseCode:
        if not self.exact or not self._screens(x):
            return super().positive(x, encoder, bias)
        x, encoder, bias, parts = x.float(), encoder.float(), bias.float(), []
        for pre in estimates(self, x, encoder, bias, DEVIATIONS):
            parts.append(self._positive(pre))
            if len(parts[-1][1]) * LATENTS_PER_LISTED > pre.numel():
                return super().positive(x, encoder, bias)
        counts, latents, bounds = (torch.cat(each) for each in zip(*parts, strict=True))
        listing = SparseCode.from_counts(counts, latents, bounds, len(encoder))
        values = self._sampled_matmul(listing, x, encoder, bias)
        return listing.with_values(values).where(values > 0)

    def _top_k(self, pre: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, latents = pre.new_zeros(len(pre), k), torch.zeros(len(pre), k, dtype=torch.int32)
        numba_select.top_k(_keys(pre), _keys(values), latents.numpy())
        return values, latents

    def _positive(self, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        counts = np.empty(len(pre), np.int64)
        numba_select.count_positive(_keys(pre), counts)
        latents = torch.empty(int(counts.sum()), dtype=torch.int32)
        values = pre.new_empty(len(latents))
        numba_select.gather_positive(_keys(pre), counts.cumsum() - counts, latents.numpy(), _keys(values))
        return torch.from_numpy(counts), latents, values

    def decode(self, code: SparseCode, decoder: Tensor) -> Tensor:
        out = torch.empty(len(code.offsets) - 1, decoder.shape[1])
        (rows,) = arrays(self.rounded("weight", decoder, self.row_dtype))
        block = block_rows(len(code.values), len(out), rows)
        numba_rows.sparse_matmul(*arrays(code.offsets, code.latents, code.values), rows, out.numpy(), block)
        return out

    def transposed_matmul(self, code: SparseCode, rows: Tensor) -> Tensor:
        return self.decode(code.transposed(), rows)

    def reconstruct(
        self, code: SparseCode, decoder: Tensor, target: Tensor, weights: Tensor, cost: Tensor
    ) -> tuple[Tensor, Tensor]:
        decoder = self.rounded("weight", decoder, self.row_dtype)
        if block_rows(len(code.values), len(target), *arrays(decoder)) < len(decoder):
            return super().reconstruct(code, decoder, target, weights, cost)
        error, d_pre = torch.empty(target.shape), torch.empty_like(code.values)
        numba_rows.reconstruct(
            *arrays(code.offsets, code.latents, code.values, decoder, target, weights, cost, error, d_pre)
        )
        return error, d_pre

    def decode_backward(self, code: SparseCode, decoder: Tensor, d_output: Tensor, cost: Tensor) -> Tensor:
        return self._sampled_matmul(code, d_output, decoder, cost)

    def _sampled_matmul(self, code: SparseCode, x: Tensor, rows: Tensor, bias: Tensor) -> Tensor:
        out, rows = torch.empty_like(code.values), self.rounded("weight", rows, self.row_dtype)
        block = block_rows(len(out), len(x), *arrays(rows))
        numba_rows.sampled_matmul(*arrays(code.offsets, code.latents, code.values, x, rows, bias, out), block)
        return out

    def gradients(
        self,
        code: SparseCode,
        d_pre: Tensor,
        x: Tensor,
        d_output: Tensor,
        d_encoder: RowGradient | None,
        d_decoder: RowGradient | None,
    ) -> FiringStats:
        """Only sorts the entries. The sums are left to `materialise`."""
        entries = arrays(code.offsets, code.latents, code.values, d_pre)
        starts, tokens, values, d_values = map(
            torch.from_numpy, numba_update.by_latent(*entries, code.width, numba.get_num_threads())
        )
        if d_decoder:
            d_decoder.sums = RowSums(starts, tokens, values, d_output)
        if d_encoder:
            d_encoder.sums = RowSums(starts, tokens, d_values, x)
        activation_sum, d_bias = torch.empty(code.width), torch.empty(code.width)
        for factors, sums in (values, activation_sum), (d_values, d_bias):
            numba_update.row_sums(*arrays(starts, factors, sums))
        return FiringStats(starts.diff().float(), activation_sum, d_bias)

    def dense_firing(self, code: Tensor, d_pre: Tensor) -> FiringStats:
        numba_update.column_sums(*arrays(code, d_pre, sums := torch.zeros(3, code.shape[1])))
        return FiringStats(*sums)

    def materialise(self, gradient: RowGradient, rows: Tensor) -> Tensor:
        self._materialise(gradient, rows)
        return gradient.values

    def squared_norm(self, gradient: RowGradient, rows: Tensor) -> Tensor:
        return self._materialise(gradient, rows).sum()

    def _materialise(self, gradient: RowGradient, rows: Tensor) -> Tensor:
        """Returns each row's squared norm."""
        no_places, no_numbers, no_rows = torch.empty(0, dtype=torch.int64), torch.empty(0), torch.empty(0, 0)
        *entries, sources = gradient.sums or (no_places, no_places.int(), no_numbers, no_rows)
        sums = arrays(*entries, self.rounded("rows", sources, self.row_dtype))
        extra = gradient.extra_by_row(len(rows)) or (no_places, no_rows)
        radial, squares = no_numbers if gradient.radial is None else gradient.radial, torch.empty(len(rows))
        block = block_rows(len(sums[1]), len(rows), sums[3])
        numba_update.materialise(
            *sums, *arrays(*extra, radial, rows, gradient.values, squares), gradient.tangent, block
        )
        gradient.reset()
        return squares

    def adam(
        self, rows: Tensor, gradient: RowGradient, exp_avg: Tensor, exp_avg_sq: Tensor, scalars: Tensor
    ) -> None:
        bfloat16_copy = torch.empty(0, 0, dtype=torch.bfloat16)
        if rows in self._copies:
            _, old = self._copies[rows]
            bfloat16_copy = torch.empty_like(rows, dtype=torch.bfloat16) if old is None else old
            self._copies[rows] = rows._version, bfloat16_copy
        matrices = arrays(rows, gradient.values, exp_avg, exp_avg_sq, bfloat16_copy)
        numba_update.adam(*matrices, tuple(scalars.numpy()), gradient.tangent)
