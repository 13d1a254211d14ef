"""Sums over each latent's entries that repeat bit for bit, and in which no latent keeps a GPU waiting.

Entries are sorted by latent, and summed in runs of at most `RUN`. A latent's later runs are then added to its
first. So one that fires on all of 4,096 tokens takes 160 steps in a row, not 4,096. No shape depends on data.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

RUN = 128


class PlacedRows(NamedTuple):
    """The matrix rows[places]. Latents without entries share one row of zeros."""

    places: Tensor
    rows: Tensor

    def whole(self) -> Tensor:
        return self.rows.index_select(0, self.places)


class _Runs(NamedTuple):
    starts: Tensor  # of each run among the entries; the last run is empty
    places: Tensor  # each latent's first run
    cut: Tensor  # the runs that begin at a multiple of `RUN`, among which are all the later ones
    firsts: Tensor  # for each of those, its latent's first run
    groups: Tensor  # and where those of its latent begin


class ByLatent:
    def __init__(self, latents: Tensor, width: int) -> None:
        """Entries whose latent is `width` belong to none."""
        self.latents, self.order = latents.sort(stable=True)
        self.width = width
        self.starts = torch.searchsorted(self.latents, self._range(width + 1), out_int32=True)

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.latents.device)

    @cached_property
    def _runs(self) -> _Runs:
        entries, latents = len(self.latents), self.latents
        opens = pad(latents[1:] != latents[:-1], (1, 0))
        opens[::RUN] = True
        run = opens.cumsum(0, dtype=torch.int32) - 1
        count = min(entries, self.width + 1 + entries // RUN) + 1
        first_entries = self.starts[:-1].clamp_max(entries - 1)
        places = torch.where(self.starts.diff() > 0, run[first_entries], count - 1)
        cut, owners = run[::RUN].contiguous(), latents[::RUN]
        firsts = torch.where(owners < self.width, places[owners.clamp_max(self.width - 1)], cut)
        starts = torch.searchsorted(run, self._range(count), out_int32=True)
        return _Runs(starts, places, cut, firsts, torch.searchsorted(firsts, firsts, out_int32=True))

    def sums(self, which: Tensor, factors: Tensor | None, rows: Tensor) -> PlacedRows:
        """For each latent, Σ factors·rows[which] over its entries. The first two are in sorted order."""
        if not len(which):
            return PlacedRows(self.starts[:-1], rows.new_zeros(1, rows.shape[1]))
        runs = self._runs
        sums = embedding_bag(which.int(), rows, runs.starts, mode="sum", per_sample_weights=factors)
        is_later = (runs.cut != runs.firsts).to(sums.dtype)
        later = embedding_bag(runs.cut, sums, runs.groups, mode="sum", per_sample_weights=is_later)
        # Of what goes to any one row, all but one are zeros, so the order of the additions cannot matter.
        return PlacedRows(runs.places, sums.index_add_(0, runs.firsts, later))

    def totals(self, *numbers: Tensor) -> Tensor:
        """[len(numbers), width], from tensors with a number for each entry, in the code's own order."""
        return self.sums(self.order, None, torch.stack(numbers, 1)).whole().T.contiguous()
