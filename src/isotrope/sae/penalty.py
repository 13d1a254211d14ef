"""The weight of a sparsity penalty: fixed, or steered to a target L0."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class PenaltyPlan:
    weight: float  # where steering starts, if there is a target
    warmup_steps: int
    target_l0: float | None = None
    steering_rate: float = 0.0  # the most that the weight's logarithm drifts in a step
    proportional: float = 1.0
    unit: float = 1.0  # converts the weight to the units of the training space


class Penalty:
    """A proportional-integral controller on the logarithms of the weight and of L0."""

    def __init__(self, plan: PenaltyPlan, first_l0: float, device: torch.device) -> None:
        self.plan = plan
        self.state = {
            "log_weight": torch.tensor(math.log(plan.weight), dtype=torch.float32, device=device),
            "l0": torch.tensor(first_l0, dtype=torch.float32, device=device),
        }

    def _excess(self) -> Tensor | float:
        return (self.state["l0"] / self.plan.target_l0).log().clamp(-1, 1) if self.plan.target_l0 else 0.0

    @property
    def weight(self) -> Tensor:
        return (self.state["log_weight"] + self.plan.proportional * self._excess()).exp()

    def at(self, step: int) -> Tensor:
        ramp = min(step / self.plan.warmup_steps, 1) if self.plan.warmup_steps else 1
        return self.weight * (ramp * self.plan.unit)

    def observe(self, l0: Tensor, step: int) -> None:
        self.state["l0"].copy_(l0)
        # Under the ramp L0 is high by design, and steering would wind up.
        if step >= self.plan.warmup_steps:
            self.state["log_weight"] += self.plan.steering_rate * self._excess()
