"""Matryoshka BatchTopK: each of several prefixes of the latents has to reconstruct on its own
(Bussmann et al., 2025)."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from isotrope.architectures.auxk import add_auxk_gradients, auxk_loss
from isotrope.architectures.backward import StepOutput, output_gradient
from isotrope.architectures.base import PENALTY_OPTIONS
from isotrope.architectures.batch import Batch
from isotrope.architectures.batchtopk import BatchTopK
from isotrope.architectures.parameters import Gradients
from isotrope.architectures.registry import register
from isotrope.kernels.groups import DenseGroups, SparseGroups
from isotrope.recipe import Recipe


@register
class Matryoshka(BatchTopK):
    name, label = "matryoshka", "Matryoshka"
    unused_options = "bandwidth", *PENALTY_OPTIONS
    prefixes: Tensor

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.register_buffer("prefixes", torch.tensor(recipe.prefixes, dtype=torch.int32), persistent=False)

    def loss(self, batch: Batch, latents: Any, x_hat: Tensor) -> Tensor:
        nested = [latents[:, :n] @ batch.decoder[:n] for n in self.recipe.prefixes[:-1]]
        losses = [batch.mse(each) for each in (*nested, x_hat)]
        return sum(losses) / len(losses) + auxk_loss(self.recipe, batch, latents, x_hat)

    def gradients(self, batch: Batch, out: Gradients) -> StepOutput:
        code, kernels, groups = self._select(batch), batch.kernels, len(self.prefixes)
        split = (
            DenseGroups(kernels, code, self.recipe.prefixes, batch.decoder)
            if kernels.is_dense
            else SparseGroups(kernels, code, self.prefixes, batch.decoder)
        )
        parts = split.decode()
        error, d_prefixes, nested = -batch.target, [], replace(batch, downstream=None)
        for i in range(groups):
            error = error + parts[:, i]
            d_prefixes.append(output_gradient(nested if i < groups - 1 else batch, error, 1 / groups))
        # A group lies in its own prefix and in all longer ones.
        d_parts = parts
        d_parts[:, -1] = d_prefixes[-1]
        for i in reversed(range(groups - 1)):
            torch.add(d_parts[:, i + 1], d_prefixes[i], out=d_parts[:, i])

        firing = split.gradients(batch.x, d_parts, out.encoder, out.decoder)
        out.b_enc.copy_(firing.d_bias)
        output = StepOutput(error, d_parts[:, 0], firing)
        add_auxk_gradients(self.recipe, batch, out, output)
        return output
