"""What the hand-written gradients share.

An architecture's `gradients(batch, out)` overwrites `out` with the gradients of its `loss`, but for b_dec and
the skip connection, which the trainer derives from what it returns.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from isotrope.architectures.batch import Batch
from isotrope.architectures.parameters import Gradients
from isotrope.kernels import FiringStats
from isotrope.kernels.sharded import Code

# Kernels skip entries of 0. One of this value adds nothing to the output either, but gets its gradient.
NEGLIGIBLE = 1e-20


class StepOutput(NamedTuple):
    error: Tensor  # [tokens, d_out] reconstruction − target
    d_output: Tensor  # the gradient there
    firing: FiringStats
    d_projection: Tensor | None = None  # at x @ encoder.T and summed over tokens, where that is not b_enc's


def output_gradient(batch: Batch, error: Tensor, scale: Tensor | float = 1.0) -> Tensor:
    """Of scale·`batch.mse`."""
    gradient = batch.squared_error.weighted(error).mul_(2 * scale / len(error))
    return gradient.add_(batch.downstream(error) * scale).div_(2) if batch.downstream else gradient


def through_decoder(
    batch: Batch, code: Code, scale: Tensor | float = 1.0, cost: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """For scale·mse + mean Σ cost·code: the error, and the gradients at the output and at each entry."""
    kernels, decoder, tokens = batch.kernels, batch.decoder, len(batch.x)
    cost = torch.zeros_like(batch.b_enc) if cost is None else cost / tokens
    if batch.squared_error.weights.ndim == 1 and not batch.downstream:
        weights = batch.squared_error.weights * (2 * scale / tokens)
        error, d_code = kernels.reconstruct(code, decoder, batch.target, weights, cost)
        return error, error * weights, d_code
    error = kernels.decode(code, decoder).sub_(batch.target)
    d_output = output_gradient(batch, error, scale)
    return error, d_output, kernels.local.decode_backward(code, decoder, d_output, cost)


def to_weights(batch: Batch, out: Gradients, code: Code, d_pre: Tensor, d_output: Tensor) -> FiringStats:
    """Set the gradients of both matrices and of b_enc."""
    firing = batch.kernels.local.gradients(code, d_pre, batch.x, d_output, out.encoder, out.decoder)
    out.b_enc.copy_(firing.d_bias)
    return firing


def backward(
    batch: Batch, out: Gradients, code: Code, scale: Tensor | float = 1.0, cost: Tensor | None = None
) -> StepOutput:
    """`through_decoder` and `to_weights`, for a code whose values are the pre-activations."""
    error, d_output, d_code = through_decoder(batch, code, scale, cost)
    return StepOutput(error, d_output, to_weights(batch, out, code, d_code, d_output))
