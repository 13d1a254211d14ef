"""Triton kernels over weight rows. A program holds a row in D >= d lanes, and takes E entries at a time.

A cross-layer transcoder's weights are laid out as `kernels/cross_layer.py` says. An SAE has one layer.
"""

import triton
import triton.language as tl

# What `row_gradient` does with each row.
STORE, MEASURE, UPDATE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _rows_at(rows, which, wanted, stride, d, D: tl.constexpr):
    lane = tl.arange(0, D)[None, :]
    found = tl.load(rows + which.to(tl.int64)[:, None] * stride + lane, wanted[:, None] & (lane < d), 0.0)
    return found.to(tl.float32)


@triton.jit
def _combine(rows, which, factors, start, stop, stride, d, D: tl.constexpr, E: tl.constexpr):
    """factors[start:stop] @ rows[which[start:stop]]. Rows with a factor of 0 are not read."""
    total = tl.zeros([D], tl.float32)
    for first in range(start, stop, E):
        entry = first + tl.arange(0, E)
        factor, row = tl.load(factors + entry, entry < stop, 0.0), tl.load(which + entry, entry < stop, 0)
        total += tl.sum(factor[:, None] * _rows_at(rows, row, factor != 0, stride, d, D), axis=0)
    return total


@triton.jit
def decode(
    offsets, latents, values, decoder, outputs, target, weights, d_outputs, cost, d_pre,
    entries, layer_width, d, LAYERS: tl.constexpr, D: tl.constexpr, E: tl.constexpr,
):  # fmt: skip
    """What one token writes to one layer, and back. Arguments that do not apply are None.

    With a `target`, the output is the error, whose gradient follows from `weights`. Otherwise that is given.
    `offsets` has a row for each layer of each token, and `d_pre` is [LAYERS, entries].
    """
    token, layer, lane = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, D)
    start, stop = tl.load(offsets + token * LAYERS), tl.load(offsets + token * LAYERS + layer + 1)
    at, inside = (token * LAYERS + layer) * d + lane, lane < d
    decoder += layer * (layer + 1) // 2 * layer_width * d
    if outputs is None:
        d_output = tl.load(d_outputs + at, inside, 0.0)
    else:
        output = _combine(decoder, latents, values, start, stop, d, d, D, E)
        if target is not None:
            output -= tl.load(target + at, inside, 0.0)
            d_output = output * tl.load(weights + layer * d + lane, inside, 0.0)
        tl.store(outputs + at, output, inside)
    if d_pre is not None:
        for first in range(start, stop, E):
            entry = first + tl.arange(0, E)
            fired = tl.load(values + entry, entry < stop, 0.0) > 0
            latent = tl.load(latents + entry, entry < stop, 0)
            # Every entry writes to the last layer.
            own_cost = tl.load(cost + latent, fired & (layer == LAYERS - 1), 0.0)
            along = tl.sum(_rows_at(decoder, latent, fired, d, d, D) * d_output[None, :], axis=1)
            tl.store(d_pre + layer * entries + entry, along + own_cost, entry < stop)


@triton.jit
def sum_by_latent(starts, order, numbers, in_order, totals, entries, E: tl.constexpr):
    """Puts each row of [n, entries] `numbers` in the latents' `order`, and sums it for each latent."""
    latent, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    start, stop = tl.load(starts + latent), tl.load(starts + latent + 1)
    total = tl.zeros([E], tl.float32)
    for first in range(start, stop, E):
        entry = first + tl.arange(0, E)
        own = tl.load(numbers + row * entries + tl.load(order + entry, entry < stop, 0), entry < stop, 0.0)
        tl.store(in_order + row * entries + entry, own, entry < stop)
        total += own
    tl.store(totals + row * tl.num_programs(0) + latent, tl.sum(total))


@triton.jit
def sum_runs(
    starts, tokens, factors, rows, latents, run_sums, width, columns,
    RUN: tl.constexpr, D: tl.constexpr, E: tl.constexpr,
):  # fmt: skip
    """D columns of the sum of the run that begins at a multiple of RUN among the sorted entries."""
    run, first, lane = tl.program_id(0), tl.program_id(1) * D, tl.arange(0, D)
    latent = tl.load(latents + run * RUN).to(tl.int32)
    if latent < width:
        stop = tl.minimum(tl.load(starts + latent + 1), (run + 1) * RUN)
        total = _combine(rows + first, tokens, factors, run * RUN, stop, columns, columns - first, D, E)
        tl.store(run_sums + run.to(tl.int64) * columns + first + lane, total, first + lane < columns)


