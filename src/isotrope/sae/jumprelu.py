"""JumpReLU: a latent fires where its pre-activation is above its own threshold
(Rajamanoharan et al., 2024b)."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from isotrope.kernels import PortableKernels, SparseCode
from isotrope.sae.batch import TRACE, Batch, Fit
from isotrope.sae.objective import Objective, Rule
from isotrope.sae.parameters import Gradients, Weights
from isotrope.sae.penalty import Penalty
from isotrope.world import World


class JumpRelu(nn.Module):
    name: ClassVar[str] = "jumprelu"
    threshold: Tensor  # [width]

    def __init__(self, threshold: Tensor) -> None:
        super().__init__()
        self.register_buffer("threshold", threshold.clamp_min(0))

    def activate(self, pre: Tensor) -> Tensor:
        return pre * (pre > self.threshold)

    def select(self, kernels: PortableKernels, x: Tensor, encoder: Tensor, bias: Tensor) -> SparseCode:
        return above(kernels, x, encoder, bias, self.threshold)


def above(kernels: PortableKernels, x: Tensor, encoder: Tensor, bias: Tensor, floors: Tensor) -> SparseCode:
    """The pre-activations that exceed their latent's floor."""
    code = kernels.positive(x, encoder, bias - floors)
    return code.with_values(code.values + code.per_entry(floors))


class JumpReluObjective(Objective):
    """The penalty is on L0. Thresholds learn from the entries within half a bandwidth of them."""

    vectors = ("log_threshold",)

    def __init__(self, penalty: Penalty, bandwidth: float) -> None:
        self.penalty, self.bandwidth, self.state = penalty, bandwidth, penalty.state

    def start(self, weights: Weights, thresholds: Tensor, world: World) -> None:
        weights.vectors["log_threshold"].copy_(thresholds.clamp_min(1e-6).log())

    def gradients(self, batch: Batch, weights: Weights, out: Gradients, idle: Tensor) -> Fit:
        threshold, reach = weights.vectors["log_threshold"].exp(), self.bandwidth / 2
        near = above(batch.sparse, batch.x, weights.encoder, weights.b_enc, (threshold - reach).clamp_min(0))
        own_threshold = near.per_entry(threshold)
        fired, in_band = near.values > own_threshold, near.values < own_threshold + reach
        traced = near.with_values(torch.where(fired, near.values, TRACE))
        error, d_output, d_code = batch.backward(batch.sparse, traced, weights.decoder)
        usage = batch.fill(out, batch.sparse, near.with_values(near.values * fired), d_code * fired, d_output)
        # The straight-through estimate: a threshold that rises drops the entries in its band.
        lost = near.per_latent(
            (own_threshold * d_code + self.penalty.at(batch.step) / len(batch.x)) * in_band
        )
        torch.mul(lost, -threshold / self.bandwidth, out=out.vectors["log_threshold"])
        self.penalty.observe(batch.l0(usage), batch.step)
        return Fit(error, d_output, usage)

    def trained(self, weights: Weights) -> tuple[Rule, Tensor, Tensor]:
        return JumpRelu(weights.vectors["log_threshold"].exp()), weights.encoder, weights.b_enc

    def report(self) -> dict[str, float]:
        return {"l0_weight": float(self.penalty.weight)}
