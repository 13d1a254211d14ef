"""JumpReLU: a latent fires where its pre-activation is above its own threshold
(Rajamanoharan et al., 2024b)."""

import math

import torch
from torch import Tensor, nn

from isotrope.architectures.backward import NEGLIGIBLE, StepOutput, through_decoder, to_weights
from isotrope.architectures.base import AUXK_OPTIONS, Penalised
from isotrope.architectures.batch import Batch, Latents
from isotrope.architectures.parameters import Gradients
from isotrope.architectures.registry import register
from isotrope.architectures.start import fitted_thresholds
from isotrope.recipe import Recipe
from isotrope.sae import Activation, activations


@register
class JumpReLU(Penalised):
    """The penalty is on L0. Thresholds learn from the entries within half a bandwidth of them."""

    name, label, sparsity = "jumprelu", "JumpReLU", "l0"
    cross_layer = True
    defaults = {"aux_weight": 0, "penalty_warmup_steps": 0, "encoder_coupling": 0.6}
    unused_options = "prefixes", "threshold_steps", *AUXK_OPTIONS
    per_latent, bias_powers = ("log_threshold",), {"log_threshold": 0.5}

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.log_threshold = nn.Parameter(torch.full((recipe.latents,), math.log(recipe.bandwidth)))

    def _fires(self, pre: Tensor) -> Tensor:
        """H(pre − θ), with a straight-through estimate of its derivative in θ: a rectangle."""
        threshold, bandwidth = self.log_threshold.exp(), self.recipe.bandwidth
        in_band = ((pre - threshold).abs() < bandwidth / 2) & (pre > 0)
        ramp = -threshold / bandwidth * in_band
        return (pre > threshold) + (ramp - ramp.detach())

    def activation(self, pre: Tensor) -> Tensor:
        fires = self._fires(pre)
        # A threshold that rises drops entries that are about as large as it is.
        return pre * fires.detach() + self.log_threshold.exp().detach() * (fires - fires.detach())

    def loss(self, batch: Batch, latents: Latents, x_hat: Tensor) -> Tensor:
        l0 = self._fires(batch.pre_activations).sum(1).mean()
        return batch.mse(x_hat) + self.penalty.at(batch.step) * l0

    def start(self, batch: Batch) -> None:
        self.start_at(batch, fitted_thresholds(batch, self.k / self.recipe.width))

    def start_at(self, batch: Batch, thresholds: Tensor) -> None:
        self.log_threshold.copy_(thresholds.clamp_min(1e-6).log())

    def saved(self, encoder: Tensor, b_enc: Tensor) -> tuple[Activation, Tensor, Tensor]:
        return activations.JumpRelu(self.log_threshold.exp()), encoder, b_enc

    def gradients(self, batch: Batch, out: Gradients) -> StepOutput:
        threshold, bandwidth = self.log_threshold.exp(), self.recipe.bandwidth
        floors = (threshold - bandwidth / 2).clamp_min(0)
        near = batch.kernels.above(batch.x, batch.encoder, batch.b_enc, floors)
        own_threshold, present = near.per_entry(threshold), near.values > 0
        fired, in_band = near.values > own_threshold, present & (near.values < own_threshold + bandwidth / 2)
        code = near.with_values(torch.where(fired, near.values, NEGLIGIBLE * present))
        error, d_output, d_code = through_decoder(batch, code)
        firing = to_weights(batch, out, near.with_values(near.values * fired), d_code * fired, d_output)
        d_fires = own_threshold * d_code + self.penalty.at(batch.step) / len(batch.x)
        (d_band,) = near.per_latent(d_fires * in_band)
        torch.mul(d_band, -threshold / bandwidth, out=out.small["log_threshold"])
        return StepOutput(error, d_output, firing)
