"""Numba loops for dense products of 16-bit integers, which PyTorch lacks, and with VNNI of 8-bit ones.

A word is 32 bits of one row: two or four integers. A panel holds 16 rows as [words, 16], so that one
vector has the same word of each. Sums are exact, so thread count changes no bit.
"""

import itertools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from isotrope.devices import has_wide_vnni
from isotrope.kernels.cpu.numba_quantise import dequantised
from isotrope.kernels.cpu.numba_tools import parallel, serial

LANES = 16
# A tile's 24 sums and its operands fill the 32 registers.
TILE_ROWS, TILE_PANELS = 8, 3
# So much of the second factor, and of the sums, stays in a core's own cache while the first streams past.
RESIDENT_BYTES, MOST_PANELS, MOST_WORDS = 400_000, 48, 2048
# Each row is scaled to this norm. Any entry then fits in 16 bits and, by Cauchy and Schwarz, any sum in 32.
NORM = 32_700
# For rows of zeros. Its reciprocal is not subnormal, which would be slow.
LARGEST_FACTOR = np.float32(1e35)
_WORD = ir.IntType(32)
_VECTOR = ir.VectorType(_WORD, LANES)


def _vector_at(builder: Any, words: Any, *offsets: Any) -> Any:
    for offset in offsets:
        words = builder.gep(words, [offset])
    return builder.bitcast(words, _VECTOR.as_pointer())


def _pointers(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    return [
        context.make_array(kind)(context, builder, each).data if isinstance(kind, types.Array) else each
        for kind, each in zip(signature.args, arguments, strict=True)
    ]


def _fetch(builder: Any, words: Any, offset: Any, locality: int) -> None:
    """Into the first-level cache at locality 3, and the second at 2. No address can fault."""
    pointer = builder.bitcast(builder.gep(words, [offset]), _WORD.as_pointer())
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, *[_WORD] * 3])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(prefetch, [pointer, _WORD(0), _WORD(locality), _WORD(1)])


@intrinsic
def _fetch_tile_row(_context: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for j in range(TILE_PANELS):
            _fetch(builder, _pointers(context, builder, signature, arguments)[0], _WORD(j * LANES), 2)

    return types.void(row), generate


def _multiply_add(builder: Any, kind: Any, total: Any, left: Any, right: Any) -> Any:
    """To each lane of `total`, the products of the integers in that word of the other two."""
    if has_wide_vnni():
        name = "llvm.x86.avx512.vpdp" + ("wssd.512" if kind.dtype == types.int16 else "busd.512")
        function = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_VECTOR, [_VECTOR] * 3), name
        )
        return builder.call(function, [total, left, right])
    # Spelt out, which LLVM turns into the processor's own instruction for it.
    halves, words = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(_WORD, 2 * LANES)
    products = builder.mul(*(builder.sext(builder.bitcast(each, halves), words) for each in (left, right)))
    pairs = (
        builder.shuffle_vector(products, products, _VECTOR(list(range(i, 2 * LANES, 2)))) for i in (0, 1)
    )
    return builder.add(total, builder.add(*pairs))


