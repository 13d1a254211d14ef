"""ReLU, with an L1 penalty weighted by the decoder's row norms."""

from typing import Any

from torch import Tensor

from isotrope.architectures.backward import (
    StepOutput,
    backward,
)
from isotrope.architectures.base import AUXK_OPTIONS, Penalised
from isotrope.architectures.batch import Batch
from isotrope.architectures.parameters import Gradients
from isotrope.architectures.registry import register
from isotrope.architectures.start import quantiles, scale_to_fit
from isotrope.sae import Activation, activations

# The code starts this many times denser than it should end.
DENSER = 2


@register
class ReLU(Penalised):
    name, label = "relu", "ReLU"
    paper_defaults = {"initialisation": "gaussian", "decoder_norm": "free"}
    unused_options = "prefixes", "bandwidth", "threshold_steps", *AUXK_OPTIONS

    def activation(self, pre: Tensor) -> Tensor:
        return pre.relu()

    def loss(self, batch: Batch, latents: Any, x_hat: Tensor) -> Tensor:
        l1 = (latents.abs() * batch.decoder.norm(dim=1)).sum(1).mean()
        return batch.mse(x_hat) + self.penalty.at(batch.step) * l1

    def start(self, batch: Batch) -> None:
        batch.b_enc.copy_(-quantiles(batch, DENSER * self.k / self.recipe.width))
        scale_to_fit(batch, batch.above(0))

    def saved(self, encoder: Tensor, b_enc: Tensor) -> tuple[Activation, Tensor, Tensor]:
        return activations.Relu(), encoder, b_enc

    def gradients(self, batch: Batch, out: Gradients) -> StepOutput:
        weight, norms = self.penalty.at(batch.step), batch.decoder.norm(dim=1)
        code = batch.kernels.positive(batch.x, batch.encoder, batch.b_enc)
        output = backward(batch, out, code, cost=weight * norms)
        if not self.recipe.unit_decoder:
            out.decoder.radial = weight / len(batch.x) * output.firing.activation_sum / norms.clamp_min(1e-12)
        return output
