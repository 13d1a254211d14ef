"""TopK: each token keeps its k largest pre-activations (Gao et al., 2024)."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from isotrope.kernels import PortableKernels, RowGradient, SparseCode
from isotrope.sae.objective import Batch, Fit, Gradients, Rule, Weights
from isotrope.world import World

AUXILIARY_WEIGHT = 1 / 32
# Per process, the longest dead first. This bounds the memory that copies of their rows take.
MOST_REVIVED = 16_384


@dataclass(frozen=True)
class TopK:
    k: int
    name: ClassVar[str] = "topk"

    def activate(self, pre: Tensor) -> Tensor:
        values, latents = pre.topk(self.k, sorted=False)
        return torch.zeros_like(pre).scatter_(-1, latents, values.relu())

    def select(self, kernels: PortableKernels, x: Tensor, encoder: Tensor, bias: Tensor) -> SparseCode:
        return kernels.top_k(x, encoder, bias, self.k)


class Revival:
    """The auxiliary loss: the d/2 largest dead latents try to reconstruct what the live ones missed."""

    def __init__(self, dead_after: int) -> None:
        self.dead_after = dead_after
        self.candidates = torch.empty(0, dtype=torch.int64)
        self.total = 0  # of all processes' candidates

    def prepare(self, idle: Tensor, tokens_ahead: int, world: World) -> None:
        """Listing all that could die before the next call keeps shapes fixed within a step."""
        most = max(world.gather(int((idle + tokens_ahead >= self.dead_after).sum())))
        if most and not idle.is_cpu:
            # Round numbers change seldom, so a captured step lasts.
            most = 1 << max(most - 1, 63).bit_length()
        rows = idle.topk(min(most, len(idle), MOST_REVIVED)).indices.sort().values
        self.total = sum(world.gather(len(rows)))
        self.candidates = self.candidates.copy_(rows) if len(self.candidates) == len(rows) else rows

    def add_gradients(self, batch: Batch, weights: Weights, out: Gradients, idle: Tensor, fit: Fit) -> None:
        if not len(rows := self.candidates):
            return
        dead = (idle[rows] + len(batch.x) >= self.dead_after) & (fit.usage.count[rows] == 0)
        encoder, decoder = weights.encoder[rows], weights.decoder[rows]
        bias, k = weights.b_enc[rows].masked_fill(~dead, -torch.inf), max(batch.x.shape[1] // 2, 1)
        kernels = batch.kernels(k / self.total)
        if k >= self.total and kernels is batch.dense:
            code = kernels.positive(batch.x, encoder, bias)
        else:
            code = batch.top_k(kernels, encoder, bias, k)
        scale = AUXILIARY_WEIGHT / batch.loss(fit.error - fit.error.mean(0)).clamp_min(1e-12)
        matrices = (RowGradient(lambda: torch.empty_like(decoder)) for _ in range(2))
        extra = Gradients(next(matrices), next(matrices), torch.empty_like(bias), out.b_dec)
        batch.fit(kernels, code, decoder, extra, -fit.error, scale)
        out.encoder.extra = rows, batch.sparse.settle(extra.encoder, encoder)
        out.decoder.extra = rows, batch.sparse.settle(extra.decoder, decoder)
        out.b_enc.index_add_(0, rows, extra.b_enc)


class TopKObjective:
    def __init__(self, k: int, width: int, dead_after: int) -> None:
        self.k, self.width = k, width
        self.rule: Rule = TopK(k)
        self.state: dict[str, Tensor] = {}
        self._revival = Revival(dead_after)

    def prepare(self, idle: Tensor, tokens_ahead: int, world: World) -> None:
        self._revival.prepare(idle, tokens_ahead, world)

    def shape(self, step: int) -> Hashable:
        return self._revival.total

    def gradients(self, batch: Batch, weights: Weights, out: Gradients, idle: Tensor) -> Fit:
        kernels = batch.kernels(self.k / self.width)
        code = batch.top_k(kernels, weights.encoder, weights.b_enc, self.k)
        fit = batch.fit(kernels, code, weights.decoder, out, batch.x)
        self._revival.add_gradients(batch, weights, out, idle, fit)
        return fit

    def report(self) -> dict[str, float]:
        return {}
