"""The weights that a run starts from. They do not depend on how latents are split between processes."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from isotrope.sae.batch import Batch
from isotrope.sae.jumprelu import above
from isotrope.sae.objective import Objective
from isotrope.sae.parameters import Weights
from isotrope.training.recipe import Recipe

# Keeps apart latents that start from copies of one token.
NOISE = 0.3
# A ReLU code starts this many times denser than it should end.
DENSER = 2


def _fill(matrices: list[Tensor], batch: Batch, width: int, draw: Callable[[int], Tensor]) -> None:
    """Unit rows, side by side. Every process draws all, a batch's worth at a time, and keeps its own."""
    own, size = batch.world.share(width), len(batch.x)
    for start in range(0, width, size):
        rows = draw(min(size, width - start))[max(own.start - start, 0) : max(own.stop - start, 0)]
        for matrix, part in zip(matrices, rows.split([each.shape[1] for each in matrices], 1), strict=True):
            matrix[max(start - own.start, 0) :][: len(rows)] = normalize(part)


def as_in_paper(weights: Weights, recipe: Recipe, batch: Batch, generator: torch.Generator) -> None:
    width, d = recipe.width, batch.x.shape[1]
    if recipe.arch == "relu":
        _fill([weights.decoder], batch, width, lambda count: torch.randn(count, d, generator=generator))
        weights.decoder *= 0.1
        biases = (torch.rand(width, generator=generator) * 2 - 1) * d**-0.5
        weights.b_enc.copy_(biases[batch.world.share(width)])
    else:
        _fill(
            [weights.decoder], batch, width, lambda count: torch.rand(count, d, generator=generator) * 2 - 1
        )
        weights.b_dec.copy_(batch.world.broadcast(geometric_median(batch.x), 0))
    weights.encoder.copy_(weights.decoder)


def from_data(
    weights: Weights,
    recipe: Recipe,
    objective: Objective,
    batch: Batch,
    more: Iterator[Tensor],
    generator: torch.Generator,
) -> None:
    """Each latent starts as one token's direction, with the encoder scaled to reconstruct best."""
    x, encoder, decoder = batch.x, weights.encoder, weights.decoder
    deviations = (torch.cat([x, batch.target], 1) if recipe.transcode else x).var(0).sqrt()

    def tokens(count: int) -> Tensor:
        noise = torch.randn(count, len(deviations), generator=generator).to(x.device) * deviations
        return normalize(next(more)[:count]) + NOISE * normalize(noise)

    _fill([encoder, decoder] if recipe.transcode else [decoder], batch, recipe.width, tokens)
    # Left as they are, the strongest directions would make all latents respond alike, and many would die.
    variances = x.var(0)
    evened = (variances / variances.mean() + 0.01).rsqrt()
    torch.mul(encoder if recipe.transcode else decoder, evened, out=encoder)

    k, thresholds = min(max(round(recipe.l0 or 64), 1), recipe.width), torch.zeros_like(weights.b_enc)
    # Starting sparse skips the slow, dense phase.
    if recipe.arch == "topk":
        code = batch.top_k(batch.sparse, encoder, weights.b_enc, k)
    elif recipe.arch == "relu":
        weights.b_enc.copy_(-_quantiles(x, encoder, DENSER * k / recipe.width))
        code = batch.sparse.positive(x, encoder, weights.b_enc)
    else:
        thresholds = _quantiles(x, encoder, k / recipe.width).clamp_min(0)
        code = above(batch.sparse, x, encoder, weights.b_enc, thresholds)
    decoded = batch.world.sum(batch.sparse.decode(code, decoder))
    scale = (batch.loss.inner(decoded, batch.target) / batch.loss(decoded)).nan_to_num(1, 1, 1).clamp(0.01, 4)
    encoder *= scale
    weights.b_enc.mul_(scale)
    objective.start(weights, thresholds * scale, batch.world)


def _quantiles(x: Tensor, encoder: Tensor, share: float) -> Tensor:
    """For each latent, the value that its projection exceeds on about this share of the tokens."""
    firing = min(max(round(share * len(x)), 2), len(x) // 2 + 1)
    # Between two tokens, so that rounding does not decide whether one fires.
    return torch.cat([(rows @ x.T).topk(firing).values[:, -2:].mean(1) for rows in encoder.split(4096)])


def geometric_median(points: Tensor) -> Tensor:
    """Weiszfeld's iteration."""
    median = points.mean(0)
    for _ in range(100):
        shares = 1 / (points - median).norm(dim=1).clamp_min(1e-12)
        previous, median = median, shares @ points / shares.sum()
        if (median - previous).norm() < 1e-5:
            break
    return median
