"""Pre-activations from an int8 product, which is twice as fast as any other on an x86 processor."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from isotrope.kernels import numba_rows
from isotrope.kernels.portable import PortableKernels

# Without these instructions, pairs of products are summed in 16 bits, so weights may have only 7.
HAS_VNNI = torch.cpu._is_vnni_supported()
# There the other factor is unsigned.
TOKEN_OFFSET, LARGEST_WEIGHT = (0, 127) if HAS_VNNI else (128, 63)
# Past this share, a few huge entries have drowned the rest of a row, and its error is no longer mere noise.
MOST_LOST = 0.4


class _Integers(NamedTuple):
    rows: Tensor
    scales: Tensor
    squares: Tensor  # each row's sum of squared integers
    lost: Tensor  # the share of its entries that only rounding made 0


def _quantised(kernels: PortableKernels, name: str, rows: Tensor, largest: int, offset: int) -> _Integers:
    out = _Integers(kernels.scratch(name, len(rows), rows.shape[1], torch.int8), *torch.empty(3, len(rows)))
    numba_rows.quantise(rows.detach().contiguous().numpy(), largest, offset, *(each.numpy() for each in out))
    return out


def estimates(
    kernels: PortableKernels, x: Tensor, encoder: Tensor, bias: Tensor, deviations: float
) -> Iterator[Tensor]:
    """In chunks of tokens, each raised by this many standard deviations of its rounding error."""
    tokens = _quantised(kernels, "tokens", x, 127, TOKEN_OFFSET)
    weights = _quantised(kernels, "weights", encoder, LARGEST_WEIGHT, 0)
    # Each rounding is uniform over one integer, and is multiplied by an entry of the other factor.
    margins = deviations * ((tokens.squares + weights.squares.max()) / 12).sqrt()
    if deviations:
        margins.masked_fill_(tokens.lost > MOST_LOST, 1e12)
        bias = bias + 1e30 * (weights.lost > MOST_LOST)
    size, width = kernels.chunk_rows(len(encoder)) * (1 + HAS_VNNI), len(encoder)
    if not HAS_VNNI:
        packed = torch.ops.onednn.qlinear_prepack(weights.rows, [size, x.shape[1]])
        unscaled = torch.ones(width), torch.zeros(width, dtype=torch.int64), None, 1.0, 0
    for rows, scales, margin in zip(*(each.split(size) for each in (*tokens[:2], margins)), strict=True):
        if HAS_VNNI:
            sums = torch._int_mm(
                rows, weights.rows.T, out=kernels.scratch("sums", len(rows), width, torch.int32)
            )
        else:
            sums = torch.ops.onednn.qlinear_pointwise(
                rows.view(torch.uint8), 1.0, TOKEN_OFFSET, packed, *unscaled, torch.float32, "none", [], ""
            )
        numba_rows.dequantise(
            *(each.detach().contiguous().numpy() for each in (sums, margin, scales, weights.scales, bias))
        )
        yield sums.view(torch.float32)
