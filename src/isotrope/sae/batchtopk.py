"""BatchTopK: a batch keeps its k·tokens largest pre-activations (Bussmann et al., 2024)."""

import math

import torch
from torch import Tensor

from isotrope.kernels import SparseCode
from isotrope.sae.batch import Batch, Fit
from isotrope.sae.jumprelu import JumpRelu, above
from isotrope.sae.objective import Objective, Rule
from isotrope.sae.parameters import Gradients, Weights
from isotrope.sae.revival import Revival
from isotrope.world import World

# Shares of the last batch's cutoff, above which the winners are looked for until there are enough.
FLOORS = 0.9, 0.7, 0.35, 0.0


class BatchTopKObjective(Objective):
    """It is saved as a JumpReLU SAE, whose threshold is the mean cutoff of about the last `memory` steps."""

    def __init__(self, k: float, dead_after: int, memory: int, device: torch.device) -> None:
        self.k, self.memory, self.revival = k, memory, Revival(dead_after)
        self.state = {name: torch.zeros((), device=device) for name in ("cutoff", "threshold")}

    def start(self, weights: Weights, thresholds: Tensor, world: World) -> None:
        self.state["cutoff"].copy_(world.sum(thresholds.mean()).clamp_min(0) / world.size)

    def prepare(self, idle: Tensor, tokens_ahead: int, world: World) -> None:
        self.revival.prepare(idle, tokens_ahead, world)

    def gradients(self, batch: Batch, weights: Weights, out: Gradients, idle: Tensor) -> Fit:
        fit = self.fit(batch, self._select(batch, weights), weights.decoder, out)
        self.revival.add_gradients(batch, weights, out, idle, fit)
        return fit

    def fit(self, batch: Batch, code: SparseCode, decoder: Tensor, out: Gradients) -> Fit:
        return batch.fit(out, batch.sparse, code, decoder)

    def _select(self, batch: Batch, weights: Weights) -> SparseCode:
        wanted, cutoff, world = max(round(self.k * len(batch.x)), 1), self.state["cutoff"], batch.world
        for share in FLOORS:
            floors = (share * cutoff).expand_as(weights.b_enc)
            code = above(batch.sparse, batch.x, weights.encoder, weights.b_enc, floors)
            if sum(world.gather(len(code.values))) >= wanted:
                break
        values, places = code.values.topk(min(wanted, len(code.values)), sorted=False)
        kept = world.among_largest(values[None], wanted)[0] > 0
        code = code.where(torch.zeros_like(code.values, dtype=torch.bool).scatter_(0, places, kept))
        least = min(world.gather(float(code.values.min()) if len(code.values) else math.inf))
        cutoff.fill_(least if least < math.inf else 0)
        self.state["threshold"].lerp_(cutoff, 1 / min(batch.step + 1, self.memory))
        return code

    def trained(self, weights: Weights) -> tuple[Rule, Tensor, Tensor]:
        return JumpRelu(self.state["threshold"].expand_as(weights.b_enc)), weights.encoder, weights.b_enc
