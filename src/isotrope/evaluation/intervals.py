"""Bootstrap intervals.

A metric is computed as `Draws`: entry 0 uses the data as they are, and each other entry one resample.
Draws average over probes and tasks entry by entry, so an interval survives any averaging.
"""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from scipy import stats

RESAMPLES = 500
# Documents are resampled in this many groups, by their keys. It is prime, as keys are multiples of 4.
UNITS = 251
# With fewer, intervals cover too seldom, however they are widened (benchmarks/intervals.py).
FEWEST_UNITS = 50
# A few documents hold much of the loss, and a sample that lacks them also understates the spread.
HEAVY_TAILS = 1.15
Draws = np.ndarray  # [1 + RESAMPLES]
# Between the name of a figure and the layer or model that it is of, as in "l0/layer 3".
OF_PART = "/"


class Estimate(TypedDict):
    value: float
    low: float | None  # the 95% interval, unless there are too few units for one
    high: float | None


def resample_weights(units: int, rng: np.random.Generator) -> np.ndarray:
    """[1 + RESAMPLES, units]: how often each unit is drawn."""
    return np.vstack([np.ones(units), rng.multinomial(units, np.full(units, 1 / units), RESAMPLES)])


def without_interval(draws: Draws) -> Draws:
    return np.r_[draws[0], np.full(RESAMPLES, np.nan)]


def widening(units: float) -> float:
    """Resampling a few units understates their spread. This factor makes it that of Student's t."""
    return float(stats.t.ppf(0.975, units - 1) / stats.norm.ppf(0.975) * np.sqrt(units / (units - 1)))


def for_units(figures: dict[str, Draws], sizes: np.ndarray) -> dict[str, Draws]:
    """The draws as units of these sizes allow: widened, or without an interval."""
    units = sizes.sum() ** 2 / (sizes**2).sum()  # as many of equal size would tell as much
    if units < FEWEST_UNITS:
        return {name: without_interval(draws) for name, draws in figures.items()}
    factor = HEAVY_TAILS * widening(units)
    return {name: draws[0] + factor * (draws - draws[0]) for name, draws in figures.items()}


def mean_of(draws: Sequence[Draws], weights: np.ndarray | None = None) -> Draws:
    """Leaves out entries that are NaN, which marks a figure that is undefined there."""
    stacked = np.stack(draws, axis=1)
    weights = np.isfinite(stacked) * (1.0 if weights is None else weights)
    mean = ratio((np.nan_to_num(stacked) * weights).sum(1), weights.sum(1))
    lacks_interval = np.isfinite(stacked[0]) & np.isnan(stacked[1:]).all(0)
    return without_interval(mean) if lacks_interval.any() else mean


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below == 0, np.nan, below)


def estimates(figures: dict[str, Draws]) -> dict[str, Estimate]:
    """Undefined figures are left out."""
    defined = {name: draws for name, draws in figures.items() if np.isfinite(draws[0])}
    return {name: _estimate(draws) for name, draws in defined.items()}


def _estimate(draws: Draws) -> Estimate:
    if np.isnan(draws[1:]).all():
        return Estimate(value=float(draws[0]), low=None, high=None)
    low, high = np.quantile(draws[np.isfinite(draws)], [0.025, 0.975])
    return Estimate(value=float(draws[0]), low=float(min(low, draws[0])), high=float(max(high, draws[0])))
