"""The space that an SAE trains in, and the loss there."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from isotrope.activations.calibration import whitened_error
from isotrope.kernels.product import linear, packed
from isotrope.sae.batch import Loss
from isotrope.training.recipe import Recipe
from isotrope.whitening import Moments, Whitener

# Median error, after whitening, that the whitening product may add by running in 16 bits.
ROUNDING_LIMIT = 0.005


@dataclass(frozen=True, eq=False)
class Space:
    whitener: Whitener  # of a transcoder's output
    input_whitener: Whitener | None  # only a transcoder has one
    loss_unit: float  # the squared error that counts as a loss of 1
    rounds_well: bool = False  # whether whitening may run in bfloat16

    @classmethod
    def fit(cls, recipe: Recipe, moments: Moments, sample: Tensor) -> Self:
        sides = [slice(recipe.d_in), slice(recipe.d_in, None)] if recipe.transcode else [slice(None)]
        parts = [moments.of_columns(side) for side in sides]
        *inputs, whitener = whiteners = [_whitener(recipe, part) for part in parts]
        rounds_well = all(map(_rounds_well, whiteners, parts, (sample[:, side].cpu() for side in sides)))
        unit = parts[-1].mean_square if recipe.paper else parts[-1].variance
        if power := 2 * recipe.whitening.loss_whitening:
            unit = float((whitener.variances * whitener.gains**power).sum())
        return cls(whitener, inputs[0] if inputs else None, unit, rounds_well)

    @property
    def whiteners(self) -> list[Whitener]:
        """In the order of a row's columns."""
        return [each for each in (self.input_whitener, self.whitener) if each]

    def loss(self, device: torch.device, whitening: float = 0.0) -> Loss:
        weights, basis = self.whitener.loss_weights(whitening) / self.loss_unit, self.whitener.basis
        return Loss((basis.T * weights @ basis if self.whitener.symmetric else weights).float().to(device))


def _whitener(recipe: Recipe, moments: Moments) -> Whitener:
    plan = recipe.whitening
    if recipe.paper and not recipe.whiten:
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
    from isotrope.kernels.fixed_point import typical_error

    variances = whitener.variances[whitener.gains > 0]
    spread = float(variances.mean() * variances.reciprocal().mean())
    return typical_error(len(whitener.mean)) * spread**0.5 < ROUNDING_LIMIT


class Transform:
    """`Whitener.whiten` for each side of a row, made ready for one device."""

    def __init__(self, space: Space, device: torch.device, dtype: torch.dtype) -> None:
        safe = all(map(_quantises_well, space.whiteners)) if dtype == torch.int16 else space.rounds_well
        dtype = dtype if safe else torch.float32
        self._sides = []
        for whitener in space.whiteners:
            rotates = not torch.equal(whitener.basis, torch.eye(len(whitener.basis), dtype=torch.float64))
            matrix = packed(whitener.matrix.float().to(device), dtype) if rotates else None
            self._sides.append((whitener.mean.float().to(device), whitener.gains.float().to(device), matrix))

    def __call__(self, rows: Tensor) -> Tensor:
        columns = rows.split([len(mean) for mean, *_ in self._sides], 1)
        parts = [
            (x - mean).mul_(gains) if matrix is None else linear(x - mean, matrix).float()
            for x, (mean, gains, matrix) in zip(columns, self._sides, strict=True)
        ]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]
