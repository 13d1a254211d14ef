"""Triton kernels that pick firing latents. Most programs take one token.

As in the Numba loops, pre-activations come as integer `keys` with the same bits.
"""

import triton
import triton.language as tl

# Of bfloat16 numbers. A histogram counts down from it.
LARGEST_KEY = tl.constexpr(2**15 - 1)


@triton.jit
def _value(keys, BITS: tl.constexpr):
    return (keys << (32 - BITS)).to(tl.float32, bitcast=True)


@triton.jit
def _keys_at(row, latent, width):
    return tl.load(row + latent, latent < width, 0).to(tl.int32)


@triton.jit
def _ranks(key, cutoff):
    """Running counts of the keys above the cutoff and of those at it, from one scan."""
    both = tl.cumsum((key > cutoff).to(tl.int32) + ((key == cutoff).to(tl.int32) << 16))
    return both & 0xFFFF, both >> 16


@triton.jit
def group_maxima(keys, maxima, width, groups, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """The largest of each GROUP keys in a row."""
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    key = _keys_at(keys + token * width, group[:, None] * GROUP + tl.arange(0, GROUP)[None, :], width)
    tl.store(maxima + token * groups + group, tl.max(key, axis=1), group < groups)


@triton.jit
def top_k(
    keys, groups, values, latents, width, k,
    BITS: tl.constexpr, GROUP: tl.constexpr, COUNT: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Fills [tokens, k] outputs in the latents' order. Of equal keys the first wins.

    It looks at COUNT keys: the row, or its k `groups` that an earlier call picked by their maxima.
    """
    token, slot = tl.program_id(0).to(tl.int64), tl.arange(0, K)
    row, latent = keys + token * width, tl.arange(0, COUNT)
    if groups is None:
        key = _keys_at(row, latent, width)
    else:
        group = tl.load(groups + token * k + slot, slot < k, -1)
        first = tl.where(group < 0, tl.cdiv(width, GROUP), group) * GROUP
        members = first[:, None] + tl.arange(0, GROUP)[None, :]
        key, latent = tl.reshape(_keys_at(row, members, width), [COUNT]), tl.reshape(members, [COUNT])

    # The k-th largest key, a bit at a time, or 0 if fewer are positive.
    cutoff = tl.zeros([], tl.int32)
    for bit in range(BITS - 1):
        trial = cutoff | (1 << (BITS - 2 - bit))
        cutoff = tl.where(tl.sum((key >= trial).to(tl.int32)) >= k, trial, cutoff)
    above, tied = _ranks(key, cutoff)
    all_above = tl.max(above)
    room = tl.where(cutoff > 0, k - all_above, 0)
    wins = (key > cutoff) | ((key == cutoff) & (tied <= room))
    place = token * k + above + tl.minimum(tied, room) - 1
    unused = (slot >= all_above + room) & (slot < k)
    tl.store(latents + place, latent, wins)
    if values is None:
        tl.store(latents + token * k + slot, -1, unused)
    else:
        tl.store(latents + token * k + slot, width - 1, unused)
        tl.store(values + place, _value(key, BITS), wins)
        tl.store(values + token * k + slot, 0.0, unused)


@triton.jit
def histogram(keys, floor, bins, found, wanted, width, BELOW: tl.constexpr, BLOCK: tl.constexpr):
    """Counts the keys above the floor, or if too few were `found` there, the positive ones BELOW it."""
    row, lane = keys + tl.program_id(0).to(tl.int64) * width, tl.arange(0, BLOCK)
    low, high, stop = tl.maximum(tl.load(floor).to(tl.int32), 0), LARGEST_KEY, width
    if BELOW:
        high = low
        stop = tl.where((tl.load(found) < wanted) & (low > 0), width, 0)
        low = 0
    hits = tl.zeros([BLOCK], tl.int32)
    for start in range(0, stop, BLOCK):
        key = _keys_at(row, start + lane, width)
        hit = (key > low) & (key <= high)
        tl.atomic_add(bins + (LARGEST_KEY - key), 1, hit, sem="relaxed")
        hits += hit.to(tl.int32)
    if not BELOW:
        tl.atomic_add(found, tl.sum(hits), sem="relaxed")


@triton.jit
def count_from(keys, cutoffs, counts, width, BLOCK: tl.constexpr):
    """Fills [2, tokens] with the numbers of keys above the cutoff and, unless that is 0, at it."""
    token, lane, cutoff = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.load(cutoffs)
    above, tied = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, width, BLOCK):
        key = _keys_at(keys + token * width, start + lane, width)
        above += (key > cutoff).to(tl.int32)
        tied += (key == cutoff).to(tl.int32)
    tl.store(counts + token, tl.sum(above))
    tl.store(counts + tl.num_programs(0) + token, tl.where(cutoff > 0, tl.sum(tied), 0))


@triton.jit
def _offset(sums, token, entries):
    """Where a token's entries begin, and how many ties those before it keep. All share the padding."""
    tokens = tl.num_programs(0)
    all_above = tl.load(sums + tokens - 1)
    room = tl.minimum(entries - all_above, tl.load(sums + 2 * tokens - 1))
    tied = tl.minimum(tl.load(sums + tokens + token - 1, token > 0, 0), room)
    padding = ((entries - all_above - room) * token // tokens).to(tl.int32)
    return tl.load(sums + token - 1, token > 0, 0) + tied + padding, tied


@triton.jit
def gather_from(
    keys, cutoffs, sums, offsets, values, latents, entries, width, BITS: tl.constexpr, BLOCK: tl.constexpr
):
    """Fills a code of so many entries. `sums` are the running sums of what `count_from` found."""
    token, lane, cutoff = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.load(cutoffs)
    done, tied_before = _offset(sums, token, entries)
    stop, tied_after = _offset(sums, token + 1, entries)
    tl.store(offsets + token, done)
    tl.store(offsets + token + 1, stop)
    room = tied_after - tied_before
    for start in range(0, width, BLOCK):
        key = _keys_at(keys + token * width, start + lane, width)
        above, tied = _ranks(key, cutoff)
        wins = (key > cutoff) | ((key == cutoff) & (tied <= room))
        place = done + above + tl.minimum(tied, room) - 1
        tl.store(values + place, _value(key, BITS), wins)
        tl.store(latents + place, start + lane, wins)
        last = tl.max(above + (tied << 16))
        kept = tl.minimum(last >> 16, room)
        done, room = done + (last & 0xFFFF) + kept, room - kept
    for start in range(done, stop, BLOCK):
        tl.store(values + start + lane, 0.0, start + lane < stop)
        tl.store(latents + start + lane, width - 1, start + lane < stop)
