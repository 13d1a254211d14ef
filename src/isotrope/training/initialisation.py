"""The weights that a run starts from."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from isotrope.kernels import PortableKernels
from isotrope.sae.objective import Weights
from isotrope.training.recipe import Recipe

# Keeps apart latents that start from copies of one token.
NOISE = 0.3
# A ReLU code starts this many times denser than it should end.
DENSER = 2


def as_in_paper(weights: Weights, recipe: Recipe, first_batch: Tensor, generator: torch.Generator) -> None:
    width, d = weights.decoder.shape
    if recipe.arch == "relu":
        weights.decoder.copy_(normalize(torch.randn(width, d, generator=generator))).mul_(0.1)
        weights.b_enc.copy_(torch.rand(width, generator=generator) * 2 - 1).mul_(d**-0.5)
    else:
        weights.decoder.copy_(normalize(torch.rand(width, d, generator=generator) * 2 - 1))
        weights.b_dec.copy_(geometric_median(first_batch))
    weights.encoder.copy_(weights.decoder)


def from_data(
    weights: Weights,
    recipe: Recipe,
    batches: Iterator[Tensor],
    loss_weights: Tensor,
    kernels: PortableKernels,
    generator: torch.Generator,
) -> None:
    """Each latent starts as one token's direction, with the encoder scaled to reconstruct best.

    `batches` must not end.
    """
    x = next(batches)
    for rows, tokens in zip(weights.decoder.split(len(x)), batches, strict=False):
        noise = torch.randn(rows.shape, generator=generator).to(x.device) * x.std(0)
        rows.copy_(normalize(normalize(tokens[: len(rows)]) + NOISE * normalize(noise)))
    # Left as they are, the strongest directions would make all latents respond alike, and many would die.
    variances = x.var(0)
    torch.mul(weights.decoder, (variances / variances.mean() + 0.01).rsqrt(), out=weights.encoder)

    k = min(max(round(recipe.l0 or 64), 1), recipe.width)
    if recipe.arch == "relu":
        # Starting sparse skips the slow, dense phase. Each latent fires on the same share of tokens.
        firing = min(max(round(DENSER * k / recipe.width * len(x)), 2), len(x) // 2 + 1)
        for rows, bias in zip(weights.encoder.split(4096), weights.b_enc.split(4096), strict=True):
            bias.copy_(-(rows @ x.T).topk(firing).values[:, -1])
        code = kernels.positive(x, weights.encoder, weights.b_enc)
    else:
        code = kernels.top_k(x, weights.encoder, weights.b_enc, k)
    decoded = code.times(weights.decoder)
    scale = ((decoded * x).sum(0) @ loss_weights / (decoded.square().sum(0) @ loss_weights)).nan_to_num(
        1, 1, 1
    )
    weights.encoder *= scale.clamp(0.01, 4)
    weights.b_enc *= scale.clamp(0.01, 4)


def geometric_median(points: Tensor) -> Tensor:
    """Weiszfeld's iteration."""
    median = points.mean(0)
    for _ in range(100):
        shares = 1 / (points - median).norm(dim=1).clamp_min(1e-12)
        previous, median = median, shares @ points / shares.sum()
        if (median - previous).norm() < 1e-5:
            break
    return median
