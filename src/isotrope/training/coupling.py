"""The encoder moves along with the decoder, so that what one learns of a latent the other need not."""

import torch
from torch import Tensor

from isotrope.architectures.parameters import Weights
from isotrope.recipe import Recipe
from isotrope.whitening import RowWhitener

# Each time takes several passes over both matrices, and doing it every step trains no better.
EVERY = 8


def encoder_gains(variances: Tensor) -> Tensor:
    """For each column of an encoder. Without them, strong directions make all latents respond alike."""
    return (variances / variances.mean() + 0.01).rsqrt()


class Coupling:
    """encoder += coupling · gains · Δdecoder. This adds to the encoder's own steps and ties nothing."""

    def __init__(self, weights: Weights, recipe: Recipe, whitener: RowWhitener) -> None:
        self._weights, self._first_step = weights, recipe.first_step
        gains = encoder_gains(torch.cat([each.column_variances for each in whitener.parts]))
        gains *= torch.cat([each.matrix.any(1) for each in whitener.parts])
        self._gains = (recipe.encoder_coupling * gains / gains.square().mean().sqrt()).to(weights.decoder)
        self.decoder = weights.decoder.clone()  # as it was when the encoder last followed it

    def before_step(self, step: int) -> None:
        if (step - self._first_step) % EVERY:
            return
        if step > self._first_step:
            self._weights.encoder.addcmul_(self.decoder.sub_(self._weights.decoder), self._gains, value=-1)
        self.decoder.copy_(self._weights.decoder)
