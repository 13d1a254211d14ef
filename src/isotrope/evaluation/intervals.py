"""Bootstrap intervals.

A metric is computed as `Draws`: entry 0 uses the data as they are, and each other entry one resample.
Draws average over probes and tasks entry by entry, so an interval survives any averaging.
"""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

RESAMPLES = 500
Draws = np.ndarray  # [1 + RESAMPLES]


class Estimate(TypedDict):
    value: float
    low: float  # the 95% interval
    high: float


def resample_weights(units: int, rng: np.random.Generator) -> np.ndarray:
    """[1 + RESAMPLES, units]: how often each unit is drawn."""
    return np.vstack([np.ones(units), rng.multinomial(units, np.full(units, 1 / units), RESAMPLES)])


def mean_of(draws: Sequence[Draws], weights: np.ndarray | None = None) -> Draws:
    """Leaves out entries that are NaN, which marks a figure that is undefined there."""
    stacked = np.stack(draws, axis=1)
    weights = np.isfinite(stacked) * (1.0 if weights is None else weights)
    return ratio((np.nan_to_num(stacked) * weights).sum(1), weights.sum(1))


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below == 0, np.nan, below)


def estimates(figures: dict[str, Draws]) -> dict[str, Estimate]:
    """Undefined figures are left out."""
    defined = {name: draws for name, draws in figures.items() if np.isfinite(draws[0])}
    return {name: _estimate(draws) for name, draws in defined.items()}


def _estimate(draws: Draws) -> Estimate:
    low, high = np.quantile(draws[np.isfinite(draws)], [0.025, 0.975])
    return Estimate(value=float(draws[0]), low=float(min(low, draws[0])), high=float(max(high, draws[0])))
