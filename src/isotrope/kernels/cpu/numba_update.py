"""Numba loops that form the weights' gradients and apply them. Thread count changes no bit."""

import numpy as np
from numba import prange

from isotrope.kernels.cpu.numba_rows import add_block, dot
from isotrope.kernels.cpu.numba_tools import ONE, TINY, ZERO, as_float, parallel, serial

COLUMNS = 1024  # whose sums stay in a core's first cache


@parallel
def by_latent(
    offsets: np.ndarray, latents: np.ndarray, values: np.ndarray, d_pre: np.ndarray, width: int, parts: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Counting sort of the entries that fired: each latent's start, then tokens, values and gradients."""
    edges = np.array([(len(offsets) - 1) * part // parts for part in range(parts + 1)])
    places = np.empty((parts, width), np.int64)
    for part in prange(parts):
        own = places[part]
        own[:] = 0
        for j in range(offsets[edges[part]], offsets[edges[part + 1]]):
            own[latents[j]] += values[j] > 0
    starts, total = np.empty(width + 1, np.int64), 0
    for latent in range(width):
        starts[latent] = total
        for earlier in range(parts):
            places[earlier, latent], total = total, total + places[earlier, latent]
    starts[width] = total
    tokens = np.empty(total, np.int32)
    sorted_values, sorted_d_pre = np.empty(total, np.float32), np.empty(total, np.float32)
    for part in prange(parts):
        own = places[part]
        for token in range(edges[part], edges[part + 1]):
            for j in range(offsets[token], offsets[token + 1]):
                if values[j] > 0:
                    place = own[latents[j]]
                    own[latents[j]] += 1
                    tokens[place], sorted_values[place], sorted_d_pre[place] = token, values[j], d_pre[j]
    return starts, tokens, sorted_values, sorted_d_pre


@parallel
def column_sums(code: np.ndarray, d_pre: np.ndarray, sums: np.ndarray) -> None:
    """Adds a dense code's `FiringStats` to sums [3, width]."""
    for block in prange(-(-code.shape[1] // COLUMNS)):
        own = slice(block * COLUMNS, (block + 1) * COLUMNS)
        counts, activation_sum, d_bias = sums[0, own], sums[1, own], sums[2, own]
        for token in range(len(code)):
            values, gradients = code[token, own], d_pre[token, own]
            for i in range(len(values)):
                counts[i] += ONE if values[i] > 0 else ZERO
                activation_sum[i] += as_float(values[i])
                d_bias[i] += as_float(gradients[i])


@parallel
def row_sums(offsets: np.ndarray, values: np.ndarray, sums: np.ndarray) -> None:
    for i in prange(len(sums)):
        total = ZERO
        for j in range(offsets[i], offsets[i + 1]):
            total += values[j]
        sums[i] = total


@parallel
def materialise(
    starts: np.ndarray,
    tokens: np.ndarray,
    factors: np.ndarray,
    rows: np.ndarray,
    extra_places: np.ndarray,
    extra: np.ndarray,
    radial: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    squares: np.ndarray,
    tangent: bool,
    block: int,
) -> None:
    """All of a `RowGradient` and its rows' squared norms, while each is in cache. Absent parts are empty."""
    places = starts[:-1].copy()
    for first in range(0, max(len(rows), 1), block):
        for latent in prange(len(out)):
            row = out[latent]
            if len(places):
                if not first:
                    row[:] = ZERO
                start, stop = places[latent], starts[latent + 1]
                places[latent] += add_block(row, rows, tokens[start:stop], factors[start:stop], first + block)
            if first + block >= len(rows):
                if len(extra) and extra_places[latent] >= 0:
                    _add(row, ONE, extra[extra_places[latent]])
                if len(radial):
                    _add(row, radial[latent], weights[latent])
                if tangent:
                    _add(row, -dot(row, weights[latent]), weights[latent])
                squares[latent] = dot(row, row)


@serial
def _add(out: np.ndarray, factor: np.float32, row: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] += factor * row[i]


@parallel
def adam(
    rows: np.ndarray,
    gradient: np.ndarray,
    exp_avg: np.ndarray,
    exp_avg_sq: np.ndarray,
    bfloat16_copy: np.ndarray,
    scalars: np.ndarray,
    unit_rows: bool,
) -> None:
    """Unless it is empty, `bfloat16_copy` gets the new rows in bfloat16."""
    for latent in prange(len(rows)):
        _adam_row(rows[latent], gradient[latent], exp_avg[latent], exp_avg_sq[latent], scalars, unit_rows)
        if len(bfloat16_copy):
            bits, out = rows[latent].view(np.uint32), bfloat16_copy[latent]
            for i in range(len(out)):
                # Ties go to the even one, as in PyTorch, so that a resumed run has the same bits.
                out[i] = np.uint32(bits[i] + 0x7FFF + (bits[i] >> 16 & 1)) >> 16


@serial
def _adam_row(
    row: np.ndarray,
    gradient: np.ndarray,
    exp_avg: np.ndarray,
    exp_avg_sq: np.ndarray,
    scalars: np.ndarray,
    unit: bool,
) -> None:
    step_size, one_minus_beta1, one_minus_beta2, root_correction, epsilon, clip = scalars
    for i in range(len(row)):
        g = gradient[i] * clip
        m = exp_avg[i] + one_minus_beta1 * (g - exp_avg[i])
        v = exp_avg_sq[i] + one_minus_beta2 * (g * g - exp_avg_sq[i])
        # A silent latent's moments decay into subnormal numbers, which are very slow on some processors.
        exp_avg[i] = ZERO if abs(m) < TINY else m
        exp_avg_sq[i] = ZERO if v < TINY else v
        row[i] -= step_size * m / (np.sqrt(v) / root_correction + epsilon)
    if unit:
        scale = ONE / max(np.sqrt(dot(row, row)), np.float32(1e-12))
        for i in range(len(row)):
            row[i] *= scale
