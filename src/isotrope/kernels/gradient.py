"""The gradient of a weight matrix, described so that a back end may compute it while it updates."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from isotrope.kernels.by_latent import PlacedRows


class RowSums(NamedTuple):
    """Row i is the sum of factors[j]·rows[tokens[j]] over j from starts[i] to starts[i + 1]."""

    starts: Tensor
    tokens: Tensor
    factors: Tensor
    rows: Tensor


class RowGradient:
    """`values`, `sums` or `placed`, plus `extra` on some rows, plus `radial` times the weights' own rows."""

    def __init__(self, allocate: Callable[[], Tensor], tangent: bool = False) -> None:
        self._allocate = allocate
        self.tangent = tangent  # whether the weights' rows keep norm 1, so that no part along them counts
        self.reset()

    def reset(self) -> None:
        self.sums: RowSums | None = None
        self.run_sums: Tensor | None = None  # with `sums` in Triton: of the runs that `ByLatent` cuts
        self.placed: PlacedRows | None = None
        self.extra: tuple[Tensor, Tensor] | None = None  # distinct row numbers, and what to add there
        self.radial: Tensor | None = None  # [width]

    def extra_by_row(self, width: int) -> tuple[Tensor, Tensor] | None:
        """Each row's place among the extra ones or −1, and those."""
        if not self.extra:
            return None
        which, extra = self.extra
        places = torch.arange(len(which), device=which.device)
        return which.new_full((width,), -1).index_copy_(0, which, places), extra

    def part(self, rows: slice) -> "RowGradient":
        """Whose `values` are those rows of this one's."""
        return RowGradient(lambda: self.values[rows])

    @cached_property
    def values(self) -> Tensor:
        return self._allocate()
