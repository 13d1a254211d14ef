"""Triton kernels over weight rows. A program holds a row in D >= d lanes, and takes E entries at a time."""

import triton
import triton.language as tl

# What `row_gradient` does with each row.
STORE, MEASURE, UPDATE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _rows_at(rows, which, wanted, d, D: tl.constexpr):
    lane = tl.arange(0, D)[None, :]
    return tl.load(rows + which.to(tl.int64)[:, None] * d + lane, wanted[:, None] & (lane < d), 0.0)


@triton.jit
def _combine(rows, which, factors, start, stop, d, D: tl.constexpr, E: tl.constexpr):
    """factors[start:stop] @ rows[which[start:stop]]. Rows with a factor of 0 are not read."""
    total = tl.zeros([E, D], tl.float32)
    for first in range(start, stop, E):
        entry = first + tl.arange(0, E)
        factor = tl.load(factors + entry, entry < stop, 0.0)
        total += factor[:, None] * _rows_at(rows, tl.load(which + entry, entry < stop, 0), factor != 0, d, D)
    return tl.sum(total, axis=0)


@triton.jit
def _decode_backward(
    latents, values, decoder, d_output, cost, d_pre, start, stop, d, D: tl.constexpr, E: tl.constexpr
):
    for first in range(start, stop, E):
        entry = first + tl.arange(0, E)
        fired = tl.load(values + entry, entry < stop, 0.0) > 0
        latent = tl.load(latents + entry, fired, 0)
        along = tl.sum(_rows_at(decoder, latent, fired, d, D) * d_output[None, :], axis=1)
        tl.store(d_pre + entry, along + tl.load(cost + latent, fired, 0.0), entry < stop)


@triton.jit
def decode_backward(
    offsets, latents, values, decoder, d_outputs, cost, d_pre, d, D: tl.constexpr, E: tl.constexpr
):
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, D)
    start, stop = tl.load(offsets + token), tl.load(offsets + token + 1)
    d_output = tl.load(d_outputs + token * d + lane, lane < d, 0.0)
    _decode_backward(latents, values, decoder, d_output, cost, d_pre, start, stop, d, D, E)


@triton.jit
def reconstruct(
    offsets, latents, values, decoder, target, weights, cost, errors, d_pre, d,
    WITH_LOSS: tl.constexpr, D: tl.constexpr, E: tl.constexpr,
):  # fmt: skip
    """One token's decoding and, with the loss, its error and its entries' gradients."""
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, D)
    start, stop = tl.load(offsets + token), tl.load(offsets + token + 1)
    error = _combine(decoder, latents, values, start, stop, d, D, E)
    if WITH_LOSS:
        error -= tl.load(target + token * d + lane, lane < d, 0.0)
        d_output = error * tl.load(weights + lane, lane < d, 0.0)
        _decode_backward(latents, values, decoder, d_output, cost, d_pre, start, stop, d, D, E)
    tl.store(errors + token * d + lane, error, lane < d)


@triton.jit
def sum_runs(
    starts, tokens, factors, rows, latents, run_sums, width, d,
    RUN: tl.constexpr, D: tl.constexpr, E: tl.constexpr,
):  # fmt: skip
    """The sum of the run that begins at a multiple of RUN among the sorted entries."""
    run, lane = tl.program_id(0), tl.arange(0, D)
    latent = tl.load(latents + run * RUN)
    stop = tl.minimum(tl.load(starts + latent + 1, latent < width, 0), (run + 1) * RUN)
    total = _combine(rows, tokens, factors, run * RUN, stop, d, D, E)
    tl.store(run_sums + run.to(tl.int64) * d + lane, total, lane < d)


@triton.jit
def row_gradient(
    weights, starts, tokens, factors, rows, run_sums, extra_places, extra, radial,
    out, exp_avgs, exp_avg_sqs, scalars, d,
    MODE: tl.constexpr, TANGENT: tl.constexpr, RUN: tl.constexpr, D: tl.constexpr, E: tl.constexpr,
):  # fmt: skip
    """One latent's gradient, stored, measured or applied. Arguments that do not apply are None.

    Clipping needs the norm first, so training computes each row twice, which spares writing it to memory.
    """
    latent, lane = tl.program_id(0).to(tl.int64), tl.arange(0, D)
    at, inside = latent * d + lane, lane < d
    if starts is None:
        gradient = tl.load(rows + at, inside, 0.0)
    else:
        start, stop = tl.load(starts + latent), tl.load(starts + latent + 1)
        first_cut = tl.cdiv(start, RUN)
        gradient = _combine(rows, tokens, factors, start, tl.minimum(stop, first_cut * RUN), d, D, E)
        for run in range(first_cut, tl.cdiv(stop, RUN)):
            gradient += tl.load(run_sums + (tl.zeros([], tl.int64) + run) * d + lane, inside, 0.0)
    if extra is not None:
        place = tl.load(extra_places + latent)
        gradient += tl.load(extra + place * d + lane, lane < tl.where(place >= 0, d, 0), 0.0)
    row = tl.load(weights + at, inside, 0.0)
    if radial is not None:
        gradient += tl.load(radial + latent) * row
    if TANGENT:
        gradient -= tl.sum(gradient * row) * row

    if MODE == STORE:
        tl.store(out + at, gradient, inside)
    elif MODE == MEASURE:
        tl.store(out + latent, tl.sum(gradient * gradient))
    else:
        # The fields of `AdamScalars`.
        step_size, one_minus_beta1, one_minus_beta2 = (
            tl.load(scalars),
            tl.load(scalars + 1),
            tl.load(scalars + 2),
        )
        root_correction, epsilon, clip = tl.load(scalars + 3), tl.load(scalars + 4), tl.load(scalars + 5)
        gradient *= clip
        exp_avg, exp_avg_sq = tl.load(exp_avgs + at, inside, 0.0), tl.load(exp_avg_sqs + at, inside, 0.0)
        exp_avg += one_minus_beta1 * (gradient - exp_avg)
        exp_avg_sq += one_minus_beta2 * (gradient * gradient - exp_avg_sq)
        row -= step_size * exp_avg / (tl.sqrt(exp_avg_sq) / root_correction + epsilon)
        if TANGENT:
            row /= tl.maximum(tl.sqrt(tl.sum(row * row)), 1e-12)
        tl.store(exp_avgs + at, exp_avg, inside)
        tl.store(exp_avg_sqs + at, exp_avg_sq, inside)
        tl.store(weights + at, row, inside)
