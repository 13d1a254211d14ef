"""Sparsity and feature recovery over all dictionaries W(θ₀, θ₁), with and without whitening.

Points are rows, and y = z·A, so the rows of A and W are features and the sources are y·W⁻¹.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

SINGULAR = 1e-9
# Features of a random dictionary are at least this far apart, in radians.
SEPARATION = np.pi / 12


def unit(angles: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(angles), np.sin(angles)], axis=-1)


def sparse_sources(points: int) -> np.ndarray:
    """B.1: a grid over [−1, 1]², turned by 45° and cubed, which draws its points towards the axes."""
    line = np.linspace(-1, 1, round(points**0.5))
    grid = np.stack(np.meshgrid(line, line), axis=-1).reshape(-1, 2)
    sources = (grid @ unit(np.array([np.pi / 4, 3 * np.pi / 4]))) ** 3
    return sources / sources.std()


def random_dictionary(rng: np.random.Generator) -> np.ndarray:
    """Gaussian, shifted by the identity."""
    while True:
        dictionary = rng.normal(size=(2, 2)) + np.eye(2)
        if abs(np.linalg.det(dictionary)) > np.sin(SEPARATION) * np.linalg.norm(dictionary, axis=1).prod():
            return dictionary


@dataclass(frozen=True)
class Mixture:
    points: np.ndarray  # [n, 2]
    dictionary: np.ndarray  # [2, 2]

    @classmethod
    def of(cls, sources: np.ndarray, dictionary: np.ndarray) -> Self:
        scale = (sources @ dictionary).std()
        return cls(sources @ dictionary / scale, dictionary / scale)

    def whitened(self) -> Self:
        """By ZCA, as in B.1. Both versions have mean square 1."""
        variances, axes = np.linalg.eigh(self.points.T @ self.points / len(self.points))
        matrix = axes / np.sqrt(variances) @ axes.T
        return type(self)(self.points @ matrix, self.dictionary @ matrix)

    @property
    def true_angles(self) -> np.ndarray:
        return np.arctan2(self.dictionary[:, 1], self.dictionary[:, 0])

    @cached_property
    def _running_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """The points folded into a half-plane and sorted by angle: their angles, and their running sums."""
        folded = np.arctan2(self.points[:, 1], self.points[:, 0]) % np.pi
        order = np.argsort(folded)
        points = unit(folded[order]) * np.hypot(*self.points[order].T)[:, None]
        return folded[order], np.cumsum(np.r_[[[0, 0]], points], axis=0)

    def spread(self, angles: np.ndarray) -> np.ndarray:
        """The points' mean distance from the line at each angle. Those on either side are one sorted run."""
        (folded, sums), angles = self._running_sums, angles % np.pi
        signed = sums[-1] - 2 * sums[np.searchsorted(folded, angles)]
        return (signed[..., 1] * np.cos(angles) - signed[..., 0] * np.sin(angles)) / len(folded)

    def sparsity(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Equation 12. |y·W⁻¹|₁ is the sum of y's distances from the two features' lines, over |det W|.

        At a singular dictionary the codes grow without bound, so the sparsity is 0.
        """
        determinant = np.abs(np.sin(second - first))
        return np.where(determinant < SINGULAR, 0, determinant) / (self.spread(first) + self.spread(second))

    def recovery(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Equations 13 to 15, with unit features."""
        a, b = self.true_angles
        straight = np.abs(np.cos(first - a)) + np.abs(np.cos(second - b))
        return np.maximum(straight, np.abs(np.cos(first - b)) + np.abs(np.cos(second - a))) / 2


@dataclass(frozen=True)
class Landscape:
    sparsity: np.ndarray  # [angles, angles]
    recovery: np.ndarray

    @classmethod
    def of(cls, mixture: Mixture, angles: int, period: float = 2 * np.pi) -> Self:
        grid = np.arange(angles) * (period / angles)
        return cls(mixture.sparsity(grid[:, None], grid), mixture.recovery(grid[:, None], grid))
