"""The sparse code that passes between architectures and back ends."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from isotrope.kernels.by_latent import ByLatent


def places_in(starts: Tensor, counts: Tensor) -> Tensor:
    """The numbers in these ranges, one range after another. This waits for the device."""
    total, before = int(counts.sum()), counts.cumsum(0, dtype=torch.int32) - counts
    shifts = (starts - before).repeat_interleave(counts, output_size=total)
    return shifts.add_(torch.arange(total, dtype=torch.int32, device=starts.device))


@dataclass(frozen=True)
class SparseCode:
    """Latents in compressed rows: token t owns the entries from `offsets[t]` to `offsets[t + 1]`.

    An entry whose value is 0 is padding and did not fire. That lets TopK keep a fixed shape.
    """

    offsets: Tensor  # [tokens + 1] int32
    latents: Tensor  # [entries] int32
    values: Tensor  # [entries] float32
    shape: tuple[int, ...]  # of the dense form, [..., width]

    @classmethod
    def from_rows(cls, latents: Tensor, values: Tensor, width: int) -> Self:
        """From [tokens, k] tensors."""
        tokens, k = latents.shape
        offsets = torch.arange(tokens + 1, dtype=torch.int32, device=latents.device) * k
        return cls(offsets, latents.flatten().int(), values.flatten().float(), (tokens, width))

    @classmethod
    def from_counts(cls, counts: Tensor, latents: Tensor, values: Tensor, width: int) -> Self:
        """From the number of entries of each token."""
        offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
        return cls(offsets, latents.int(), values.float(), (len(counts), width))

    @classmethod
    def from_places(cls, places: Tensor, values: Tensor, tokens: int, width: int) -> Self:
        """From each entry's place in the flattened dense form, in any order."""
        places, order = places.sort()
        edges = torch.arange(tokens + 1, device=places.device) * width
        offsets = torch.searchsorted(places, edges, out_int32=True)
        return cls(offsets, (places % width).int(), values[order].float(), (tokens, width))

    @classmethod
    def from_dense(cls, dense: Tensor) -> Self:
        rows = dense.reshape(-1, dense.shape[-1])
        tokens, latents = rows.nonzero(as_tuple=True)
        counts = tokens.bincount(minlength=len(rows))
        return replace(
            cls.from_counts(counts, latents, rows[tokens, latents], rows.shape[1]), shape=(*dense.shape,)
        )

    @classmethod
    def joined(cls, codes: list[Self]) -> Self:
        """Their tokens one after another."""
        parts = ((code.offsets.diff(), code.latents, code.values) for code in codes)
        counts, latents, values = map(torch.cat, zip(*parts, strict=True))
        return cls.from_counts(counts, latents, values, codes[0].width)

    @classmethod
    def side_by_side(cls, codes: list[Self]) -> Self:
        """Codes of the same tokens as one, with their latents one after another."""
        *firsts, width = itertools.accumulate((code.width for code in codes), initial=0)
        pairs = zip(codes, firsts, strict=True)
        stacked = cls.joined([replace(code, latents=code.latents + first) for code, first in pairs])
        starts, counts = (
            each.view(len(codes), -1).T for each in (stacked.offsets[:-1], stacked.offsets.diff())
        )
        places = places_in(starts.flatten(), counts.flatten())
        latents, values = (each.index_select(0, places) for each in (stacked.latents, stacked.values))
        return cls.from_counts(counts.sum(1), latents, values, width)

    def part(self, start: int, stop: int) -> Self:
        """The code of these latents alone. This waits for the device."""
        own = self.where((self.latents >= start) & (self.latents < stop))
        return replace(own, latents=own.latents - start, shape=(*self.shape[:-1], stop - start))

    @property
    def width(self) -> int:
        return self.shape[-1]

    def tokens(self) -> Tensor:
        """The token of each entry."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.values))

    def with_values(self, values: Tensor) -> Self:
        return replace(self, values=values)

    def where(self, kept: Tensor) -> Self:
        """Only the entries marked. This waits for the device."""
        before = torch.nn.functional.pad(kept.cumsum(0, dtype=torch.int32), (1, 0))
        places = kept.nonzero()[:, 0]
        return replace(
            self, offsets=before[self.offsets], latents=self.latents[places], values=self.values[places]
        )

    def transposed(self) -> Self:
        """As [width, tokens]."""
        by_latent, shape = ByLatent(self.latents, self.width), (self.width, len(self.offsets) - 1)
        return type(self)(
            by_latent.starts, self.tokens()[by_latent.order], self.values[by_latent.order], shape
        )

    def per_entry(self, numbers: Tensor) -> Tensor:
        """Each entry's latent's number."""
        return numbers.index_select(0, self.latents)

    def per_latent(self, *entries: Tensor) -> list[Tensor]:
        """Sums each tensor's number per entry into one per latent."""
        # On a GPU, `index_add_` adds in no fixed order.
        if self.values.is_cpu:
            return [each.new_zeros(self.width).index_add_(0, self.latents, each) for each in entries]
        return list(ByLatent(self.latents, self.width).totals(*entries))

    def by_latent(self) -> ByLatent:
        """Without the padding."""
        return ByLatent(torch.where(self.values != 0, self.latents, self.width), self.width)

    def times(self, rows: Tensor) -> Tensor:
        """The dense form @ rows."""
        sums = torch.nn.functional.embedding_bag(
            self.latents, rows, self.offsets[:-1], mode="sum", per_sample_weights=self.values.to(rows.dtype)
        )
        return sums.view(*self.shape[:-1], rows.shape[1])

    def to_dense(self) -> Tensor:
        places = self.tokens().long() * self.width + self.latents
        return (
            self.values.new_zeros(math.prod(self.shape)).index_add_(0, places, self.values).view(self.shape)
        )
