"""What an architecture has to supply for training, and what it is given."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor

from isotrope.kernels import DenseKernels, PortableKernels, RowGradient, SparseCode, Usage
from isotrope.world import World


@dataclass
class Weights:
    """One process's latents of an SAE in the space that it trains in, or one of Adam's moments of them."""

    encoder: Tensor  # [width, d]
    decoder: Tensor  # [width, d]
    b_enc: Tensor  # [width]
    b_dec: Tensor  # [d]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(vars(self).values())


@dataclass
class Gradients:
    encoder: RowGradient
    decoder: RowGradient
    b_enc: Tensor
    b_dec: Tensor


class Fit(NamedTuple):
    error: Tensor  # [tokens, d] reconstruction − target
    usage: Usage


@dataclass
class Batch:
    """The reconstruction loss is the mean over tokens of Σ loss_weights·error²."""

    x: Tensor  # [tokens, d] whitened, less b_dec
    loss_weights: Tensor  # [d]
    step: int
    sparse: PortableKernels
    dense: DenseKernels
    world: World

    def kernels(self, density: float) -> Any:
        """The faster kernels for a code in which this share of the latents fire."""
        return self.dense if density > self.sparse.dense_above else self.sparse

    def top_k(self, kernels: Any, encoder: Tensor, bias: Tensor, k: int) -> Any:
        """This process's part of the k largest pre-activations of all processes."""
        own = self.sparse.top_k(self.x, encoder, bias, min(k, len(encoder)))
        latents, values = (
            own.latents.view(len(self.x), -1),
            self.world.among_largest(own.values.view(len(self.x), -1), k),
        )
        return (self.dense.spread if kernels is self.dense else SparseCode.from_rows)(
            latents, values, len(encoder)
        )

    def loss(self, error: Tensor) -> Tensor:
        return error.square().mean(0) @ self.loss_weights

    def fit(
        self,
        kernels: Any,
        code: Any,
        decoder: Tensor,
        gradients: Gradients,
        target: Tensor,
        scale: Tensor | float = 1.0,
        cost: Tensor | None = None,
    ) -> Fit:
        """Overwrite `gradients` with those of scale·loss + mean Σ cost·code, but for b_dec's."""
        tokens = len(self.x)
        weights = self.loss_weights * (2 * scale / tokens)
        cost = decoder.new_zeros(len(decoder)) if cost is None else cost / tokens
        # With the other processes' reconstructions taken from the target, the error is the whole SAE's.
        target = self.world.less_the_others(target, lambda: kernels.decode(code, decoder))
        gradients.encoder.reset()
        gradients.decoder.reset()
        error, d_pre = kernels.reconstruct(code, decoder, target, weights, cost)
        usage = kernels.gradients(code, d_pre, self.x, error * weights, gradients.encoder, gradients.decoder)
        gradients.b_enc.copy_(usage.d_bias)
        return Fit(error, usage)


class Rule(Protocol):
    """Which latents of a trained SAE fire."""

    name: ClassVar[str]

    def activate(self, pre: Tensor) -> Tensor:
        """Dense and differentiable."""

    def select(self, kernels: PortableKernels, x: Tensor, encoder: Tensor, bias: Tensor) -> SparseCode:
        """The same, as a sparse code."""


class Objective(Protocol):
    """An architecture in training."""

    rule: Rule
    state: dict[str, Tensor]  # saved in checkpoints

    def prepare(self, idle: Tensor, tokens_ahead: int, world: World) -> None:
        """Called between steps, where reading from the device is allowed.

        `idle` counts the tokens since each latent last fired. The next call comes within `tokens_ahead`.
        """

    def shape(self, step: int) -> Hashable:
        """Equal for steps that launch the same kernels on the same tensors; None if this one is unique."""

    def gradients(self, batch: Batch, weights: Weights, out: Gradients, idle: Tensor) -> Fit:
        """Overwrite `out`, but for b_dec's gradient, which the trainer derives."""

    def report(self) -> dict[str, float]:
        """Figures for the log."""
