"""BatchTopK: a batch keeps its k·tokens largest pre-activations (Bussmann et al., 2024)."""

from collections.abc import Hashable
from typing import ClassVar

import torch
from torch import Tensor

from isotrope.architectures.auxk import add_auxk_gradients, auxk_loss
from isotrope.architectures.backward import StepOutput, backward
from isotrope.architectures.base import PENALTY_OPTIONS, Architecture
from isotrope.architectures.batch import Batch, Latents
from isotrope.architectures.parameters import Gradients
from isotrope.architectures.registry import register
from isotrope.architectures.start import fitted_thresholds
from isotrope.kernels.sharded import Code
from isotrope.recipe import Recipe
from isotrope.sae import Activation, activations


@register
class BatchTopK(Architecture):
    """It is saved as a JumpReLU SAE, whose threshold is a running mean of the batches' cutoffs."""

    name, label = "batchtopk", "BatchTopK"
    cross_layer = True
    defaults = {"encoder_coupling": 0.6}
    unused_options: ClassVar[tuple[str, ...]] = "prefixes", "bandwidth", *PENALTY_OPTIONS
    cutoff: Tensor  # the least value that the last batch kept
    threshold: Tensor

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.register_buffer("cutoff", torch.zeros(()))
        self.register_buffer("threshold", torch.zeros(()))

    def _kept(self, tokens: int) -> int:
        return max(round((self.recipe.l0 or self.k) * self.recipe.layers * tokens), 1)

    def activation(self, pre: Tensor) -> Tensor:
        if not self.training:
            return pre * (pre > self.threshold)
        values, places = pre.relu().flatten().topk(self._kept(len(pre)), sorted=False)
        self.cutoff.copy_(values.detach().min())
        return pre.new_zeros(pre.numel()).scatter(0, places, values).view_as(pre)

    def loss(self, batch: Batch, latents: Latents, x_hat: Tensor) -> Tensor:
        return batch.mse(x_hat) + auxk_loss(self.recipe, batch, latents, x_hat)

    def start(self, batch: Batch) -> None:
        self.start_at(batch, fitted_thresholds(batch, self.k / self.recipe.width))

    def start_at(self, batch: Batch, thresholds: Tensor) -> None:
        self.cutoff.copy_(batch.kernels.total(thresholds.sum()) / self.recipe.latents)

    def after_step(self, step: int, l0: Tensor) -> None:
        self.threshold.lerp_(self.cutoff, 1 / min(step + 1, self.recipe.threshold_steps))

    def saved(self, encoder: Tensor, b_enc: Tensor) -> tuple[Activation, Tensor, Tensor]:
        return activations.JumpRelu(self.threshold.expand_as(b_enc)), encoder, b_enc

    def gradients(self, batch: Batch, out: Gradients) -> StepOutput:
        output = backward(batch, out, self._select(batch))
        add_auxk_gradients(self.recipe, batch, out, output)
        return output

    def _select(self, batch: Batch) -> Code:
        count = self._kept(len(batch.x))
        code, cutoff = batch.kernels.batch_top_k(batch.x, batch.encoder, batch.b_enc, count, self.cutoff)
        self.cutoff.copy_(cutoff)
        return code

    def graph_key(self, step: int) -> Hashable:
        return None if step < self.recipe.threshold_steps else self.k
