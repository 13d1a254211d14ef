"""The weight of a sparsity penalty: fixed, or steered to a target L0."""

import math

import torch
from torch import Tensor, nn

from isotrope.errors import InputError
from isotrope.recipe import Recipe


class Penalty(nn.Module):
    """A proportional-integral controller on the logarithms of the weight and of L0."""

    log_weight: Tensor
    l0: Tensor  # of the last batch

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        if recipe.penalty is None:
            raise InputError(f"{recipe.arch} is Penalised, so its `sparsity` must be 'l1' or 'l0'")
        self.plan = recipe.penalty
        # From random weights, half of the latents fire.
        first_l0 = recipe.l0 or 64 if recipe.initialisation == "data" else recipe.width / 2
        self.register_buffer("log_weight", torch.tensor(math.log(self.plan.weight), dtype=torch.float32))
        self.register_buffer("l0", torch.tensor(first_l0, dtype=torch.float32))

    def _excess(self) -> Tensor | float:
        return (self.l0 / self.plan.target_l0).log().clamp(-1, 1) if self.plan.target_l0 else 0.0

    @property
    def weight(self) -> Tensor:
        return (self.log_weight + self._excess()).exp()

    def at(self, step: int) -> Tensor:
        ramp = min(step / self.plan.warmup_steps, 1) if self.plan.warmup_steps else 1
        return self.weight * (ramp * self.plan.unit)

    def observe(self, step: int, l0: Tensor) -> None:
        self.l0.copy_(l0)
        # Under the ramp L0 is high by design, and steering would wind up.
        if step >= self.plan.warmup_steps:
            self.log_weight.add_(self.plan.steering_rate * self._excess())
