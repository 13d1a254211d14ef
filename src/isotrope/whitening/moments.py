"""Mean and covariance, streamed in float64."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass
class Moments:
    count: int
    mean: Tensor  # [d]
    scatter: Tensor  # [d, d] sum of the centred rows' outer products

    @classmethod
    def of(cls, batches: Iterable[Tensor]) -> Self:
        total = None
        for batch in batches:
            # Apple's GPUs have no float64.
            x = (batch.cpu() if batch.is_mps else batch).double()
            mean = x.mean(0)
            centred = x - mean
            part = cls(len(x), mean, centred.T @ centred)
            total = part if total is None else total + part
        if total is None:
            raise ValueError("moments need at least one batch")
        return total

    def cpu(self) -> Self:
        return type(self)(self.count, self.mean.cpu(), self.scatter.cpu())

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        """Their mean covariance, each about its own mean."""
        means, scatters = (
            torch.stack([getattr(each, name) for each in parts]) for name in ("mean", "scatter")
        )
        return cls(parts[0].count, means.mean(0), scatters.mean(0))

    def __add__(self, other: Self) -> Self:
        """Merging centred sums loses no digits to a large mean."""
        count = self.count + other.count
        gap = other.mean - self.mean
        between = torch.outer(gap, gap) * (self.count * other.count / count)
        return type(self)(
            count, self.mean + gap * (other.count / count), self.scatter + other.scatter + between
        )

    @property
    def covariance(self) -> Tensor:
        """Equations 6 and 7 of the paper."""
        return self.scatter / (self.count - 1)

    @property
    def variance(self) -> float:
        """Mean ‖x − μ‖²."""
        return float(self.covariance.trace())

    @property
    def mean_square(self) -> float:
        """Mean ‖x‖²."""
        return float(self.scatter.trace() / self.count + self.mean.square().sum())
