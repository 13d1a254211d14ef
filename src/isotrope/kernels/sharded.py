"""A back end for an SAE whose latents are split between processes. With one process it adds nothing."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from isotrope.kernels.code import SparseCode
from isotrope.kernels.dense import DenseKernels
from isotrope.kernels.portable import PortableKernels
from isotrope.kernels.room import EntryRoom
from isotrope.world import World

# Shares of a guess at a batch's cutoff, above which its winners are looked for until there are enough.
_FLOORS = 0.9, 0.7, 0.35, 0.0
# A `SparseCode`, or a `DenseCode` where the kernels are dense.
Code = Any


@dataclass(frozen=True)
class ShardedKernels:
    """Weights and codes are this process's part. Selections and reconstructions are the whole SAE's."""

    backend: PortableKernels
    _world: World
    own_latents: slice
    room: EntryRoom
    is_dense: bool = False

    @property
    def local(self) -> Any:
        """For operations on each latent by itself."""
        return DenseKernels(self.backend) if self.is_dense else self.backend

    def at_density(self, density: float) -> Self:
        """The faster kernels for a code in which this share of the latents fire."""
        return replace(self, is_dense=density > self.backend.dense_above)

    def total(self, own: Tensor) -> Tensor:
        """A sum over latents, in place."""
        return self._world.sum(own)

    def _as_code(self, code: SparseCode) -> Code:
        return self.local.spread(code) if self.is_dense else code

    def top_k(self, x: Tensor, encoder: Tensor, bias: Tensor, k: int) -> Code:
        own = self.backend.top_k(x, encoder, bias, min(k, len(encoder)))
        rivals = own.values.view(len(x) * self.backend.layers, -1)
        return self._as_code(own.with_values(self._world.among_largest(rivals, k).flatten()))

    def positive(self, x: Tensor, encoder: Tensor, bias: Tensor) -> Code:
        """Only the first of these in a row waits for the device. The code may have padding."""
        if self.is_dense or not self.backend.runs_ahead:
            return self.local.positive(x, encoder, bias)
        if self.room.entries is None:
            self.room.fit(len((code := self.backend.positive(x, encoder, bias)).values))
        else:
            code = self.backend.largest(x, encoder, bias, self.room.entries)
        self.room.observe(code.values.count_nonzero())
        return code

    def above(self, x: Tensor, encoder: Tensor, bias: Tensor, floors: Tensor) -> Code:
        """The same for the pre-activations that exceed their latent's floor."""
        code = self.positive(x, encoder, bias - floors)
        return code.with_values((code.values + code.per_entry(floors)).mul_(code.values > 0))

    def batch_top_k(
        self, x: Tensor, encoder: Tensor, bias: Tensor, count: int, guess: Tensor
    ) -> tuple[Code, Tensor]:
        """The `count` largest pre-activations of the whole batch, and the least of them."""
        if self.backend.runs_ahead or self.is_dense:
            code = self.backend.largest(x, encoder, bias, count)
        else:
            code = self._largest_above_floors(x, encoder, bias, count, guess)
        values = self._world.among_largest(code.values[None], count)[0]
        least = pad(values.where(values > 0, math.inf), (0, 1), value=math.inf).min()
        return self._as_code(code.with_values(values)), self._world.least(least).nan_to_num(posinf=0)

    def _largest_above_floors(
        self, x: Tensor, encoder: Tensor, bias: Tensor, count: int, guess: Tensor
    ) -> SparseCode:
        """Quicker where waiting costs nothing, since few entries have to be ranked."""
        for share in _FLOORS:
            code = self.backend.above(x, encoder, bias, (share * guess).expand_as(bias))
            if sum(self._world.gather(len(code.values))) >= count:
                break
        places = code.values.topk(min(count, len(code.values)), sorted=False).indices
        return code.where(torch.zeros_like(code.values, dtype=torch.bool).index_fill_(0, places, True))

    def decode(self, code: Code, decoder: Tensor) -> Tensor:
        return self.total(self.local.decode(code, decoder))

    def reconstruct(
        self, code: Code, decoder: Tensor, target: Tensor, weights: Tensor, cost: Tensor
    ) -> tuple[Tensor, Tensor]:
        # With the other processes' reconstructions taken from the target, the error is the whole SAE's.
        target = self._world.less_the_others(target, lambda: self.local.decode(code, decoder))
        return self.local.reconstruct(code, decoder, target, weights, cost)
