"""Pre-activations from an int8 product, which is twice as fast as any other on an x86 processor."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from isotrope.devices import fast_dtype, has_vnni
from isotrope.kernels.cpu import numba_quantise
from isotrope.kernels.cpu.fixed_point import FixedPoint
from isotrope.kernels.cpu.numba_tools import arrays
from isotrope.kernels.portable import PortableKernels

# Without these instructions, pairs of products are summed in 16 bits, so weights may have only 7.
HAS_VNNI = has_vnni()
# The instructions take one factor unsigned.
OFFSET = 128
# Past this share, a few huge entries have drowned the rest of a row, and its error is no longer mere noise.
MOST_LOST = 0.4
# oneDNN is fastest on a block of weights that stays in the cache while many tokens pass.
BLOCK_LATENTS, BLOCK_TOKENS = 2048, 512


class _Integers(NamedTuple):
    rows: Tensor
    scales: Tensor
    squares: Tensor  # each row's sum of squared integers
    lost: Tensor  # the share of its entries that only rounding made 0


def _quantised(
    kernels: PortableKernels, name: str, rows: Tensor, factors: Tensor, largest: int, offset: int
) -> _Integers:
    out = _Integers(kernels.scratch(name, len(rows), rows.shape[1], torch.int8), *torch.empty(3, len(rows)))
    numba_quantise.quantise(*arrays(rows, factors), largest, offset, *arrays(*out))
    return out


def _balance(x: Tensor, encoder: Tensor) -> Tensor:
    """x times these factors, and the encoder over them, have columns of equal size and the same product.

    Otherwise a few large columns of x would take up the integers' range.
    """
    tokens, weights = (each[:: max(len(each) // 128, 1)].float().abs().mean(0) for each in (x, encoder))
    ratios = (weights + 0.1 * weights.mean()) / (tokens + 0.1 * tokens.median())
    return (ratios / ratios.median()).sqrt().nan_to_num(1).clamp(2**-10, 2**10)


def estimates(
    kernels: PortableKernels, x: Tensor, encoder: Tensor, bias: Tensor, deviations: float
) -> Iterator[Tensor]:
    """In chunks of tokens, each raised by this many standard deviations of its rounding error."""
    factors = _balance(x, encoder)
    tokens = _quantised(kernels, "tokens", x, factors, 127, 0 if HAS_VNNI else OFFSET)
    weights = _quantised(kernels, "weights", encoder, 1 / factors, 127 if HAS_VNNI else 63, 0)
    # Each rounding is uniform over one integer, and is multiplied by an entry of the other factor.
    margins = deviations * ((tokens.squares + weights.squares.max()) / 12).sqrt()
    if deviations:
        margins.masked_fill_(tokens.lost > MOST_LOST, 1e12)
        bias = bias + 1e30 * (weights.lost > MOST_LOST)
    # On the processors that suit our 16-bit product, it is also the faster one in 8 bits.
    own = HAS_VNNI and fast_dtype(kernels.device) == torch.int16
    return (_by_numba if own else _by_onednn)(kernels, tokens, margins, weights, bias)


def _chunks(size: int, tokens: _Integers, margins: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(each.split(size) for each in (tokens.rows, tokens.scales, margins)), strict=True)


def _by_numba(
    kernels: PortableKernels, tokens: _Integers, margins: Tensor, weights: _Integers, bias: Tensor
) -> Iterator[Tensor]:
    """It lays the weights out once, where oneDNN does so for each chunk."""
    packed, _ = FixedPoint.of_bytes(*weights[:2], OFFSET, partial(kernels.scratch, "second factor"))
    for rows, scales, margin in _chunks(kernels.chunk_rows(len(bias)), tokens, margins):
        chunk, sums = FixedPoint.of_bytes(rows, scales, 0)
        out = kernels.scratch("sums", len(rows), len(bias), torch.float32)
        yield chunk.times(packed, out, bias, margin - OFFSET * sums)


def _by_onednn(
    kernels: PortableKernels, tokens: _Integers, margins: Tensor, weights: _Integers, bias: Tensor
) -> Iterator[Tensor]:
    size, places = max(2 * kernels.chunk_rows(len(bias)), BLOCK_TOKENS), range(0, len(bias), BLOCK_LATENTS)
    products = [_product(kernels, block, size) for block in weights.rows.split(BLOCK_LATENTS)]
    for rows, scales, margin in _chunks(size, tokens, margins):
        out = kernels.scratch("estimates", len(rows), len(bias), torch.float32)
        for start, product in zip(places, products, strict=True):
            numba_quantise.dequantise(
                *arrays(product(rows), margin, scales, weights.scales, bias, out), start
            )
        yield out


def _product(kernels: PortableKernels, weights: Tensor, tokens: int) -> Callable[[Tensor], Tensor]:
    """From about that many tokens to their sums of integers."""
    width, d = weights.shape
    if HAS_VNNI:
        return lambda x: torch._int_mm(x, weights.T, out=kernels.scratch("sums", len(x), width, torch.int32))
    packed = torch.ops.onednn.qlinear_prepack(weights, [tokens, d])
    unscaled = torch.ones(width), torch.zeros(width, dtype=torch.int64), None, 1.0, 0
    return lambda x: torch.ops.onednn.qlinear_pointwise(
        x.view(torch.uint8), 1.0, OFFSET, packed, *unscaled, torch.float32, "none", [], ""
    )
