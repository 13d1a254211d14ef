"""TopK: each token keeps its k largest pre-activations (Gao et al., 2024)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from isotrope.sae.objective import Batch, Fit, Rule, Weights

AUXILIARY_WEIGHT = 1 / 32


@dataclass(frozen=True)
class TopK:
    k: int
    name: ClassVar[str] = "topk"

    def activate(self, pre: Tensor) -> Tensor:
        values, latents = pre.topk(self.k, sorted=False)
        return torch.zeros_like(pre).scatter_(-1, latents, values.relu())

    def select(self, kernels: Any, x: Tensor, encoder: Tensor, bias: Tensor) -> Any:
        return kernels.top_k(x, encoder, bias, self.k)


class Revival:
    """The auxiliary loss: the d/2 largest dead latents try to reconstruct what the live ones missed."""

    def __init__(self, dead_after: int) -> None:
        self.dead_after = dead_after

    def prepare(self, idle: Tensor, tokens_ahead: int) -> None:
        # Listing all that could die before the next call keeps shapes fixed within a step.
        self._candidates = (idle + tokens_ahead >= self.dead_after).nonzero()[:, 0]

    def add_gradients(self, batch: Batch, weights: Weights, out: Weights, idle: Tensor, fit: Fit) -> None:
        rows = self._candidates
        if not len(rows):
            return
        dead = (idle[rows] + len(batch.x) >= self.dead_after) & (fit.usage.count[rows] == 0)
        k = min(max(batch.x.shape[1] // 2, 1), len(rows))
        kernels = batch.kernels(k / len(rows))
        encoder, decoder = weights.encoder[rows], weights.decoder[rows]
        code = kernels.top_k(batch.x, encoder, weights.b_enc[rows].masked_fill(~dead, -torch.inf), k)
        scale = AUXILIARY_WEIGHT / batch.loss(fit.error - fit.error.mean(0)).clamp_min(1e-12)
        extra = Weights(encoder, torch.empty_like(decoder), decoder.new_empty(len(rows)), out.b_dec)
        batch.fit(kernels, code, decoder, extra, -fit.error, scale)
        for total, part in (
            (out.encoder, extra.encoder),
            (out.decoder, extra.decoder),
            (out.b_enc, extra.b_enc),
        ):
            total.index_add_(0, rows, part)


class TopKObjective:
    unit_decoder = True

    def __init__(self, k: int, dead_after: int) -> None:
        self.k = k
        self.rule: Rule = TopK(k)
        self.state: dict[str, Tensor] = {}
        self._revival = Revival(dead_after)

    def prepare(self, idle: Tensor, tokens_ahead: int) -> None:
        self._revival.prepare(idle, tokens_ahead)

    def gradients(self, batch: Batch, weights: Weights, out: Weights, idle: Tensor) -> Fit:
        kernels = batch.kernels(self.k / len(idle))
        code = self.rule.select(kernels, batch.x, weights.encoder, weights.b_enc)
        fit = batch.fit(kernels, code, weights.decoder, out, batch.x)
        self._revival.add_gradients(batch, weights, out, idle, fit)
        return fit

    def report(self) -> dict[str, float]:
        return {}
