"""Gated: one projection decides whether a latent fires and, rescaled, how much
(Rajamanoharan et al., 2024a)."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from isotrope.architectures.backward import (
    NEGLIGIBLE,
    StepOutput,
    through_decoder,
    to_weights,
)
from isotrope.architectures.base import AUXK_OPTIONS, Penalised
from isotrope.architectures.batch import Batch, Latents
from isotrope.architectures.parameters import Gradients
from isotrope.architectures.registry import register
from isotrope.architectures.start import fitted_thresholds
from isotrope.recipe import Recipe
from isotrope.sae import Activation, activations


@register
class Gated(Penalised):
    """b_enc is the gate's bias. The gate bears the L1 penalty, and reconstructs through a frozen decoder."""

    name, label = "gated", "Gated"
    unused_options = "prefixes", "bandwidth", "threshold_steps", *AUXK_OPTIONS
    per_latent, bias_powers = ("b_mag", "r_mag"), {"b_mag": 1, "r_mag": 0.5}

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.b_mag = nn.Parameter(torch.zeros(recipe.width))
        self.r_mag = nn.Parameter(torch.zeros(recipe.width))

    def encode(self, batch: Batch) -> Tensor:
        gate = batch.pre_activations
        magnitude = (gate - batch.b_enc) * self.r_mag.exp() + self.b_mag
        return (gate > 0) * magnitude.relu()

    def loss(self, batch: Batch, latents: Latents, x_hat: Tensor) -> Tensor:
        gate = batch.pre_activations.relu()
        frozen = batch.squared_error(gate @ batch.decoder.detach() - batch.target.detach())
        return batch.mse(x_hat) + self.penalty.at(batch.step) * gate.sum(1).mean() + frozen

    def start(self, batch: Batch) -> None:
        self.start_at(batch, fitted_thresholds(batch, self.k / self.recipe.width))

    def start_at(self, batch: Batch, thresholds: Tensor) -> None:
        self.b_mag.copy_(batch.b_enc)
        batch.b_enc.sub_(thresholds)

    def saved(self, encoder: Tensor, b_enc: Tensor) -> tuple[Activation, Tensor, Tensor]:
        activation, W_enc, b_mag = activations.gated_as_jumprelu(encoder.T, b_enc, self.b_mag, self.r_mag)
        return activation, W_enc.T, b_mag

    def gradients(self, batch: Batch, out: Gradients) -> StepOutput:
        gate = batch.kernels.positive(batch.x, batch.encoder, batch.b_enc)
        scale, is_open = gate.per_entry(self.r_mag.exp()), gate.values > 0
        scaled = scale * (gate.values - gate.per_entry(batch.b_enc))
        magnitude = scaled + gate.per_entry(self.b_mag)
        code, fired = gate.with_values(magnitude.clamp_min(NEGLIGIBLE) * is_open), is_open & (magnitude > 0)
        error, d_output, d_code = through_decoder(batch, code)
        d_magnitude = d_code * fired
        cost = self.penalty.at(batch.step).expand_as(batch.b_enc)
        *_, d_gate = through_decoder(replace(batch, downstream=None), gate, cost=cost)

        count, *sums = gate.per_latent(fired.float(), d_gate, d_magnitude, d_magnitude * scaled)
        firing = to_weights(batch, out, code, d_gate + scale * d_magnitude, d_output)
        for name, total in zip(("b_enc", "b_mag", "r_mag"), sums, strict=True):
            out.small[name].copy_(total)
        d_projection = torch.addcmul(out.b_enc, out.small["b_mag"], self.r_mag.exp())
        return StepOutput(error, d_output, firing._replace(count=count), d_projection)
