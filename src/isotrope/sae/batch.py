"""A batch in training, with the loss and the backward pass that all architectures share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from isotrope.kernels import DenseKernels, PortableKernels, SparseCode, Usage
from isotrope.kernels.product import linear
from isotrope.sae.parameters import Gradients
from isotrope.world import World

# The value of an entry that adds nothing to the output, but whose gradient is wanted.
TRACE = 1e-20


@dataclass(frozen=True)
class Loss:
    """The mean over tokens of errorᵀ·weights·error."""

    weights: Tensor  # [d] if that matrix is diagonal, as in the PCA basis; otherwise [d, d]

    def weighted(self, error: Tensor) -> Tensor:
        return error * self.weights if self.weights.ndim == 1 else linear(error, self.weights)

    def inner(self, a: Tensor, b: Tensor) -> Tensor:
        if self.weights.ndim == 1:
            return (a * b).mean(0) @ self.weights
        return (a * self.weighted(b)).mean(0).sum()

    def __call__(self, error: Tensor) -> Tensor:
        return self.inner(error, error)


class Backward(NamedTuple):
    error: Tensor  # [tokens, d] reconstruction − target
    d_output: Tensor  # [tokens, d] the gradient there
    d_code: Tensor  # and at each entry that fired


class Fit(NamedTuple):
    error: Tensor
    d_output: Tensor
    usage: Usage


@dataclass
class Batch:
    x: Tensor  # [tokens, d_in] what the encoder reads
    target: Tensor  # [tokens, d_out] what the latents should decode to: x itself, but for a transcoder
    loss: Loss
    step: int
    sparse: PortableKernels
    dense: DenseKernels
    world: World
    # From the error to the gradient of a further loss, which takes the place of half of `loss`.
    downstream: Callable[[Tensor], Tensor] | None = None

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

    def output_gradient(self, error: Tensor, scale: Tensor | float = 1.0, auxiliary: bool = False) -> Tensor:
        """Of scale·loss. An auxiliary reconstruction is not the SAE's output, and never goes downstream."""
        gradient = self.loss.weighted(error).mul_(2 * scale / len(error))
        if auxiliary or self.downstream is None:
            return gradient
        return gradient.add_(self.downstream(error) * scale).div_(2)

    def backward(
        self,
        kernels: Any,
        code: Any,
        decoder: Tensor,
        target: Tensor | None = None,
        scale: Tensor | float = 1.0,
        cost: Tensor | None = None,
    ) -> Backward:
        """For scale·loss + mean Σ cost·code. Giving a target marks an auxiliary loss."""
        tokens, auxiliary = len(self.x), target is not None
        target = self.target if target is None else target
        cost = decoder.new_zeros(len(decoder)) if cost is None else cost / tokens
        if self.loss.weights.ndim == 1 and (auxiliary or self.downstream is None):
            weights = self.loss.weights * (2 * scale / tokens)
            # With the other processes' reconstructions taken from the target, the error is the whole SAE's.
            target = self.world.less_the_others(target, lambda: kernels.decode(code, decoder))
            error, d_code = kernels.reconstruct(code, decoder, target, weights, cost)
            return Backward(error, error * weights, d_code)
        error = self.world.sum(kernels.decode(code, decoder)).sub_(target)
        d_output = self.output_gradient(error, scale, auxiliary)
        return Backward(error, d_output, kernels.pull_back(code, decoder, d_output, cost))

    def fill(self, out: Gradients, kernels: Any, code: Any, d_pre: Tensor, d_output: Tensor) -> Usage:
        """Overwrite the gradients of both matrices and of b_enc."""
        out.encoder.reset()
        out.decoder.reset()
        usage = kernels.gradients(code, d_pre, self.x, d_output, out.encoder, out.decoder)
        out.b_enc.copy_(usage.d_bias)
        return usage

    def fit(self, out: Gradients, kernels: Any, code: Any, decoder: Tensor, **loss: Any) -> Fit:
        """`backward` and `fill`, for a code whose values are the pre-activations."""
        error, d_output, d_code = self.backward(kernels, code, decoder, **loss)
        return Fit(error, d_output, self.fill(out, kernels, code, d_code, d_output))

    def l0(self, usage: Usage) -> Tensor:
        return self.world.sum(usage.count.sum()) / len(self.x)
