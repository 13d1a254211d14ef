"""A back end for an SAE whose latents are split between processes. With one process it adds nothing."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from isotrope.kernels.code import SparseCode
from isotrope.kernels.dense import DenseKernels
from isotrope.kernels.portable import PortableKernels
from isotrope.world import World

# Shares of a guess at a batch's cutoff, above which its winners are looked for until there are enough.
_FLOORS = 0.9, 0.7, 0.35, 0.0
# A `SparseCode`, or a [tokens, width] tensor where the kernels are dense.
Code = Any


@dataclass(frozen=True)
class ShardedKernels:
    """Weights and codes are this process's part. Selections and reconstructions are the whole SAE's."""

    backend: PortableKernels
    _world: World
    own_latents: slice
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

    def top_k(self, x: Tensor, encoder: Tensor, bias: Tensor, k: int) -> Code:
        own = self.backend.top_k(x, encoder, bias, min(k, len(encoder)))
        latents = own.latents.view(len(x), -1)
        values = self._world.among_largest(own.values.view(len(x), -1), k)
        return (self.local.spread if self.is_dense else SparseCode.from_rows)(latents, values, len(encoder))

    def batch_top_k(
        self, x: Tensor, encoder: Tensor, bias: Tensor, count: int, guess: Tensor
    ) -> tuple[SparseCode, float]:
        """The `count` largest pre-activations of the whole batch, and the least of them."""
        for share in _FLOORS:
            code = self.backend.above(x, encoder, bias, (share * guess).expand_as(bias))
            if sum(self._world.gather(len(code.values))) >= count:
                break
        values, places = code.values.topk(min(count, len(code.values)), sorted=False)
        kept = self._world.among_largest(values[None], count)[0] > 0
        code = code.where(torch.zeros_like(code.values, dtype=torch.bool).scatter_(0, places, kept))
        least = min(self._world.gather(float(code.values.min()) if len(code.values) else math.inf))
        return code, least if least < math.inf else 0

    def decode(self, code: Code, decoder: Tensor) -> Tensor:
        return self.total(self.local.decode(code, decoder))

    def reconstruct(
        self, code: Code, decoder: Tensor, target: Tensor, weights: Tensor, cost: Tensor
    ) -> tuple[Tensor, Tensor]:
        # With the other processes' reconstructions taken from the target, the error is the whole SAE's.
        target = self._world.less_the_others(target, lambda: self.local.decode(code, decoder))
        return self.local.reconstruct(code, decoder, target, weights, cost)
