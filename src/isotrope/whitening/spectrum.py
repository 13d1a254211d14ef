"""How ill-conditioned activations are, and how well whiteners fitted on few of them do on others."""

import itertools
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from isotrope.whitening.moments import Moments
from isotrope.whitening.whitener import Whitener


@dataclass(frozen=True)
class Spectrum:
    variances: list[float]  # along the principal axes, largest first
    condition_number: float  # over the directions that a whitener keeps
    effective_rank: float  # the exponential of the entropy of the variances' shares
    tokens: list[int]  # that each whitener was fitted on
    # Of held-out activations after each whitener. A perfect one gives 0 and 1, but for sampling noise.
    held_out_error: list[float]  # root mean square of the eigenvalues less 1
    held_out_condition_number: list[float]

    @classmethod
    def of(cls, nested: list[Moments], held_out: Moments) -> Self:
        """`nested` are the moments of ever larger samples."""
        whiteners = [Whitener.pca(moments) for moments in nested]
        matrices = (each.matrix[each.gains > 0] for each in whiteners)
        whitened = [torch.linalg.eigvalsh(W @ held_out.covariance.cpu() @ W.T) for W in matrices]
        variances = whiteners[-1].variances
        return cls(
            variances.tolist(),
            _condition_number(variances[whiteners[-1].gains > 0]),
            float(torch.special.entr(variances / variances.sum()).sum().exp()),
            [moments.count for moments in nested],
            [float((each - 1).square().mean().sqrt()) for each in whitened],
            list(map(_condition_number, whitened)),
        )


def _condition_number(eigenvalues: Tensor) -> float:
    return float(eigenvalues.max() / eigenvalues.min().clamp_min(1e-12 * eigenvalues.max()))


class NestedSamples:
    """Moments of all rows, of a random half of them, of a half of that, and so on down to about 4·d rows."""

    def __init__(self, tokens: int, d: int, seed: int) -> None:
        self.halvings, self.seen = max((tokens // (4 * d)).bit_length() - 1, 0), 0
        self._parts: dict[int, Moments] = {}
        self._generator = torch.Generator().manual_seed(seed)

    def add(self, x: Tensor) -> None:
        survived = torch.rand(len(x), generator=self._generator).log2().neg().clamp_max(self.halvings).int()
        for depth in survived.unique().tolist():
            part = Moments.of([x[(survived == depth).to(x.device)]]).cpu()
            self._parts[depth] = self._parts[depth] + part if depth in self._parts else part
        self.seen += len(x)

    def moments(self) -> list[Moments]:
        """Smallest first, without those too small for a whitener."""
        nested = itertools.accumulate(self._parts[depth] for depth in sorted(self._parts, reverse=True))
        return [each for each in nested if each.count >= 2 * len(each.mean)]
