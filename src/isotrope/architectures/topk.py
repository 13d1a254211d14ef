"""TopK: each token keeps its k largest pre-activations (Gao et al., 2024)."""

from collections.abc import Hashable

from torch import Tensor

from isotrope.architectures.auxk import add_auxk_gradients, auxk_loss
from isotrope.architectures.backward import (
    StepOutput,
    backward,
)
from isotrope.architectures.base import PENALTY_OPTIONS, Architecture
from isotrope.architectures.batch import Batch, Latents
from isotrope.architectures.parameters import Gradients
from isotrope.architectures.registry import register
from isotrope.config import SaeOptions
from isotrope.errors import InputError
from isotrope.kernels import SparseCode
from isotrope.sae import Activation, activations


@register
class TopK(Architecture):
    name, label = "topk", "TopK"
    cross_layer = True
    defaults = {"encoder_coupling": 0.6}
    paper_defaults = {"initialisation": "uniform"}
    unused_options = "prefixes", "bandwidth", "threshold_steps", *PENALTY_OPTIONS

    @classmethod
    def check(cls, options: SaeOptions) -> None:
        if options.l0 and options.l0 % 1:
            raise InputError("a TopK SAE needs a whole number for --l0")

    def activation(self, pre: Tensor) -> Tensor:
        return activations.TopK(self.k)(pre)

    def encode(self, batch: Batch) -> SparseCode:
        return batch.top_k(self.k)

    def loss(self, batch: Batch, latents: Latents, x_hat: Tensor) -> Tensor:
        return batch.mse(x_hat) + auxk_loss(self.recipe, batch, latents, x_hat)

    def saved(self, encoder: Tensor, b_enc: Tensor) -> tuple[Activation, Tensor, Tensor]:
        return activations.TopK(self.k), encoder, b_enc

    def gradients(self, batch: Batch, out: Gradients) -> StepOutput:
        output = backward(batch, out, batch.kernels.top_k(batch.x, batch.encoder, batch.b_enc, self.k))
        add_auxk_gradients(self.recipe, batch, out, output)
        return output

    def graph_key(self, step: int) -> Hashable:
        return self.k
