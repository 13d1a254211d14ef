"""Numba loops that pick firing latents without sorting.

Positive floats order like the integers with the same bits, so these loops take pre-activations as
`keys`: bfloat16 viewed as int16, or float32 as int32.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from isotrope.kernels.cpu.numba_tools import cached_jit

LANES = 64


@intrinsic
def _lanes_at_least(_context: Any, row: Any, start: Any, bound: Any) -> Any:
    """Bit i is set where row[start + i] >= bound. LLVM does not find this vector compare by itself."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(row)(context, builder, arguments[0])
        lane = ir.IntType(row.dtype.bitwidth)
        vector = ir.VectorType(lane, LANES)
        pointer = builder.bitcast(builder.gep(array.data, [arguments[1]]), vector.as_pointer())
        first = builder.insert_element(
            ir.Constant(vector, None), builder.trunc(arguments[2], lane), ir.IntType(32)(0)
        )
        bounds = builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))
        hits = builder.icmp_signed(">=", builder.load(pointer, align=1), bounds)
        return builder.bitcast(hits, ir.IntType(LANES))

    return types.uint64(row, types.int64, types.int64), generate


@intrinsic
def _count_bits(_context: Any, _bits: Any) -> Any:
    return types.int64(types.uint64), lambda _c, builder, _s, arguments: builder.ctpop(arguments[0])


@cached_jit(forceinline=True)
def _count_at_least(row: np.ndarray, bound: int) -> int:
    whole = len(row) - len(row) % LANES
    count = 0
    for start in range(0, whole, LANES):
        count += _count_bits(_lanes_at_least(row, start, bound))
    for i in range(whole, len(row)):
        count += row[i] >= bound
    return count


@cached_jit(forceinline=True)
def _gather_at_least(row: np.ndarray, bound: int, latents: np.ndarray, keys: np.ndarray) -> int:
    whole = len(row) - len(row) % LANES
    count = 0
    for start in range(0, whole, LANES):
        bits = _lanes_at_least(row, start, bound)
        while bits:
            i: Any = start + np.int64(trailing_zeros(bits))
            bits &= bits - np.uint64(1)
            latents[count], keys[count] = i, row[i]
            count += 1
    for i in range(whole, len(row)):
        if row[i] >= bound:
            latents[count], keys[count] = i, row[i]
            count += 1
    return count


@cached_jit(forceinline=True)
def _cutoff(row: np.ndarray, k: int, low: int) -> int:
    """A bound that k keys reach and no more than k exceed, by bisection. It is at least `low`."""
    largest = row[0]
    for i in range(len(row)):
        largest = max(largest, row[i])
    high = int(largest)
    while low < high:
        middle = (low + high + 1) // 2
        count = _count_at_least(row, middle)
        if count == k:
            return middle
        low, high = (middle, high) if count > k else (low, middle - 1)
    return low


@cached_jit(parallel=True)
def top_k(keys: np.ndarray, top_keys: np.ndarray, top_latents: np.ndarray) -> None:
    """Fill the zeroed [tokens, k] outputs. Of equal values, the lower latent wins."""
    tokens, width = keys.shape
    k = top_keys.shape[1]
    groups = -(-min(width, 6 * k) // LANES) * LANES
    for block in prange(-(-tokens // 16)):
        maxima = np.empty(groups, keys.dtype)
        found_keys = np.empty(width + LANES, keys.dtype)
        found_latents = np.empty(width, np.int32)
        for token in range(16 * block, min(16 * block + 16, tokens)):
            # The k-th largest of the strided groups' maxima bounds the row's k-th largest from
            # below, and few entries more than k reach it.
            row = keys[token]
            maxima[:] = 0
            for start in range(0, width, groups):
                part = row[start : start + groups]
                for i in range(len(part)):
                    maxima[i] = max(maxima[i], part[i])
            bound = _cutoff(maxima, k, 1)
            found = _gather_at_least(row, bound, found_latents, found_keys)
            found_keys[found : found + LANES] = 0
            shortlist = found_keys[: (found // LANES + 1) * LANES]
            kth = _cutoff(shortlist, k, bound)
            ties = k
            for i in range(found):
                ties -= found_keys[i] > kth
            kept = 0
            for i in range(found):
                if found_keys[i] > kth or (found_keys[i] == kth and ties > 0):
                    ties -= found_keys[i] == kth
                    top_keys[token, kept], top_latents[token, kept] = found_keys[i], found_latents[i]
                    kept += 1


@cached_jit(parallel=True)
def count_positive(keys: np.ndarray, counts: np.ndarray) -> None:
    for token in prange(len(keys)):
        counts[token] = _count_at_least(keys[token], 1)


@cached_jit(parallel=True)
def gather_positive(keys: np.ndarray, starts: np.ndarray, latents: np.ndarray, found: np.ndarray) -> None:
    for token in prange(len(keys)):
        _gather_at_least(keys[token], 1, latents[starts[token] :], found[starts[token] :])