def _part_of_tile(builder: Any, kind: Any, rows: range, columns: range, *arguments: Any) -> None:
    a, b, stride, words, out, width, later = arguments
    number = words.type
    sums = {(i, j): cgutils.alloca_once_value(builder, _VECTOR(None)) for i in rows for j in columns}
    with cgutils.for_range(builder, words) as loop:
        at = builder.mul(loop.index, number(LANES))
        panels = {j: builder.gep(b, [builder.add(at, builder.mul(stride, number(j)))]) for j in columns}
        lanes = builder.gep(a, [at])
        if has_wide_vnni():
            for pointer, ahead in (lanes, 16), *((each, 8) for each in panels.values()):
                _fetch(builder, pointer, number(ahead * LANES), 3)
            _fetch(builder, later, builder.mul(loop.index, number(LANES // 4)), 2)
        vectors = {j: builder.load(_vector_at(builder, each), align=4) for j, each in panels.items()}
        for i in rows:
            word = builder.load(builder.gep(lanes, [number(i)]))
            first = builder.insert_element(_VECTOR(None), word, _WORD(0))
            spread = builder.shuffle_vector(first, first, _VECTOR(None))
            for j, vector in vectors.items():
                builder.store(
                    _multiply_add(builder, kind, builder.load(sums[i, j]), vector, spread), sums[i, j]
                )
    for (i, j), total in sums.items():
        place = _vector_at(builder, out, builder.mul(width, number(i)), number(j * LANES))
        builder.store(builder.load(total), place, align=4)


@intrinsic
def _tile(
    _context: Any, a: Any, b: Any, _stride: Any, _words: Any, out: Any, _width: Any, later: Any, kind: Any
) -> Any:
    """out[8, 48] = 8 lanes of a's panel times 3 of b's, `stride` apart. In 8 bits, b's are unsigned.

    Meanwhile a quarter of a panel, from `later` on, is fetched.
    """
    # AVX2 has a quarter of the registers' room, so it takes the tile in six parts.
    rows, panels_at_once = (TILE_ROWS, TILE_PANELS) if has_wide_vnni() else (4, 1)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = _pointers(context, builder, signature, arguments)[:-1]
        for j, i in itertools.product(range(0, TILE_PANELS, panels_at_once), range(0, TILE_ROWS, rows)):
            _part_of_tile(builder, kind, range(i, i + rows), range(j, j + panels_at_once), *pointers)

    return types.void(a, b, types.int64, types.int64, out, types.int64, later, kind), generate


@intrinsic
def _transpose(_context: Any, rows: Any, _stride: Any, out: Any) -> Any:
    """16 words of 16 rows, by four perfect shuffles."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, stride, out = _pointers(context, builder, signature, arguments)
        number = stride.type
        places = (_vector_at(builder, rows, builder.mul(stride, number(i))) for i in range(LANES))
        vectors = [builder.load(place, align=4) for place in places]
        halves = [_VECTOR([start + i // 2 + i % 2 * LANES for i in range(LANES)]) for start in (0, 8)]
        for _ in range(4):
            vectors = [
                builder.shuffle_vector(vectors[i], vectors[i + 8], half) for i in range(8) for half in halves
            ]
        for i, vector in enumerate(vectors):
            builder.store(vector, _vector_at(builder, out, number(i * LANES)), align=4)

    return types.void(rows, types.int64, out), generate


@serial
def _fill_panel(integers: np.ndarray, panel: np.ndarray) -> None:
    words = integers.view(np.int32)
    for start in range(0, words.shape[1], LANES):
        _transpose(words[0, start:], words.shape[1], panel[start * LANES :])


@serial
def _factor(squares: float) -> np.float32:
    """It is NaN or 0 for a row that is not finite, whose results are then NaN."""
    factor = NORM / np.sqrt(squares)
    return LARGEST_FACTOR if factor > LARGEST_FACTOR else np.float32(factor)


@parallel
def pack_bytes(rows: np.ndarray, offset: int, panels: np.ndarray, sums: np.ndarray) -> None:
    for p in prange(len(panels)):
        integers = np.zeros((LANES, panels.shape[1] // LANES * 4), np.int8)
        for lane in range(min(LANES, len(rows) - p * LANES)):
            row, out, total = rows[p * LANES + lane], integers[lane], np.int32(0)
            for i in range(len(row)):
                out[i] = row[i] + offset
                total = np.int32(total + row[i])
            sums[p * LANES + lane] = total
        _fill_panel(integers, panels[p])


@parallel
def pack_rows(rows: np.ndarray, panels: np.ndarray, scales: np.ndarray) -> None:
    """rows ≈ scales·(16-bit integers)"""
    for p in prange(len(panels)):
        integers = np.zeros((LANES, panels.shape[1] // LANES * 2), np.int16)
        for lane in range(min(LANES, len(rows) - p * LANES)):
            # In float64, since an underflow here would let the integers overflow.
            row, out, squares = rows[p * LANES + lane], integers[lane], 0.0
            for i in range(len(row)):
                squares += np.float64(row[i]) * np.float64(row[i])
            factor = _factor(squares)
            scales[p * LANES + lane] = 1 / factor
            for i in range(len(row)):
                out[i] = np.int32(np.rint(row[i] * factor))
        _fill_panel(integers, panels[p])


@parallel
def pack_columns(columns: np.ndarray, panels: np.ndarray, scales: np.ndarray) -> None:
    """`pack_rows` of the transpose."""
    for block in prange(-(-len(panels) // LANES)):
        own = panels[block * LANES : (block + 1) * LANES]
        first = min(block * LANES**2, len(scales))
        last = min(first + LANES**2, len(scales))
        squares, factors = np.zeros(last - first), np.empty(last - first, np.float32)
        for k in range(len(columns)):
            row = columns[k, first:last]
            for i in range(len(row)):
                squares[i] += np.float64(row[i]) * np.float64(row[i])
        for i in range(len(factors)):
            factors[i] = _factor(squares[i])
            scales[first + i] = 1 / factors[i]
        words = np.zeros(LANES**2, np.int32)
        for word in range(panels.shape[1] // LANES):
            words[:] = 0
            for k in range(2 * word, min(2 * word + 2, len(columns))):
                row, shift = columns[k, first:last], np.int32(k % 2 * 16)
                for i in range(len(row)):
                    words[i] |= np.int32((np.int32(np.rint(row[i] * factors[i])) & 0xFFFF) << shift)
            for p in range(len(own)):
                source, out = words[p * LANES :], own[p, word * LANES :]
                for lane in range(LANES):
                    out[lane] = source[lane]


@parallel
def product(
    a: np.ndarray,
    a_scales: np.ndarray,
    margins: np.ndarray,
    b: np.ndarray,
    b_scales: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    kind: np.ndarray,
) -> None:
    """out = (a @ b.T + margins)·scales + bias. `kind` is any array of the integers' type."""
    length, strips = a.shape[1] // LANES, -(-len(out) // LANES)
    for first in range(0, length, MOST_WORDS):
        words = min(MOST_WORDS, length - first)
        # Blocks of equal size, so that threads get equal work.
        blocks = -(-len(b) // min(RESIDENT_BYTES // (4 * LANES * words), MOST_PANELS))
        block = -(-len(b) // max(blocks * TILE_PANELS, 1)) * TILE_PANELS
        for task in prange(-(-len(b) // max(block, 1)) * strips):
            # The index is unsigned, and would make floats of these.
            signed: Any = np.int64(task)
            start, strip = signed // strips * block, signed % strips
            sums = np.empty((LANES, LANES * block), np.int32)
            quarter = strip * block // TILE_PANELS * 2  # of the next block's panels, one for each tile
            for panel in range(start, min(start + block, len(b)), TILE_PANELS):
                for lane in range(0, LANES, TILE_ROWS):
                    for row in range(strip * LANES + lane, min(strip * LANES + lane + TILE_ROWS, len(out))):
                        _fetch_tile_row(out[row, panel * LANES :])
                    later = b[min(start + block + quarter // 4 % block, len(b) - 1)]
                    later, quarter = later[first * LANES + quarter % 4 * words * 4 :], quarter + 1
                    left, right = a[strip, first * LANES + lane :], b[panel, first * LANES :]
                    place = sums[lane, (panel - start) * LANES :]
                    _tile(left, right, b.shape[1], words, place, sums.shape[1], later, kind)
            low, high = start * LANES, (start + block) * LANES
            for row in range(strip * LANES, min((strip + 1) * LANES, len(out))):
                found, result = sums[row % LANES], out[row, low:high]
                # Between passes, the output holds the integer sums so far.
                held = result.view(np.int32)
                if first:
                    for i in range(len(held)):
                        found[i] += held[i]
                if first + words < length:
                    for i in range(len(held)):
                        held[i] = found[i]
                else:
                    margin, scale, scales, shifts = margins[row], a_scales[row], b_scales[low:], bias[low:]
                    for i in range(len(result)):
                        result[i] = dequantised(found[i], margin, scale, scales[i], shifts[i])
