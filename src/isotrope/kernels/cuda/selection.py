"""Sparse codes from [tokens, width] pre-activations, in Triton. Each token's entries come by latent."""

import math

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from isotrope.kernels.code import SparseCode
from isotrope.kernels.cuda import triton_select
from isotrope.kernels.portable import float_keys

# A program holds no more keys than this.
MOST_KEYS = 2**14
SCAN = {"BLOCK": 2048, "num_warps": 4}
GATHER = {"BLOCK": 1024, "num_warps": 4}
KEYS_PER_WARP = 512


def group_size(width: int, k: int) -> int | None:
    """For `top_k`, or None if that cannot take this shape."""
    width, k = next_power_of_2(width), next_power_of_2(k)
    size = 1 if width <= 16 * k else next_power_of_2(math.isqrt(width // k))
    return size if max(width // size, k * size) <= MOST_KEYS else None


def top_k(pre: Tensor, k: int, group: int) -> tuple[Tensor, Tensor]:
    """A row's k largest lie in the k groups with the largest maxima, so only those are read twice."""
    keys, (tokens, width), best_groups = float_keys(pre), pre.shape, None
    if group > 1:
        groups, block = cdiv(width, group), max(4096 // group, 1)
        maxima = keys.new_empty(tokens, groups)
        grid = tokens, cdiv(groups, block)
        triton_select.group_maxima[grid](keys, maxima, width, groups, GROUP=group, BLOCK=block)
        best_groups = _pick(maxima, k, None)
    values = torch.empty(tokens, k, device=pre.device)
    return values, _pick(keys, k, values, best_groups, group)


def _pick(
    keys: Tensor, k: int, values: Tensor | None, groups: Tensor | None = None, group: int = 1
) -> Tensor:
    (tokens, width), slots = keys.shape, next_power_of_2(k)
    count = next_power_of_2(width) if groups is None else slots * group
    latents, warps = keys.new_empty(tokens, k, dtype=torch.int32), min(cdiv(count, KEYS_PER_WARP), 16)
    triton_select.top_k[tokens,](
        keys, groups, values, latents, width, k,
        BITS=8 * keys.itemsize, GROUP=group, COUNT=count, K=slots, num_warps=warps,
    )  # fmt: skip
    return latents


def positive(pre: Tensor) -> SparseCode:
    """This waits for the device."""
    return _from_cutoff(pre, pre.new_zeros(1, dtype=torch.int32), None)


def largest(pre: Tensor, count: int, floor: Tensor) -> SparseCode:
    """Exactly `count` entries of bfloat16 numbers. It is quickest with a `floor` a little under the least."""
    keys, (tokens, width), top = float_keys(pre), pre.shape, triton_select.LARGEST_KEY.value
    bins, found = keys.new_zeros(top + 1, dtype=torch.int32).split(top)
    floor = float_keys(floor.bfloat16())
    for below in False, True:
        triton_select.histogram[tokens,](keys, floor, bins, found, count, width, BELOW=below, **SCAN)
    return _from_cutoff(pre, (bins.cumsum(0) >= count).sum(dtype=torch.int32), count)


def _from_cutoff(pre: Tensor, cutoff: Tensor, entries: int | None) -> SparseCode:
    keys, (tokens, width) = float_keys(pre), pre.shape
    counts = cutoff.new_empty(2, tokens)
    triton_select.count_from[tokens,](keys, cutoff, counts, width, **SCAN)
    sums = counts.cumsum(1, dtype=torch.int32)
    entries = int(counts[0].sum()) if entries is None else entries
    # One more, since Triton takes no empty tensor.
    values, latents = torch.empty(entries + 1, device=pre.device), cutoff.new_empty(entries + 1)
    offsets = cutoff.new_zeros(tokens + 1)
    triton_select.gather_from[tokens,](
        keys, cutoff, sums, offsets, values, latents, entries, width, BITS=8 * keys.itemsize, **GATHER
    )
    return SparseCode(offsets, latents[:-1], values[:-1], (tokens, width))
