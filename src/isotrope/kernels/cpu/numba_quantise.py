"""Numba loops that turn rows into int8, and their products back into floats."""

from typing import Any

import numpy as np
from numba import prange

from isotrope.kernels.cpu.numba_tools import ONE, TINY, ZERO, as_float, as_written, parallel

HUGE = np.float32(1e38)


@parallel
def quantise(
    rows: np.ndarray,
    factors: np.ndarray,
    limit: int,
    offset: int,
    integers: np.ndarray,
    scales: np.ndarray,
    squares: np.ndarray,
    lost: np.ndarray,
) -> None:
    """rows·factors ≈ scales·(integers − offset), with a scale for each row that keeps these within ±limit."""
    for j in prange(len(rows)):
        row, out = rows[j], integers[j]
        # As integers, because LLVM does not vectorise a float maximum that has to respect NaN.
        largest = np.int32(1 << 23)
        for i in range(len(row)):
            largest = max(
                largest, np.int32(np.float32(as_float(row[i]) * factors[i]).view(np.int32) & 0x7FFFFFFF)
            )
        scales[j] = np.int32(largest).view(np.float32) / np.float32(limit)
        factor, shift = min(ONE / scales[j], HUGE), np.float32(offset)
        total, zeroed, filled = ZERO, ZERO, TINY
        for i in range(len(row)):
            rounded = np.rint(as_float(row[i]) * factors[i] * factor)
            out[i] = np.int32(rounded + shift)
            total += rounded * rounded
            zeroed += ONE if (rounded == 0) & (as_float(row[i]) != 0) else ZERO
            filled += ONE if as_float(row[i]) != 0 else ZERO
        squares[j], lost[j] = total, zeroed / filled


@as_written
def dequantised(total: Any, margin: Any, scale: Any, other_scale: Any, bias: Any) -> np.float32:
    return np.float32((np.float32(total) + margin) * scale * other_scale + bias)


@parallel
def dequantise(
    sums: np.ndarray,
    margins: np.ndarray,
    token_scales: np.ndarray,
    latent_scales: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    start: int,
) -> None:
    """Turns sums of integers, for the latents from `start` on, into their columns of pre-activations."""
    stop = start + sums.shape[1]
    own_scales, own_bias = latent_scales[start:stop], bias[start:stop]
    for token in prange(len(sums)):
        row, pre, margin, scale = sums[token], out[token][start:stop], margins[token], token_scales[token]
        for i in range(len(row)):
            pre[i] = dequantised(row[i], margin, scale, own_scales[i], own_bias[i])
