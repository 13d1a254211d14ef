"""Triton kernels that pick firing latents. One program takes one token.

As in the Numba loops, pre-activations come as integer `keys` with the same bits.
"""

import triton
import triton.language as tl


@triton.jit
def _value(keys, BITS: tl.constexpr):
    return (keys << (32 - BITS)).to(tl.float32, bitcast=True)


@triton.jit
def top_k(
    keys, shortlists, values, latents, width, k,
    BITS: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Fill the zeroed [tokens, k] outputs. `shortlists` is [tokens, width] scratch, little of it touched."""
    token = tl.program_id(0).to(tl.int64)
    row, shortlist = keys + token * width, shortlists + token * width

    # The k-th largest of the strided groups' maxima bounds the row's k-th largest from below.
    group = tl.arange(0, GROUPS)
    maxima = tl.zeros([GROUPS], tl.int32)
    for start in range(0, width, GROUPS):
        maxima = tl.maximum(maxima, tl.load(row + start + group, start + group < width, 0).to(tl.int32))
    bound = tl.zeros([], tl.int32)
    for bit in range(BITS - 1):
        trial = bound | (1 << (BITS - 2 - bit))
        bound = tl.where(tl.sum((maxima >= trial).to(tl.int32)) >= k, trial, bound)
    bound = tl.maximum(bound, 1)

    found = tl.zeros([], tl.int32)
    for start in range(0, width, GROUPS):
        hit = tl.load(row + start + group, start + group < width, 0).to(tl.int32) >= bound
        tl.store(shortlist + found + tl.cumsum(hit.to(tl.int32)) - 1, start + group, hit)
        found += tl.sum(hit.to(tl.int32))
    tl.debug_barrier()

    # An entry's place is the number of entries that beat it. Of equal values, the lower latent wins.
    lane = tl.arange(0, BLOCK)
    for start in range(0, found, BLOCK):
        listed = start + lane < found
        latent = tl.load(shortlist + start + lane, listed, 0)
        key = tl.load(row + latent, listed, 0).to(tl.int32)
        place = tl.zeros([BLOCK], tl.int32)
        for other_start in range(0, found, BLOCK):
            other_listed = other_start + lane < found
            other = tl.load(shortlist + other_start + lane, other_listed, 0)
            other_key = tl.load(row + other, other_listed, 0).to(tl.int32)[None, :]
            tied = (other_key == key[:, None]) & (other[None, :] < latent[:, None])
            place += tl.sum(((other_key > key[:, None]) | tied).to(tl.int32), axis=1)
        tl.store(values + token * k + place, _value(key, BITS), listed & (place < k))
        tl.store(latents + token * k + place, latent, listed & (place < k))


@triton.jit
def count_positive(keys, counts, width, BLOCK: tl.constexpr):
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    hits = tl.zeros([BLOCK], tl.int32)
    for start in range(0, width, BLOCK):
        hits += (tl.load(keys + token * width + start + lane, start + lane < width, 0) > 0).to(tl.int32)
    tl.store(counts + token, tl.sum(hits))


@triton.jit
def gather_positive(keys, offsets, values, latents, width, BITS: tl.constexpr, BLOCK: tl.constexpr):
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    done = tl.load(offsets + token)
    for start in range(0, width, BLOCK):
        key = tl.load(keys + token * width + start + lane, start + lane < width, 0).to(tl.int32)
        hit = (key > 0).to(tl.int32)
        places = done + tl.cumsum(hit) - 1
        tl.store(values + places, _value(key, BITS), key > 0)
        tl.store(latents + places, start + lane, key > 0)
        done += tl.sum(hit)
