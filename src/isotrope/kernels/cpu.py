"""The CPU back end: oneDNN for the encoder's product, Numba for all that is sparse."""

from collections.abc import Iterator

import numba
import numpy as np
import torch
from torch import Tensor

from isotrope.devices import fast_dtype
from isotrope.kernels import numba_rows, numba_select
from isotrope.kernels.code import SparseCode
from isotrope.kernels.gradient import RowGradient
from isotrope.kernels.portable import PortableKernels, Usage, float_keys

# Below these, rescoring a shortlist costs more than the cheaper product saves.
LATENTS_PER_LISTED, SHORTEST_SIDE = 64, 256
SAFETY = 2


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    """NumPy has no bfloat16, so it travels as its bits."""
    return [
        (t.view(torch.int16) if t.dtype == torch.bfloat16 else t).detach().contiguous().numpy()
        for t in tensors
    ]


def _keys(floats: Tensor) -> np.ndarray:
    return float_keys(floats).numpy()


class CpuKernels(PortableKernels):
    dense_above = 0.06
    # Selection finds a chunk of this size still in the last-level cache.
    chunk_bytes = 2**23

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        # Both share one OpenMP pool, whose size Numba resets when it starts.
        torch.set_num_threads(threads)

    def zeros(self, *shape: int) -> Tensor:
        # NumPy asks for huge pages, which speeds up reading rows at random. Rows start on a cache line.
        size = int(np.prod(shape))
        storage = np.zeros(size + 16, np.float32)
        start = -storage.ctypes.data % 64 // 4
        return torch.from_numpy(storage[start : start + size].reshape(shape))

    def top_k(self, x: Tensor, encoder: Tensor, bias: Tensor, k: int) -> SparseCode:
        """A product in half as many bits is twice as fast, and good enough to draw up a shortlist."""
        listed, exact = k + k // 8 + 8, self.dtype == torch.float32
        small = len(encoder) < LATENTS_PER_LISTED * listed or min(x.shape) < SHORTEST_SIDE
        if small or (exact and fast_dtype(self.device) == torch.float32):
            return super().top_k(x, encoder, bias, k)
        rough = self._in_bfloat16 if exact else self._in_int8
        parts = (self._top_k(pre, listed) for pre in rough(x, encoder, bias))
        estimates, shortlist = (torch.cat(each) for each in zip(*parts, strict=True))
        listing = SparseCode.from_rows(shortlist, estimates, len(encoder))
        scores = self._sampled_product(listing, x, encoder, bias).view(-1, listed)
        values, places = self._top_k(scores, k)
        latents = shortlist.gather(1, places.long())
        if exact:
            # Where rounding of the size seen on the list could have kept a winner off it, do the token again.
            reach = estimates.amin(1) + SAFETY * (scores - estimates).abs().amax(1)
            if (unsure := reach >= values.amin(1)).any():
                again = super().top_k(x[unsure], encoder, bias, k)
                values[unsure], latents[unsure] = again.values.view(-1, k), again.latents.view(-1, k)
        return SparseCode.from_rows(latents, values, len(encoder))

    def _in_bfloat16(self, x: Tensor, encoder: Tensor, bias: Tensor) -> Iterator[Tensor]:
        return CpuKernels(self.device, torch.bfloat16).pre_activations(x, encoder, bias)

    def _in_int8(self, x: Tensor, encoder: Tensor, bias: Tensor) -> Iterator[Tensor]:
        (tokens, token_scales), (weights, scales) = (
            self._quantised("tokens", x),
            self._quantised("weights", encoder),
        )
        rows = 2 * self.chunk_rows(len(encoder))
        for chunk, chunk_scales in zip(tokens.split(rows), token_scales.split(rows), strict=True):
            sums = torch._int_mm(
                chunk, weights.T, out=self.scratch("sums", len(chunk), len(encoder), torch.int32)
            )
            numba_rows.dequantise(*_arrays(sums, chunk_scales, scales, bias))
            yield sums.view(torch.float32)

    def _quantised(self, name: str, rows: Tensor) -> tuple[Tensor, Tensor]:
        integers, scales = self.scratch(name, len(rows), rows.shape[1], torch.int8), torch.empty(len(rows))
        numba_rows.quantise(*_arrays(rows, integers, scales))
        return integers, scales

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

    def reconstruct(
        self, code: SparseCode, decoder: Tensor, target: Tensor, weights: Tensor, cost: Tensor
    ) -> tuple[Tensor, Tensor]:
        error, d_pre = torch.empty(target.shape), torch.empty_like(code.values)
        decoder = self.rounded("weight", decoder)
        numba_rows.reconstruct(
            *_arrays(code.offsets, code.latents, code.values, decoder, target, weights, cost, error, d_pre)
        )
        return error, d_pre

    def pull_back(self, code: SparseCode, decoder: Tensor, d_output: Tensor, cost: Tensor) -> Tensor:
        return self._sampled_product(code, d_output, decoder, cost)

    def _sampled_product(self, code: SparseCode, x: Tensor, rows: Tensor, bias: Tensor) -> Tensor:
        out, rows = torch.empty_like(code.values), self.rounded("weight", rows)
        numba_rows.sampled_product(*_arrays(code.offsets, code.latents, code.values, x, rows, bias, out))
        return out

    def gradients(
        self,
        code: SparseCode,
        d_pre: Tensor,
        x: Tensor,
        d_output: Tensor,
        d_encoder: RowGradient,
        d_decoder: RowGradient,
    ) -> Usage:
        starts, tokens, values, d_values = numba_rows.by_latent(
            *_arrays(code.offsets, code.latents, code.values, d_pre), code.width
        )
        mass, d_bias = torch.empty(code.width), torch.empty(code.width)
        for factors, rows, out, sums in (values, d_output, d_decoder, mass), (d_values, x, d_encoder, d_bias):
            numba_rows.transposed_product(
                starts, tokens, factors, *_arrays(self.rounded("rows", rows), out.values, sums)
            )
        return Usage(torch.from_numpy(np.diff(starts)).float(), mass, d_bias)

    def _project(self, gradient: Tensor, unit_rows: Tensor) -> None:
        numba_rows.project(gradient.numpy(), unit_rows.numpy())

    def adam(
        self, rows: Tensor, gradient: RowGradient, mean: Tensor, square: Tensor, numbers: Tensor
    ) -> None:
        numba_rows.adam(
            *_arrays(rows, gradient.values, mean, square), tuple(numbers.numpy()), gradient.tangent
        )