@triton.jit
def _adam(weight, gradient, exp_avg, exp_avg_sq, scalars):
    """The new weight and moments. `scalars` has the fields of `AdamScalars`."""
    step_size, one_minus_beta1, one_minus_beta2 = tl.load(scalars), tl.load(scalars + 1), tl.load(scalars + 2)
    root_correction, epsilon, clip = tl.load(scalars + 3), tl.load(scalars + 4), tl.load(scalars + 5)
    gradient *= clip
    exp_avg += one_minus_beta1 * (gradient - exp_avg)
    exp_avg_sq += one_minus_beta2 * (gradient * gradient - exp_avg_sq)
    weight -= step_size * exp_avg / (tl.sqrt(exp_avg_sq) / root_correction + epsilon)
    return weight, exp_avg, exp_avg_sq


@triton.jit
def dense_adam(weights, gradients, exp_avgs, exp_avg_sqs, scalars, count, D: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * D + tl.arange(0, D)
    inside = at < count
    weight, gradient = tl.load(weights + at, inside), tl.load(gradients + at, inside)
    exp_avg, exp_avg_sq = tl.load(exp_avgs + at, inside), tl.load(exp_avg_sqs + at, inside)
    weight, exp_avg, exp_avg_sq = _adam(weight, gradient, exp_avg, exp_avg_sq, scalars)
    tl.store(weights + at, weight, inside)
    tl.store(exp_avgs + at, exp_avg, inside)
    tl.store(exp_avg_sqs + at, exp_avg_sq, inside)


@triton.jit
def row_gradient(
    weights, starts, tokens, factors, rows, run_sums, blocks, extra_places, extra, radial,
    out, exp_avgs, exp_avg_sqs, scalars, layer_width, columns, d,
    MODE: tl.constexpr, TANGENT: tl.constexpr, RUN: tl.constexpr, D: tl.constexpr, E: tl.constexpr,
):  # fmt: skip
    """One row's gradient, stored, measured or applied. Arguments that do not apply are None.

    Clipping needs the norm first, so training computes each row twice, which spares writing it to memory.
    `blocks` has, for each block of weights, its latents' layer and the layer of `rows` that it meets.
    An update leaves the new row in `out`, rounded.
    """
    own, lane = tl.program_id(0).to(tl.int64), tl.arange(0, D)
    at, inside = own * d + lane, lane < d
    # Asked for first, so that they arrive while the gradient is summed.
    row = tl.load(weights + at, inside, 0.0, eviction_policy="evict_first")
    if MODE == UPDATE:
        exp_avg = tl.load(exp_avgs + at, inside, 0.0, eviction_policy="evict_first")
        exp_avg_sq = tl.load(exp_avg_sqs + at, inside, 0.0, eviction_policy="evict_first")

    if starts is None:
        gradient = tl.load(rows + at, inside, 0.0)
    else:
        latent = own
        if blocks is not None:
            block = blocks + 2 * (own // layer_width)
            latent = tl.load(block) * layer_width + own % layer_width
            rows += tl.load(block + 1) * d
            run_sums += tl.load(block + 1) * d
        start, stop = tl.load(starts + latent), tl.load(starts + latent + 1)
        first_cut = tl.cdiv(start, RUN)
        gradient = _combine(rows, tokens, factors, start, tl.minimum(stop, first_cut * RUN), columns, d, D, E)
        for run in range(first_cut, tl.cdiv(stop, RUN)):
            gradient += tl.load(run_sums + (tl.zeros([], tl.int64) + run) * columns + lane, inside, 0.0)
    if extra is not None:
        place = tl.load(extra_places + own)
        gradient += tl.load(extra + place * d + lane, inside & (place >= 0), 0.0)
    if radial is not None:
        gradient += tl.load(radial + own) * row
    if TANGENT:
        gradient -= tl.sum(gradient * row) * row

    if MODE == STORE:
        tl.store(out + at, gradient, inside)
    elif MODE == MEASURE:
        tl.store(out + own, tl.sum(gradient * gradient))
    else:
        row, exp_avg, exp_avg_sq = _adam(row, gradient, exp_avg, exp_avg_sq, scalars)
        if TANGENT:
            row /= tl.maximum(tl.sqrt(tl.sum(row * row)), 1e-12)
        tl.store(exp_avgs + at, exp_avg, inside)
        tl.store(exp_avg_sqs + at, exp_avg_sq, inside)
        tl.store(weights + at, row, inside)
        if out is not None:
            tl.store(out + at, row, inside)
