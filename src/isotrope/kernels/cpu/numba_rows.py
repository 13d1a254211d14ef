"""Numba loops for sparse products. One thread computes each output, so thread count changes no bit."""

import numpy as np
from numba import prange

from isotrope.kernels.cpu.numba_tools import ZERO, as_float, parallel, serial

# A block of rows this large stays in a core's own cache. It pays if each output uses this many of them.
BLOCK_BYTES, LEAST_PER_BLOCK = 800_000, 6


@serial
def dot(a: np.ndarray, b: np.ndarray) -> np.float32:
    total = ZERO
    for i in range(len(a)):
        total += a[i] * as_float(b[i])
    return total


@serial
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
            out[i] += fa * as_float(a[i]) + fb * as_float(b[i]) + fc * as_float(c[i]) + fd * as_float(d[i])


def block_rows(entries: int, outputs: int, rows: np.ndarray) -> int:
    """How many of `rows` to visit for all outputs before going on to the next."""
    blocks = -(-rows.nbytes // BLOCK_BYTES)
    return -(-len(rows) // blocks) if entries >= LEAST_PER_BLOCK * blocks * outputs > 0 else max(len(rows), 1)


@serial
def _first_past(which: np.ndarray, start: int, stop: int, limit: int) -> int:
    """An entry that is out of order only waits for a later block."""
    while start < stop and which[start] < limit:
        start += 1
    return start


@serial
def add_block(out: np.ndarray, rows: np.ndarray, which: np.ndarray, factors: np.ndarray, limit: int) -> int:
    """Combines the leading entries below `limit`, and counts them."""
    count = _first_past(which, 0, len(which), limit)
    _combine(out, rows, which[:count], factors[:count])
    return count


@parallel
def sparse_matmul(
    offsets: np.ndarray, which: np.ndarray, factors: np.ndarray, rows: np.ndarray, out: np.ndarray, block: int
) -> None:
    """The sparse matrix that the first three describe, times `rows`."""
    places = offsets[:-1].copy()
    for first in range(0, max(len(rows), 1), block):
        for i in prange(len(out)):
            if not first:
                out[i][:] = ZERO
            start, stop = places[i], offsets[i + 1]
            places[i] += add_block(out[i], rows, which[start:stop], factors[start:stop], first + block)


@parallel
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
            d_pre[j] = dot(d_output, decoder[latents[j]]) + cost[latents[j]] if values[j] > 0 else ZERO


@parallel
def sampled_matmul(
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
                out[j] = dot(x[token], rows[latents[j]]) + bias[latents[j]] if values[j] > 0 else ZERO
