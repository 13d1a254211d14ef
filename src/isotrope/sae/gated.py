"""Gated: one projection decides whether a latent fires and, rescaled, how much
(Rajamanoharan et al., 2024a)."""

import torch
from torch import Tensor

from isotrope.sae.batch import TRACE, Batch, Fit
from isotrope.sae.jumprelu import JumpRelu
from isotrope.sae.objective import Objective, Rule
from isotrope.sae.parameters import Gradients, Weights
from isotrope.sae.penalty import Penalty
from isotrope.world import World


def as_jumprelu(
    W_enc: Tensor, b_gate: Tensor, b_mag: Tensor, r_mag: Tensor
) -> tuple[JumpRelu, Tensor, Tensor]:
    """A Gated encoder is a JumpReLU one: its gate opens where the magnitude passes a fixed value."""
    scale = r_mag.exp()
    return JumpRelu(b_mag - b_gate * scale), W_enc * scale, b_mag


class GatedObjective(Objective):
    """b_enc is the gate's bias. The gate bears the L1 penalty, and reconstructs through a frozen decoder."""

    vectors = "b_mag", "r_mag"

    def __init__(self, penalty: Penalty) -> None:
        self.penalty, self.state = penalty, penalty.state

    def start(self, weights: Weights, thresholds: Tensor, world: World) -> None:
        weights.vectors["b_mag"].copy_(weights.b_enc)
        weights.b_enc.sub_(thresholds)

    def gradients(self, batch: Batch, weights: Weights, out: Gradients, idle: Tensor) -> Fit:
        kernels, decoder = batch.sparse, weights.decoder
        gate = kernels.positive(batch.x, weights.encoder, weights.b_enc)
        scale = gate.per_entry(weights.vectors["r_mag"].exp())
        scaled = scale * (gate.values - gate.per_entry(weights.b_enc))
        magnitude = scaled + gate.per_entry(weights.vectors["b_mag"])
        code, fired = gate.with_values(magnitude.clamp_min(TRACE)), magnitude > 0

        error, d_output, d_magnitude = batch.backward(kernels, code, decoder)
        d_magnitude *= fired
        cost = self.penalty.at(batch.step).expand(len(decoder))
        d_gate = batch.backward(kernels, gate, decoder, target=batch.target, cost=cost).d_code
        usage = batch.fill(out, kernels, code, d_gate + scale * d_magnitude, d_output)
        for name, entries in ("b_enc", d_gate), ("b_mag", d_magnitude), ("r_mag", d_magnitude * scaled):
            out.vectors[name].copy_(gate.per_latent(entries))
        usage = usage._replace(count=gate.per_latent(fired.float()))
        self.penalty.observe(batch.l0(usage), batch.step)
        return Fit(error, d_output, usage)

    def d_projection(self, weights: Weights, out: Gradients) -> Tensor:
        return torch.addcmul(out.b_enc, out.vectors["b_mag"], weights.vectors["r_mag"].exp())

    def trained(self, weights: Weights) -> tuple[Rule, Tensor, Tensor]:
        own = (weights.vectors[name] for name in self.vectors)
        rule, W_enc, b_enc = as_jumprelu(weights.encoder.T, weights.b_enc, *own)
        return rule, W_enc.T, b_enc

    def report(self) -> dict[str, float]:
        return {"l1_weight": float(self.penalty.weight)}
