"""A batch in training, with the operations that a loss is written in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from isotrope.kernels import SparseCode, autograd
from isotrope.kernels.cross_layer import CrossLayerKernels, decoder_block
from isotrope.kernels.dead_latents import DeadLatents
from isotrope.kernels.matmul import linear
from isotrope.kernels.sharded import ShardedKernels

Latents = Tensor | SparseCode
# From the error to the gradient of a further loss, which takes the place of half of the reconstruction loss.
Downstream = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class SquaredError:
    """The mean over tokens of errorᵀ·weights·error. The weights say in which space it is taken."""

    weights: Tensor  # [d] if that matrix is diagonal, as in the PCA basis; otherwise [d, d]

    def weighted(self, error: Tensor) -> Tensor:
        return error * self.weights if self.weights.ndim == 1 else linear(error, self.weights)

    def inner(self, a: Tensor, b: Tensor) -> Tensor:
        if self.weights.ndim == 1:
            return (a * b).mean(0) @ self.weights
        return (a * self.weighted(b)).mean(0).sum()

    def __call__(self, error: Tensor) -> Tensor:
        return self.inner(error, error)


def firing_counts(latents: Latents) -> Tensor:
    """[width]: on how many tokens each latent is not 0."""
    if isinstance(latents, SparseCode):
        return latents.per_latent((latents.values != 0).float())[0]
    return (latents != 0).sum(0).float()


@dataclass
class Batch:
    """All is in whitened space. b_dec and any skip connection are already taken from `target`."""

    x: Tensor  # [tokens, d_in] what the encoder reads
    target: Tensor  # [tokens, d_out] what the latents should decode to: x itself, but for a transcoder
    encoder: Tensor  # [width, d_in]
    b_enc: Tensor  # [width]
    decoder: Tensor  # [width, d_out]
    step: int
    squared_error: SquaredError
    dead: DeadLatents
    kernels: ShardedKernels
    downstream: Downstream | None = None
    output: Tensor | None = None  # the SAE's own x_hat, to which `downstream` applies

    @cached_property
    def pre_activations(self) -> Tensor:
        """[tokens, width], dense."""
        return linear(self.x, self.encoder, self.b_enc)

    def top_k(self, k: int) -> SparseCode:
        """Each token's k largest pre-activations, as far as they are positive."""
        with torch.no_grad():
            code = self.kernels.top_k(self.x, self.encoder, self.b_enc, k)
        return self._tracked(code)

    def above(self, floors: Tensor | float = 0.0) -> SparseCode:
        """The pre-activations above a floor of at least 0, or one for each latent. Floors get no gradient."""
        with torch.no_grad():
            code = self.kernels.backend.above(
                self.x, self.encoder, self.b_enc, torch.zeros_like(self.b_enc) + floors
            )
        return self._tracked(code)

    def select(self, choose: Callable[[Tensor], Tensor]) -> SparseCode:
        """The pre-activations that `choose` picks. It maps [n, width] of them to [n, k] indices."""
        backend = self.kernels.backend
        with torch.no_grad():
            chosen = torch.cat(
                [choose(pre) for pre in backend.pre_activations(self.x, self.encoder, self.b_enc)]
            )
            code = SparseCode.from_rows(chosen, torch.ones_like(chosen), len(self.encoder))
            code = code.with_values(autograd.at_entries(backend, code, self.x, self.encoder, self.b_enc))
        return self._tracked(code)

    def _tracked(self, code: SparseCode) -> SparseCode:
        return autograd.tracked(self.kernels.backend, code, self.x, self.encoder, self.b_enc)

    def decode(self, latents: Latents) -> Tensor:
        if isinstance(latents, SparseCode):
            return autograd.decode(self.kernels.backend, latents, self.decoder)
        return latents @ self.decoder

    def mse(self, x_hat: Tensor) -> Tensor:
        """The reconstruction loss. Predicting the mean scores about 1."""
        error = x_hat - self.target
        if self.downstream is None or x_hat is not self.output:
            return self.squared_error(error)
        with torch.no_grad():
            gradient = self.downstream(error.detach())
        return (self.squared_error(error) + (error * gradient).sum()) / 2

    def each_layer(self) -> list[Self]:
        """Of a cross-layer transcoder: each layer's latents, with what they write to their own layer."""
        if not isinstance(backend := self.kernels.backend, CrossLayerKernels):
            return [self]
        layers, kernels = backend.layers, replace(self.kernels, backend=backend.inner)
        blocks = self.decoder.split(len(self.encoder) // layers)
        return [
            replace(
                self,
                x=self.x.chunk(layers, 1)[layer].contiguous(),
                target=self.target.chunk(layers, 1)[layer],
                encoder=self.encoder.chunk(layers)[layer],
                b_enc=self.b_enc.chunk(layers)[layer],
                decoder=blocks[decoder_block(layer, layer)],
                squared_error=SquaredError(self.squared_error.weights.chunk(layers)[layer]),
                kernels=kernels,
            )
            for layer in range(layers)
        ]

    def at_density(self, density: float) -> Self:
        """With the faster kernels for a code in which this share of the latents fire."""
        return replace(self, kernels=self.kernels.at_density(density))
