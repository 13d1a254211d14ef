"""The space that an SAE trains in, and the loss there."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from isotrope.activations.calibration import whitened_error
from isotrope.kernels.product import linear, packed
from isotrope.training.recipe import Recipe
from isotrope.whitening import Moments, Whitener

# Median error, after whitening, that the whitening product may add by running in 16 bits.
ROUNDING_LIMIT = 0.005


@dataclass(frozen=True, eq=False)
class Space:
    whitener: Whitener
    loss_unit: float  # the raw squared error that counts as a loss of 1
    rounds_well: bool = False  # whether whitening may run in bfloat16

    @classmethod
    def fit(cls, recipe: Recipe, moments: Moments, sample: Tensor) -> Self:
        pca = Whitener.pca(moments)
        if recipe.whiten:
            whitener = pca
        elif recipe.paper:
            whitener = Whitener.identity(moments).scaled(moments.mean_square**-0.5)
        else:
            # A rotation changes neither the SAE nor its loss, but Adam works better along the principal axes.
            whitener = Whitener.pca(moments, strength=0).scaled((len(pca.mean) / moments.variance) ** 0.5)
        exact = sample.cpu()
        rounded = (exact - whitener.mean.float()).bfloat16().float() @ whitener.matrix.bfloat16().float().T
        rounds_well = (
            whitened_error(whitener.dewhiten(rounded.double()), exact.double(), pca) < ROUNDING_LIMIT
        )
        return cls(whitener, moments.mean_square if recipe.paper else moments.variance, rounds_well)

    def loss_weights(self) -> Tensor:
        return (self.whitener.raw_loss_weights() / self.loss_unit).float()


class Transform:
    """`Whitener.whiten`, made ready for one device."""

    def __init__(self, space: Space, device: torch.device, dtype: torch.dtype) -> None:
        whitener = space.whitener
        self._dtype = dtype if space.rounds_well else torch.float32
        self._mean, self._gains = whitener.mean.float().to(device), whitener.gains.float().to(device)
        rotates = not torch.equal(whitener.basis, torch.eye(len(whitener.basis), dtype=torch.float64))
        self._matrix = packed(whitener.matrix.float().to(device), self._dtype) if rotates else None

    def __call__(self, x: Tensor) -> Tensor:
        centred = x - self._mean
        if self._matrix is None:
            return centred.mul_(self._gains)
        return linear(centred.to(self._dtype), self._matrix).float()
