"""Measures a model once: its norm limit, and the fastest precision that keeps its activations right."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from isotrope.activations.exclusion import Exclusion
from isotrope.activations.mixed_precision import FLOAT32, Precision
from isotrope.activations.tap import Tap
from isotrope.whitening import Moments, Whitener

# The promise is 3%. The rest is a margin for text unlike the sample.
ERROR_LIMIT = 0.027
SAMPLE_TOKENS = 4096
# With fewer tokens per dimension, the sample's whitener is too rough to judge by.
TOKENS_PER_DIMENSION = 4


@dataclass(frozen=True)
class Calibration:
    exclusion: Exclusion
    median_norm: float
    precision: str
    error: float  # median, after whitening, against float32
    halves_suffice: bool  # whether the error stays within the limit when stored as float16


def to_halves(x: Tensor) -> tuple[Tensor, float]:
    """x as float16 times a power of two, chosen so that nothing overflows."""
    low, high = torch.aminmax(x)
    scale = 2.0 ** (math.frexp(max(-float(low), float(high)))[1] - 15)
    return (x / scale).half(), scale


def whitened_error(x: Tensor, exact: Tensor, whitener: Whitener) -> float:
    wrong = (x - exact) @ whitener.matrix.T.to(x)
    return float((wrong.norm(dim=1) / whitener.whiten(exact).norm(dim=1)).median())


def calibrate(
    tap: Tap, contexts: Tensor, max_norm_ratio: float | None, ladder: Sequence[Precision] | None
) -> Calibration:
    """Leaves the tap in the first precision of `ladder` that suffices. None rules out all 16-bit numbers."""
    tap.use(FLOAT32)
    d = tap.read(contexts[:1, :2]).shape[-1]
    rows = math.ceil(1.1 * max(SAMPLE_TOKENS, TOKENS_PER_DIMENSION * d) / contexts.shape[1])
    tokens = contexts[:rows].to(tap.device)
    exact = tap.read(tokens)
    exclusion = Exclusion.calibrated(
        exact, tokens, tuple(sorted(set(tap.vocabulary.special))), max_norm_ratio, tap.input_columns
    )
    kept, _ = exclusion.apply(exact, tokens)
    exact = exact[kept]
    median = float(exact[:, tap.input_columns :].norm(dim=1).median())
    if ladder is None or len(exact) < 2 * d:
        return Calibration(exclusion, median, FLOAT32.name, 0.0, halves_suffice=False)
    whitener = Whitener.pca(Moments.of([exact]))
    for precision in [*ladder, FLOAT32]:
        tap.use(precision)
        x = exact if precision is FLOAT32 else tap.read(tokens)[kept]
        error = whitened_error(x, exact, whitener)
        if error <= ERROR_LIMIT and x.isfinite().all():
            break
    halves, scale = to_halves(x)
    stored_error = whitened_error(halves.float() * scale, exact, whitener)
    return Calibration(exclusion, median, precision.name, error, stored_error <= ERROR_LIMIT)
