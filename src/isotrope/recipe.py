"""Every number that a run trains by. `training/presets.py` fills it in."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class WhiteningPlan:
    """A member of the whitening family. The first fields are the options of the same names."""

    strength: float
    denoise: float
    loss_whitening: float
    symmetric: bool  # ZCA
    centres: bool  # if not, activations are only scaled, to a mean squared norm of 1
    loss_unit: str  # "variance" or "mean_square": what a raw loss of 1 stands for


@dataclass(frozen=True)
class PenaltyPlan:
    weight: float  # where steering starts, if there is a target
    warmup_steps: int
    target_l0: float | None
    steering_rate: float  # the most that the weight's logarithm drifts in a step
    unit: float  # converts the weight to the units of the whitened space


@dataclass(frozen=True)
class Recipe:
    """Fields without a comment are the options of the same names."""

    arch: str
    arch_options: dict[str, Any]
    paper: bool  # whether the paper's preset filled it in
    whiten: bool
    whitening: WhiteningPlan
    whitener_tokens: int
    d_in: int
    d_out: int
    transcode: bool
    skip: bool
    width: int
    l0: float | None  # k, or the target of a steered penalty
    prefixes: tuple[int, ...]  # the whole width last
    penalty: PenaltyPlan | None
    unit_decoder: bool  # whether decoder rows are held at norm 1
    initialisation: str
    seed: int
    batch_size: int
    first_step: int  # above 0 where a finished run is extended
    steps: int  # where the schedule ends
    closing_steps: int  # after `steps`
    lr: float
    closing_lr: float
    bias_lr_factor: float
    encoder_lr_factor: float
    encoder_coupling: float
    betas: tuple[float, float]
    adam_epsilon: float
    max_grad_norm: float
    warmup_steps: int
    decay_steps: int
    dead_after: int
    aux_weight: float
    aux_k: int
    bandwidth: float
    threshold_steps: int
    layers: int = 1  # of a cross-layer transcoder; `width` and `l0` are then each layer's
    sources: int = 1  # the layers or models that it predicts

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        penalty = PenaltyPlan(**saved["penalty"]) if saved["penalty"] else None
        tuples: dict[str, Any] = {name: tuple(saved[name]) for name in ("prefixes", "betas")}
        plans: dict[str, Any] = {"whitening": WhiteningPlan(**saved["whitening"]), "penalty": penalty}
        return cls(**saved | tuples | plans)

    @property
    def latents(self) -> int:
        return self.layers * self.width

    @property
    def numbers(self) -> int:
        """In both matrices."""
        return self.width * (2 * self.d_in + (self.layers + 1) * self.d_out) // 2

    @property
    def all_steps(self) -> int:
        return self.steps + self.closing_steps

    def learning_rate(self, step: int) -> float:
        if self.steps <= step < self.all_steps:
            return self.closing_lr * (self.all_steps - step) / self.closing_steps
        warming = (step - self.first_step) / self.warmup_steps if self.warmup_steps else 1
        decaying = (self.steps - step) / self.decay_steps if self.decay_steps else 1
        return self.lr * min(warming, 1, decaying)
