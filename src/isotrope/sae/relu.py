"""ReLU, with an L1 penalty weighted by the decoder's row norms."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from isotrope.kernels import PortableKernels, SparseCode
from isotrope.sae.batch import Batch, Fit
from isotrope.sae.objective import Objective, Rule
from isotrope.sae.parameters import Gradients, Weights
from isotrope.sae.penalty import Penalty
from isotrope.world import World


@dataclass(frozen=True)
class Relu:
    name: ClassVar[str] = "relu"

    def activate(self, pre: Tensor) -> Tensor:
        return pre.relu()

    def select(self, kernels: PortableKernels, x: Tensor, encoder: Tensor, bias: Tensor) -> SparseCode:
        return kernels.positive(x, encoder, bias)


class ReluObjective(Objective):
    def __init__(self, penalty: Penalty, unit_decoder: bool) -> None:
        self.penalty, self.unit_decoder, self.state = penalty, unit_decoder, penalty.state

    def prepare(self, idle: Tensor, tokens_ahead: int, world: World) -> None:
        self._density = float(self.state["l0"]) / (len(idle) * world.size)

    def shape(self, step: int) -> Hashable:
        return None if step < self.penalty.plan.warmup_steps else round(math.log2(self._density + 1e-9))

    def gradients(self, batch: Batch, weights: Weights, out: Gradients, idle: Tensor) -> Fit:
        kernels, tokens = batch.kernels(self._density), len(batch.x)
        l1, norms = self.penalty.at(batch.step), weights.decoder.norm(dim=1)
        code = kernels.positive(batch.x, weights.encoder, weights.b_enc, trimmed=False)
        fit = batch.fit(out, kernels, code, weights.decoder, cost=l1 * norms)
        if not self.unit_decoder:
            out.decoder.radial = l1 / tokens * fit.usage.mass / norms.clamp_min(1e-12)
        self.penalty.observe(batch.l0(fit.usage), batch.step)
        return fit

    def trained(self, weights: Weights) -> tuple[Rule, Tensor, Tensor]:
        return Relu(), weights.encoder, weights.b_enc

    def report(self) -> dict[str, float]:
        return {"l1_weight": float(self.penalty.weight)}
