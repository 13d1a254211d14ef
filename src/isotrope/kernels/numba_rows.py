"""Numba loops over weight rows. One thread computes each output, so thread count changes no bit."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic

# Sums may be reordered and fused, but NaN must survive so that divergence shows.
_FAST = {"reassoc", "contract", "arcp", "nsz", "afn"}
_serial = njit(cache=True, fastmath=_FAST, error_model="numpy", forceinline=True)
_parallel = njit(cache=True, fastmath=_FAST, error_model="numpy", parallel=True)
ZERO, ONE = np.float32(0), np.float32(1)
# Moments of idle latents decay into subnormal numbers, which are very slow on some processors.
TINY, HUGE = np.float32(1e-30), np.float32(1e38)
# A block of rows this large stays in a core's own cache. It pays if each output uses this many of them.
BLOCK_BYTES, LEAST_PER_BLOCK = 800_000, 6


@intrinsic
def _float(_context: Any, number: Any) -> Any:
    """A float32, or a bfloat16 held in an int16. Reading rows at random is twice as fast in 16 bits."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        if number == types.float32:
            return arguments[0]
        word = ir.IntType(32)
        return builder.bitcast(builder.shl(builder.zext(arguments[0], word), word(16)), ir.FloatType())

    return types.float32(number), generate


@_serial
def _dot(a: np.ndarray, b: np.ndarray) -> np.float32:
    total = ZERO
    for i in range(len(a)):
        total += a[i] * _float(b[i])
    return total


@_serial
def _combine(out: np.ndarray, rows: np.ndarray, which: np.ndarray, factors: np.ndarray) -> None:
    """out += factors @ rows[which], four rows at a time to keep several loads in flight."""
    last = len(which) - 1
    for j in range(0, len(which), 4):
        # Past the end, the last row stands in with a factor of 0.
        a, b = rows[which[j]], rows[which[min(j + 1, last)]]
        c, d = rows[which[min(j + 2, last)]], rows[which[min(j + 3, last)]]
        fa, fb = factors[j], factors[j + 1] if j + 1 <= last else ZERO
        fc, fd = factors[j + 2] if j + 2 <= last else ZERO, factors[j + 3] if j + 3 <= last else ZERO
        for i in range(len(out)):
            out[i] += fa * _float(a[i]) + fb * _float(b[i]) + fc * _float(c[i]) + fd * _float(d[i])


