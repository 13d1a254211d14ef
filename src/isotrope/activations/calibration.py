"""Measures a model once: its norm limit, and the fastest precision that keeps its activations right."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from isotrope.activations.exclusion import Exclusion
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.mixed_precision import FLOAT32, Precision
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
    float16_suffices: bool  # whether the error stays within the limit when stored as float16


def to_float16(x: Tensor) -> tuple[Tensor, float]:
    """x as float16 times a power of two, chosen so that nothing overflows."""
    low, high = torch.aminmax(x)
    scale = 2.0 ** (math.frexp(max(-float(low), float(high)))[1] - 15)
    return (x / scale).half(), scale


def whitened_error(x: Tensor, exact: Tensor, whitener: Whitener) -> float:
    wrong = (x - exact) @ whitener.matrix.T.to(x)
    return float((wrong.norm(dim=1) / whitener.whiten(exact).norm(dim=1)).median())


def calibrate(
    hooked: HookedModel, contexts: Tensor, max_norm_ratio: float | None, ladder: Sequence[Precision] | None
) -> Calibration:
    """Finds the first precision of `ladder` that suffices. None rules out all 16-bit numbers."""
    hooked.use(FLOAT32)
    layout, special = hooked.layout, tuple(sorted(set(hooked.files.vocabulary.special)))
    rows = math.ceil(1.1 * max(SAMPLE_TOKENS, TOKENS_PER_DIMENSION * layout.columns) / contexts.shape[1])
    tokens = contexts[:rows].to(hooked.device)
    exact = hooked.read(tokens)
    exclusion = Exclusion.calibrated(layout.targets(exact), tokens, special, max_norm_ratio)
    kept, _ = exclusion.apply(exact, tokens, layout)
    exact = exact[kept]
    median = float(layout.targets(exact).norm(dim=1).median())
    if ladder is None or len(exact) < 2 * layout.columns:
        return Calibration(exclusion, median, FLOAT32.name, 0.0, float16_suffices=False)
    whitener = Whitener.pca(Moments.of([exact]))
    for precision in [*ladder, FLOAT32]:
        hooked.use(precision)
        x = exact if precision is FLOAT32 else hooked.read(tokens)[kept]
        error = whitened_error(x, exact, whitener)
        if error <= ERROR_LIMIT and x.isfinite().all():
            break
    stored, scale = to_float16(x)
    stored_error = whitened_error(stored.float() * scale, exact, whitener)
    return Calibration(exclusion, median, precision.name, error, stored_error <= ERROR_LIMIT)
