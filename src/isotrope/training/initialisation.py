"""The weights that a run starts from. They do not depend on how latents are split between processes."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from isotrope.sae.objective import Batch, Weights
from isotrope.training.recipe import Recipe

# Keeps apart latents that start from copies of one token.
NOISE = 0.3
# A ReLU code starts this many times denser than it should end.
DENSER = 2


def _fill(decoder: Tensor, batch: Batch, width: int, draw: Callable[[int], Tensor]) -> None:
    """Every process draws all rows, a batch's worth at a time, and keeps its own."""
    own, size = batch.world.share(width), len(batch.x)
    for start in range(0, width, size):
        rows = draw(min(size, width - start))[max(own.start - start, 0) : max(own.stop - start, 0)]
        decoder[max(start - own.start, 0) :][: len(rows)] = normalize(rows)


def as_in_paper(weights: Weights, recipe: Recipe, batch: Batch, generator: torch.Generator) -> None:
    width, d = recipe.width, batch.x.shape[1]
    if recipe.arch == "relu":
        _fill(weights.decoder, batch, width, lambda count: torch.randn(count, d, generator=generator))
        weights.decoder *= 0.1
        biases = (torch.rand(width, generator=generator) * 2 - 1) * d**-0.5
        weights.b_enc.copy_(biases[batch.world.share(width)])
    else:
        _fill(weights.decoder, batch, width, lambda count: torch.rand(count, d, generator=generator) * 2 - 1)
        weights.b_dec.copy_(batch.world.broadcast(geometric_median(batch.x), 0))
    weights.encoder.copy_(weights.decoder)


def from_data(
    weights: Weights, recipe: Recipe, batch: Batch, more: Iterator[Tensor], generator: torch.Generator
) -> None:
    """Each latent starts as one token's direction, with the encoder scaled to reconstruct best."""
    x, variances = batch.x, batch.x.var(0)

    def tokens(count: int) -> Tensor:
        noise = torch.randn(count, x.shape[1], generator=generator).to(x.device) * variances.sqrt()
        return normalize(next(more)[:count]) + NOISE * normalize(noise)

    _fill(weights.decoder, batch, recipe.width, tokens)
    # Left as they are, the strongest directions would make all latents respond alike, and many would die.
    torch.mul(weights.decoder, (variances / variances.mean() + 0.01).rsqrt(), out=weights.encoder)

    k = min(max(round(recipe.l0 or 64), 1), recipe.width)
    if recipe.arch == "relu":
        # Starting sparse skips the slow, dense phase. Each latent fires on the same share of tokens.
        firing = min(max(round(DENSER * k / recipe.width * len(x)), 2), len(x) // 2 + 1)
        for rows, bias in zip(weights.encoder.split(4096), weights.b_enc.split(4096), strict=True):
            bias.copy_(-(rows @ x.T).topk(firing).values[:, -1])
        code = batch.sparse.positive(x, weights.encoder, weights.b_enc)
    else:
        code = batch.top_k(batch.sparse, weights.encoder, weights.b_enc, k)
    decoded = batch.world.sum(batch.sparse.decode(code, weights.decoder))
    best = (decoded * x).mean(0) @ batch.loss_weights / batch.loss(decoded)
    scale = best.nan_to_num(1, 1, 1).clamp(0.01, 4)
    weights.encoder *= scale
    weights.b_enc *= scale


def geometric_median(points: Tensor) -> Tensor:
    """Weiszfeld's iteration."""
    median = points.mean(0)
    for _ in range(100):
        shares = 1 / (points - median).norm(dim=1).clamp_min(1e-12)
        previous, median = median, shares @ points / shares.sum()
        if (median - previous).norm() < 1e-5:
            break
    return median