def block_rows(entries: int, outputs: int, rows: np.ndarray) -> int:
    """How many of `rows` to visit for all outputs before going on to the next."""
    blocks = -(-rows.nbytes // BLOCK_BYTES)
    return -(-len(rows) // blocks) if entries >= LEAST_PER_BLOCK * blocks * outputs > 0 else max(len(rows), 1)


@_serial
def _first_past(which: np.ndarray, start: int, stop: int, limit: int) -> int:
    """An entry that is out of order only waits for a later block."""
    while start < stop and which[start] < limit:
        start += 1
    return start


@_parallel
def sparse_product(
    offsets: np.ndarray, which: np.ndarray, factors: np.ndarray, rows: np.ndarray, out: np.ndarray, block: int
) -> None:
    """The sparse matrix that the first three describe, times `rows`."""
    places = offsets[:-1].copy()
    for first in range(0, max(len(rows), 1), block):
        for i in prange(len(out)):
            start = places[i]
            places[i] = stop = _first_past(which, start, offsets[i + 1], first + block)
            if not first:
                out[i][:] = ZERO
            _combine(out[i], rows, which[start:stop], factors[start:stop])


@_parallel
def reconstruct(
    offsets: np.ndarray,
    latents: np.ndarray,
    values: np.ndarray,
    decoder: np.ndarray,
    target: np.ndarray,
    weights: np.ndarray,
    cost: np.ndarray,
    error: np.ndarray,
    d_pre: np.ndarray,
) -> None:
    """Forward and backward share one pass per token, while its decoder rows are in cache."""
    for token in prange(len(target)):
        start, stop = offsets[token], offsets[token + 1]
        out, wanted = error[token], target[token]
        out[:] = ZERO
        _combine(out, decoder, latents[start:stop], values[start:stop])
        d_output = np.empty(len(out), np.float32)
        for i in range(len(out)):
            out[i] -= wanted[i]
            d_output[i] = out[i] * weights[i]
        for j in range(start, stop):
            d_pre[j] = _dot(d_output, decoder[latents[j]]) + cost[latents[j]] if values[j] > 0 else ZERO


@_parallel
def quantise(
    rows: np.ndarray,
    limit: int,
    offset: int,
    integers: np.ndarray,
    scales: np.ndarray,
    squares: np.ndarray,
    lost: np.ndarray,
) -> None:
    """rows ≈ scales·(integers − offset), with a scale for each row that keeps these within ±limit."""
    for j in prange(len(rows)):
        row, out, bits = rows[j], integers[j], rows[j].view(np.int32)
        # As integers, because LLVM does not vectorise a float maximum that has to respect NaN.
        largest = np.int32(1 << 23)
        for i in range(len(row)):
            largest = max(largest, np.int32(bits[i] & 0x7FFFFFFF))
        scales[j] = np.int32(largest).view(np.float32) / np.float32(limit)
        factor, shift = min(ONE / scales[j], HUGE), np.float32(offset)
        total, zeroed, filled = ZERO, ZERO, TINY
        for i in range(len(row)):
            rounded = np.rint(row[i] * factor)
            out[i] = np.int32(rounded + shift)
            total += rounded * rounded
            zeroed += ONE if (rounded == 0) & (row[i] != 0) else ZERO
            filled += ONE if row[i] != 0 else ZERO
        squares[j], lost[j] = total, zeroed / filled


@_parallel
def dequantise(
    sums: np.ndarray,
    margins: np.ndarray,
    token_scales: np.ndarray,
    latent_scales: np.ndarray,
    bias: np.ndarray,
) -> None:
    """Turns sums of integers, held as int32 or float32, into float32 pre-activations, in place."""
    for token in prange(len(sums)):
        row, margin, scale = sums[token], margins[token], token_scales[token]
        for i in range(len(row)):
            pre = np.float32((np.float32(row[i]) + margin) * scale * latent_scales[i] + bias[i])
            row[i] = pre.view(sums.dtype.type)


@_parallel
def sampled_product(
    offsets: np.ndarray,
    latents: np.ndarray,
    values: np.ndarray,
    x: np.ndarray,
    rows: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    block: int,
) -> None:
    """x @ rows.T + bias, at the entries that fired."""
    places = offsets[:-1].copy()
    for first in range(0, len(rows), block):
        for token in prange(len(x)):
            start = places[token]
            places[token] = stop = _first_past(latents, start, offsets[token + 1], first + block)
            for j in range(start, stop):
                out[j] = _dot(x[token], rows[latents[j]]) + bias[latents[j]] if values[j] > 0 else ZERO


@_serial
def by_latent(
    offsets: np.ndarray, latents: np.ndarray, values: np.ndarray, d_pre: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Counting sort of the entries that fired: each latent's start, then tokens, values and gradients."""
    starts = np.zeros(width + 1, np.int64)
    for j in range(len(latents)):
        starts[latents[j] + 1] += values[j] > 0
    starts = np.cumsum(starts)
    places = starts.copy()
    tokens = np.empty(starts[-1], np.int32)
    sorted_values, sorted_d_pre = np.empty(starts[-1], np.float32), np.empty(starts[-1], np.float32)
    for token in range(len(offsets) - 1):
        for j in range(offsets[token], offsets[token + 1]):
            if values[j] > 0:
                place = places[latents[j]]
                places[latents[j]] += 1
                tokens[place], sorted_values[place], sorted_d_pre[place] = token, values[j], d_pre[j]
    return starts, tokens, sorted_values, sorted_d_pre


@_parallel
def row_sums(offsets: np.ndarray, values: np.ndarray, sums: np.ndarray) -> None:
    for i in prange(len(sums)):
        total = ZERO
        for j in range(offsets[i], offsets[i + 1]):
            total += values[j]
        sums[i] = total


@_parallel
def project(gradient: np.ndarray, unit_rows: np.ndarray) -> None:
    for latent in prange(len(gradient)):
        out, row = gradient[latent], unit_rows[latent]
        along = _dot(out, row)
        for i in range(len(out)):
            out[i] -= along * row[i]


@_parallel
def adam(
    rows: np.ndarray,
    gradient: np.ndarray,
    mean: np.ndarray,
    square: np.ndarray,
    numbers: np.ndarray,
    unit_rows: bool,
) -> None:
    for latent in prange(len(rows)):
        _adam_row(rows[latent], gradient[latent], mean[latent], square[latent], numbers, unit_rows)


@_serial
def _adam_row(
    row: np.ndarray,
    gradient: np.ndarray,
    mean: np.ndarray,
    square: np.ndarray,
    numbers: np.ndarray,
    unit: bool,
) -> None:
    rate, share1, share2, root_correction, epsilon, clip = numbers
    for i in range(len(row)):
        g = gradient[i] * clip
        m = mean[i] + share1 * (g - mean[i])
        v = square[i] + share2 * (g * g - square[i])
        mean[i] = ZERO if abs(m) < TINY else m
        square[i] = ZERO if v < TINY else v
        row[i] -= rate * m / (np.sqrt(v) / root_correction + epsilon)
    if unit:
        scale = ONE / max(np.sqrt(_dot(row, row)), np.float32(1e-12))
        for i in range(len(row)):
            row[i] *= scale
