"""The whitened space that an SAE trains in, and the loss there."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Self

import torch
from torch import Tensor

from isotrope.activations.calibration import whitened_error
from isotrope.architectures.batch import SquaredError
from isotrope.kernels.matmul import linear, packed
from isotrope.layout import Layout, Span
from isotrope.recipe import WhiteningPlan
from isotrope.whitening import Moments, RowWhitener, Whitener, side_by_side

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
        moments: dict[Span, Moments],
        sample: Tensor,
        kept: dict[Span, Whitener] | None = None,
    ) -> Self:
        """`kept` are whiteners to use as they are."""
        whiteners = kept or _whiteners(plan, layout, moments)
        rounds_well = all(
            _rounds_well(whiteners[span], moments[span], sample[:, span.columns].cpu()) for span in moments
        )
        loss_unit = sum(_loss_unit(plan, whiteners[span], moments[span]) for span in layout.predicts)
        return cls(layout, whiteners, loss_unit, rounds_well)

    @cached_property
    def whitener(self) -> RowWhitener:
        """Of all that is predicted."""
        return side_by_side(self.whiteners[span] for span in self.layout.predicts)

    @cached_property
    def input_whitener(self) -> RowWhitener | None:
        """Of all that is read, where that is something else."""
        inputs = (self.whiteners[span] for span in self.layout.reads)
        return side_by_side(inputs) if self.layout.transcodes else None

    def squared_error(self, device: torch.device, loss_whitening: float = 0.0) -> SquaredError:
        """Each span counts alike, or the layers with the largest activations would decide alone."""
        parts, weights = self.whitener.parts, []
        variances = [_variance(each, loss_whitening) for each in parts]
        for whitener, variance in zip(parts, variances, strict=True):
            own = whitener.loss_weights(loss_whitening) / self.loss_unit * (fmean(variances) / variance)
            weights.append(whitener.basis.T * own @ whitener.basis if whitener.symmetric else own)
        joined = torch.block_diag(*weights) if parts[0].symmetric else torch.cat(weights)
        return SquaredError(joined.float().to(device))


def span_moments(layout: Layout, batches: Sequence[Tensor]) -> dict[Span, Moments]:
    return {span: Moments.of(x[:, span.columns] for x in batches) for span in layout.spans}


def _variance(whitener: Whitener, loss_whitening: float) -> float:
    """In the space where the loss is taken."""
    return float((whitener.variances * whitener.gains ** (2 * loss_whitening)).sum())


def _whiteners(plan: WhiteningPlan, layout: Layout, moments: dict[Span, Moments]) -> dict[Span, Whitener]:
    if not layout.shares_whitener:
        return {span: _whitener(plan, own) for span, own in moments.items()}
    shared = _whitener(plan, Moments.pooled(list(moments.values())))
    # Each keeps its mean, or every latent would carry some of the shift between the models.
    return {
        span: copy.deepcopy(replace(shared, mean=own.mean.cpu()) if plan.centres else shared)
        for span, own in moments.items()
    }


def _loss_unit(plan: WhiteningPlan, whitener: Whitener, moments: Moments) -> float:
    if plan.loss_whitening:
        return _variance(whitener, plan.loss_whitening)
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
        z = rows.new_empty(rows.shape, dtype=torch.float32)
        for span, mean, gains, matrix in self._spans:
            centred = rows[:, span.columns] - mean
            z[:, span.columns] = centred.mul_(gains) if matrix is None else linear(centred, matrix)
        return z


class Rewhiten:
    """As `Whiten`, for rows that `before` has whitened. Those are fit for a product in 16 bits."""

    def __init__(
        self, space: WhitenedSpace, before: RowWhitener, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._spans = []
        for span, earlier in zip(space.layout.spans, before.parts, strict=True):
            own = space.whiteners[span]
            matrix = packed((own.matrix @ earlier.inverse).float().to(device), dtype)
            self._spans.append((span, matrix, own.whiten(earlier.mean).float().to(device)))

    def __call__(self, rows: Tensor) -> Tensor:
        z = rows.new_empty(rows.shape)
        for span, matrix, shift in self._spans:
            z[:, span.columns] = linear(rows[:, span.columns].contiguous(), matrix)
            z[:, span.columns].add_(shift)
        return z
