"""Each latent's firing statistics and example contexts, from one pass, in memory that does not grow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from isotrope.analysis.passages import Passages
from isotrope.sae import SAE

# Histogram bins are this many to a doubling, and reach OCTAVES either side of the typical activation.
BINS_PER_OCTAVE, OCTAVES = 4, 10


class Wanted(NamedTuple):
    top: int = 10
    sampled: int = 6
    before: int = 16  # tokens around the strongest
    after: int = 8
    power: float = 0  # a context is sampled with a chance ∝ its activation to this power
    whole: int = 0  # if not 0, contexts of this length are kept from their start, as for images


class _Firings(NamedTuple):
    """Sorted by latent, and then by token."""

    latents: Tensor
    tokens: Tensor  # places among the passages' tokens
    values: Tensor


def _ranks(groups: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """An order by group and then by falling score, and each one's rank within its group."""
    order = scores.argsort(descending=True, stable=True)
    order = order[groups[order].argsort(stable=True)]
    return order, torch.arange(len(order), device=order.device) - torch.searchsorted(
        groups[order], groups[order]
    )


class Examples:
    """For each latent, the contexts with the highest priority so far, in no order."""

    def __init__(self, width: int, count: int, wanted: Wanted, device: torch.device) -> None:
        self._is_whole = bool(wanted.whole)
        span = (0, wanted.whole) if wanted.whole else (-wanted.before, wanted.after + 1)
        self._offsets = torch.arange(*span, device=device)
        self.priority = torch.zeros(width, count, device=device)
        self.tokens = torch.zeros(width, count, len(self._offsets), dtype=torch.int32, device=device)  # or −1
        self.values = torch.zeros(self.tokens.shape, device=device)
        # `ids` are those of the strongest tokens, in full.
        self.ids, self.documents, self.positions = torch.zeros(
            3, width, count, dtype=torch.int64, device=device
        )

    def offer(self, peaks: _Firings, priority: Tensor, firings: _Firings, text: Sequence[Tensor]) -> None:
        """`peaks` are each latent's strongest in each context. `text` is as in `Origins`."""
        (new,) = (priority > self.priority.amin(1)[peaks.latents]).nonzero(as_tuple=True)
        order, rank = _ranks(peaks.latents[new], priority[new])
        new, rank = new[order][rank < self.priority.shape[1]], rank[rank < self.priority.shape[1]]
        # A latent's best newcomer meets its worst so far, the second best its second worst, and so on.
        lowest, slots = (
            each.gather(1, rank[:, None])[:, 0]
            for each in self.priority[peaks.latents[new]].sort(dim=1, stable=True)
        )
        new, slots = new[priority[new] > lowest], slots[priority[new] > lowest]
        (ids, positions, documents), latents, strongest = text, peaks.latents[new], peaks.tokens[new]
        centres = strongest - positions[strongest] * self._is_whole
        window = (centres[:, None] + self._offsets).clamp(0, len(ids) - 1)
        inside = (window - centres[:, None] == self._offsets) & (
            positions[window] - positions[centres, None] == self._offsets
        )
        keys, asked = firings.latents * len(ids) + firings.tokens, latents[:, None] * len(ids) + window
        found = torch.searchsorted(keys, asked).clamp_max(len(keys) - 1)
        self.priority[latents, slots] = priority[new]
        self.tokens[latents, slots] = torch.where(inside, ids[window].long() % 2**31, -1).int()
        self.values[latents, slots] = firings.values[found] * (inside & (keys[found] == asked))
        self.ids[latents, slots], self.documents[latents, slots] = ids[strongest].long(), documents[strongest]
        self.positions[latents, slots] = positions[strongest].long()


class Observations:
    def __init__(
        self, sae: SAE, seed: int, latents: Sequence[int] = (), wanted: Wanted | None = None
    ) -> None:
        """Of these latents, or else of all. Tensors have a row for each of those."""
        self.sae, self.wanted, self.tokens_seen = sae, wanted or Wanted(), 0
        self.latents = list(dict.fromkeys(latents)) or range(sae.width)
        count, device = len(self.latents), sae.device
        self.row_of = torch.full((sae.width,), -1, device=device)
        self.row_of[list(self.latents)] = torch.arange(count, device=device)
        self.top, self.sampled = (Examples(count, each, self.wanted, device) for each in self.wanted[:2])
        self.histogram = torch.zeros(count, 2 * OCTAVES * BINS_PER_OCTAVE, dtype=torch.int64, device=device)
        self.first_edge: float | None = None
        self._generator = torch.Generator().manual_seed(seed)

    def add(self, passages: Passages) -> None:
        code = passages.code(self.sae)
        *text, places = (each.to(self.sae.device) for each in passages.origins)
        self.tokens_seen += len(places)
        rows = self.row_of[code.latents]
        (chosen,) = ((rows >= 0) & (code.values > 0)).nonzero(as_tuple=True)
        if not len(chosen):
            return
        chosen = chosen[rows[chosen].argsort(stable=True)]
        firings = _Firings(rows[chosen], places[code.tokens()[chosen]].long(), code.values[chosen])
        self._count(firings)
        contexts = (text[1] == 0).cumsum(0)[firings.tokens]
        groups = (firings.latents * (len(text[1]) + 1) + contexts).unique_consecutive(return_inverse=True)[1]
        largest = firings.values.new_zeros(int(groups[-1]) + 1).scatter_reduce_(
            0, groups, firings.values, "amax"
        )
        (strongest,) = (firings.values == largest[groups]).nonzero(as_tuple=True)
        strongest = strongest[groups[strongest].diff(prepend=groups.new_tensor([-1])) > 0]
        peaks = _Firings(*(each[strongest] for each in firings))
        self.top.offer(peaks, peaks.values, firings, text)
        # The highest of weight / Exp(1) are a weighted sample without replacement.
        luck = torch.empty(len(strongest)).exponential_(generator=self._generator).to(self.sae.device)
        self.sampled.offer(peaks, peaks.values**self.wanted.power / luck, firings, text)

    def _count(self, firings: _Firings) -> None:
        values, bins = firings.values, self.histogram.shape[1]
        self.first_edge = self.first_edge or 2.0 ** (round(math.log2(values.median())) - OCTAVES)
        places = ((values / self.first_edge).log2() * BINS_PER_OCTAVE).clamp(0, bins - 1).long()
        self.histogram.view(-1).index_add_(0, firings.latents * bins + places, torch.ones_like(places))
