"""The whitened space that an SAE trains in, and the loss there."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from isotrope.activations.calibration import whitened_error
from isotrope.architectures.batch import SquaredError
from isotrope.kernels.matmul import linear, packed
from isotrope.layout import Layout, Span
from isotrope.recipe import WhiteningPlan
from isotrope.whitening import Moments, Whitener

# Median error, after whitening, that the whitening product may add by running in 16 bits.
ROUNDING_LIMIT = 0.005


@dataclass(frozen=True, eq=False)
class WhitenedSpace:
    layout: Layout
    whiteners: dict[Span, Whitener]
    loss_unit: float  # the squared error that counts as a loss of 1
    rounds_well: bool = False  # whether whitening may run in bfloat16

    @classmethod
    def fit(
        cls,
        plan: WhiteningPlan,
        layout: Layout,
        moments: Moments,
        sample: Tensor,
        kept: dict[Span, Whitener] | None = None,
    ) -> Self:
        """`kept` are whiteners to use as they are."""
        parts = {span: moments.of_columns(span.columns) for span in layout.spans}
        whiteners = kept or {span: _whitener(plan, part) for span, part in parts.items()}
        rounds_well = all(
            _rounds_well(whiteners[span], parts[span], sample[:, span.columns].cpu()) for span in parts
        )
        loss_unit = sum(_loss_unit(plan, whiteners[span], parts[span]) for span in layout.predicts)
        return cls(layout, whiteners, loss_unit, rounds_well)

    @cached_property
    def whitener(self) -> Whitener:
        """Of all that is predicted."""
        return Whitener.side_by_side([self.whiteners[span] for span in self.layout.predicts])

    @cached_property
    def input_whitener(self) -> Whitener | None:
        """Of all that is read, where that is something else."""
        inputs = [self.whiteners[span] for span in self.layout.reads]
        return Whitener.side_by_side(inputs) if self.layout.transcodes else None

    def squared_error(self, device: torch.device, loss_whitening: float = 0.0) -> SquaredError:
        weights = self.whitener.loss_weights(loss_whitening) / self.loss_unit
        if self.whitener.symmetric:
            weights = self.whitener.basis.T * weights @ self.whitener.basis
        return SquaredError(weights.float().to(device))


def _loss_unit(plan: WhiteningPlan, whitener: Whitener, moments: Moments) -> float:
    if plan.loss_whitening:
        return float((whitener.variances * whitener.gains ** (2 * plan.loss_whitening)).sum())
    return moments.variance if plan.loss_unit == "variance" else moments.mean_square


def _whitener(plan: WhiteningPlan, moments: Moments) -> Whitener:
    if not plan.centres:
        return Whitener.identity(moments).scaled(moments.mean_square**-0.5)
    # Strength 0 changes neither the SAE nor its loss, but Adam works better along the principal axes.
    whitener = replace(Whitener.pca(moments, plan.strength, plan.denoise), symmetric=plan.symmetric)
    if plan.strength == 1 and not plan.denoise:
        return whitener
    # The same mean squared norm as full whitening gives, so that one recipe suits the whole family.
    return whitener.scaled((len(whitener.mean) / whitener.whitened_variance) ** 0.5)


def _rounds_well(whitener: Whitener, moments: Moments, exact: Tensor) -> bool:
    rounded = (exact - whitener.mean.float()).bfloat16().float() @ whitener.matrix.bfloat16().float().T
    return (
        whitened_error(whitener.dewhiten(rounded.double()), exact.double(), Whitener.pca(moments))
        < ROUNDING_LIMIT
    )


def _quantises_well(whitener: Whitener) -> bool:
    """Fixed point adds the same noise in every direction, so the weak ones decide."""
    from isotrope.kernels.cpu.fixed_point import typical_error

    variances = whitener.variances[whitener.gains > 0]
    spread = float(variances.mean() * variances.reciprocal().mean())
    return typical_error(len(whitener.mean)) * spread**0.5 < ROUNDING_LIMIT


class Whiten:
    """`Whitener.whiten` for each span of a row, made ready for one device."""

    def __init__(self, space: WhitenedSpace, device: torch.device, dtype: torch.dtype) -> None:
        safe = (
            all(map(_quantises_well, space.whiteners.values())) if dtype == torch.int16 else space.rounds_well
        )
        dtype = dtype if safe else torch.float32
        self._spans = []
        for span in space.layout.spans:
            whitener = space.whiteners[span]
            rotates = not torch.equal(whitener.basis, torch.eye(len(whitener.basis), dtype=torch.float64))
            matrix = packed(whitener.matrix.float().to(device), dtype) if rotates else None
            self._spans.append(
                (span, whitener.mean.float().to(device), whitener.gains.float().to(device), matrix)
            )

    def __call__(self, rows: Tensor) -> Tensor:
        parts = []
        for span, mean, gains, matrix in self._spans:
            centred = rows[:, span.columns] - mean
            parts.append(centred.mul_(gains) if matrix is None else linear(centred, matrix).float())
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


class Rewhiten:
    """As `Whiten`, for rows that `before` has whitened. Those are fit for a product in 16 bits."""

    def __init__(
        self, space: WhitenedSpace, before: Whitener, device: torch.device, dtype: torch.dtype
    ) -> None:
        own = Whitener.side_by_side([space.whiteners[span] for span in space.layout.spans])
        self._matrix = packed((own.matrix @ before.inverse).float().to(device), dtype)
        self._shift = own.whiten(before.mean).float().to(device)

    def __call__(self, rows: Tensor) -> Tensor:
        return linear(rows, self._matrix).float().add_(self._shift)
