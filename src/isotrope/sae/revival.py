"""The auxiliary loss that brings dead latents back (Gao et al., 2024)."""

import torch
from torch import Tensor

from isotrope.kernels import RowGradient
from isotrope.sae.batch import Batch, Fit
from isotrope.sae.parameters import Gradients, Weights
from isotrope.world import World

AUXILIARY_WEIGHT = 1 / 32
# Per process, the longest dead first. This bounds the memory that copies of their rows take.
MOST_REVIVED = 16_384


class Revival:
    """The d/2 largest dead latents try to reconstruct what the live ones missed."""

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

        def room(name: str, matrix: Tensor) -> Tensor:
            return batch.sparse.scratch(f"revived {name}", len(rows), matrix.shape[1], torch.float32)

        encoder = torch.index_select(weights.encoder, 0, rows, out=room("encoder", weights.encoder))
        decoder = torch.index_select(weights.decoder, 0, rows, out=room("decoder", weights.decoder))
        bias, k = weights.b_enc[rows].masked_fill(~dead, -torch.inf), max(decoder.shape[1] // 2, 1)
        kernels = batch.kernels(k / self.total)
        if k >= self.total and kernels is batch.dense:
            code = kernels.positive(batch.x, encoder, bias)
        else:
            code = batch.top_k(kernels, encoder, bias, k)
        scale = AUXILIARY_WEIGHT / batch.loss(fit.error - fit.error.mean(0)).clamp_min(1e-12)
        extra = Gradients(
            RowGradient(lambda: room("d_encoder", encoder)),
            RowGradient(lambda: room("d_decoder", decoder)),
            {"b_enc": torch.empty_like(bias)},
            {},
        )
        batch.fit(extra, kernels, code, decoder, target=-fit.error, scale=scale)
        out.encoder.extra = rows, batch.sparse.settle(extra.encoder, encoder)
        out.decoder.extra = rows, batch.sparse.settle(extra.decoder, decoder)
        out.b_enc.index_add_(0, rows, extra.b_enc)
