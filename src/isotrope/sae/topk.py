"""TopK: each token keeps its k largest pre-activations (Gao et al., 2024)."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from isotrope.kernels import PortableKernels, SparseCode
from isotrope.sae.batch import Batch, Fit
from isotrope.sae.objective import Objective, Rule
from isotrope.sae.parameters import Gradients, Weights
from isotrope.sae.revival import Revival
from isotrope.world import World


@dataclass(frozen=True)
class TopK:
    k: int
    name: ClassVar[str] = "topk"

    def activate(self, pre: Tensor) -> Tensor:
        values, latents = pre.topk(self.k, sorted=False)
        return torch.zeros_like(pre).scatter_(-1, latents, values.relu())

    def select(self, kernels: PortableKernels, x: Tensor, encoder: Tensor, bias: Tensor) -> SparseCode:
        return kernels.top_k(x, encoder, bias, self.k)


class TopKObjective(Objective):
    def __init__(self, k: int, width: int, dead_after: int) -> None:
        self.k, self.width, self.state, self.revival = k, width, {}, Revival(dead_after)

    def prepare(self, idle: Tensor, tokens_ahead: int, world: World) -> None:
        self.revival.prepare(idle, tokens_ahead, world)

    def shape(self, step: int) -> Hashable:
        return self.revival.total

    def gradients(self, batch: Batch, weights: Weights, out: Gradients, idle: Tensor) -> Fit:
        kernels = batch.kernels(self.k / self.width)
        code = batch.top_k(kernels, weights.encoder, weights.b_enc, self.k)
        fit = batch.fit(out, kernels, code, weights.decoder)
        self.revival.add_gradients(batch, weights, out, idle, fit)
        return fit

    def trained(self, weights: Weights) -> tuple[Rule, Tensor, Tensor]:
        return TopK(self.k), weights.encoder, weights.b_enc
