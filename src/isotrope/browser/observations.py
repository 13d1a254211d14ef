"""Each latent's firing statistics and example contexts, from one pass, in memory that does not grow."""

import math

import torch
from torch import Tensor

from isotrope.sae import SAE

TOP, SAMPLED = 10, 6
BEFORE, AFTER = 16, 8
# Histogram bins are this many to a doubling, and reach OCTAVES either side of the typical activation.
BINS_PER_OCTAVE, OCTAVES = 4, 10
DENSE_ELEMENTS = 2**24


class Examples:
    """For each latent, the contexts with the highest priority so far."""

    def __init__(self, width: int, count: int, device: torch.device) -> None:
        self.priority = torch.zeros(width, count, device=device)
        self.tokens = torch.zeros(width, count, BEFORE + 1 + AFTER, dtype=torch.int32, device=device)
        self.values = torch.zeros(self.tokens.shape, device=device)
        self._lowest = torch.zeros(width, device=device)

    def offer(self, priority: Tensor, peaks: Tensor, tokens: Tensor, latents: Tensor) -> None:
        """One context: each latent's priority and peak, token ids, and [positions, width] latents."""
        (which,) = (priority > self._lowest).nonzero(as_tuple=True)
        slots = self.priority[which].argmin(1)
        window = peaks[which, None] + torch.arange(-BEFORE, AFTER + 1, device=peaks.device)
        inside = window.clamp(0, len(tokens) - 1)
        self.priority[which, slots] = priority[which]
        self.tokens[which, slots] = torch.where(window == inside, tokens[inside], -1).int()
        self.values[which, slots] = latents[inside, which[:, None]]
        self._lowest[which] = self.priority[which].amin(1)


class Observations:
    def __init__(self, sae: SAE, seed: int) -> None:
        self.sae, self.tokens_seen = sae, 0
        self.top, self.sampled = (Examples(sae.width, count, sae.device) for count in (TOP, SAMPLED))
        self.histogram = torch.zeros(
            sae.width, 2 * OCTAVES * BINS_PER_OCTAVE, dtype=torch.int64, device=sae.device
        )
        self.first_edge: float | None = None
        self._generator = torch.Generator().manual_seed(seed)

    def add(self, tokens: Tensor, x: Tensor, kept: Tensor) -> None:
        """Token ids [rows, positions], their activations, and which of them count."""
        rows = max(DENSE_ELEMENTS // (tokens.shape[1] * self.sae.width), 1)
        for part in zip(tokens.split(rows), x.split(rows), kept.split(rows), strict=True):
            self._add(*part)

    def _add(self, tokens: Tensor, x: Tensor, kept: Tensor) -> None:
        code = self.sae.encode(self.sae.layout.inputs(x), sparse=True)
        code = code.with_values(code.values * kept.flatten()[code.tokens()])
        self.tokens_seen += int(kept.sum())
        if not (fired := code.values != 0).any():
            return
        values, bins = code.values[fired].abs(), self.histogram.shape[1]
        self.first_edge = self.first_edge or 2.0 ** (round(math.log2(values.median())) - OCTAVES)
        places = ((values / self.first_edge).log2() * BINS_PER_OCTAVE).clamp(0, bins - 1).long()
        self.histogram.view(-1).index_add_(
            0, code.latents[fired].long() * bins + places, torch.ones_like(places)
        )
        for ids, latents in zip(tokens, code.to_dense(), strict=True):
            strongest, peaks = latents.max(0)
            self.top.offer(strongest, peaks, ids, latents)
            # The highest random priorities are a uniform sample of the contexts in which a latent fires.
            luck = torch.rand(len(peaks), generator=self._generator).to(peaks.device)
            self.sampled.offer(luck * (strongest > 0), peaks, ids, latents)
