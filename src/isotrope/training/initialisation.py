"""The weights that a run starts from. They do not depend on how latents are split between processes."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from isotrope.training.coupling import encoder_gains
from isotrope.training.trainer import Trainer

# Keeps apart latents that start from copies of one token.
NOISE = 0.3


@torch.no_grad()
def initialise(trainer: Trainer, batches: Iterable[Tensor]) -> None:
    """Takes one batch, and from data then a token for each latent."""
    generator, whitened = torch.Generator().manual_seed(trainer.recipe.seed), map(trainer.whiten, batches)
    if trainer.recipe.initialisation == "data":
        _from_data(trainer, whitened, generator)
    else:
        _at_random(trainer, next(whitened), generator)


def _fill(trainer: Trainer, matrices: list[Tensor], draw: Callable[[int], Tensor]) -> None:
    """Unit rows, side by side. Every process draws all, a batch's worth at a time, and keeps its own."""
    own, width, size = trainer.own_latents, trainer.recipe.width, trainer.recipe.batch_size
    for start in range(0, width, size):
        rows = draw(min(size, width - start))[max(own.start - start, 0) : max(own.stop - start, 0)]
        for matrix, part in zip(matrices, rows.split([each.shape[1] for each in matrices], 1), strict=True):
            matrix[max(start - own.start, 0) :][: len(rows)] = normalize(part)


def _at_random(trainer: Trainer, z: Tensor, generator: torch.Generator) -> None:
    """As the paper starts its ReLU SAEs (gaussian) and its TopK SAEs (uniform)."""
    weights, d = trainer.weights, z.shape[1]
    if trainer.recipe.initialisation == "gaussian":
        _fill(trainer, [weights.decoder], lambda count: torch.randn(count, d, generator=generator))
        weights.decoder *= 1.0 if trainer.recipe.unit_decoder else 0.1
        biases = (torch.rand(trainer.recipe.width, generator=generator) * 2 - 1) * d**-0.5
        weights.b_enc.copy_(biases[trainer.own_latents])
    else:
        _fill(trainer, [weights.decoder], lambda count: torch.rand(count, d, generator=generator) * 2 - 1)
        weights.b_dec.copy_(trainer.world.broadcast(geometric_median(z), 0))
    weights.encoder.copy_(weights.decoder)


def _from_data(trainer: Trainer, whitened: Iterator[Tensor], generator: torch.Generator) -> None:
    """Each latent starts as one token's direction."""
    layout, batch = trainer.space.layout, trainer.batch(z := next(whitened))
    layers = batch.each_layer()
    deviations = z.var(0).sqrt()

    def tokens(count: int) -> Tensor:
        noise = torch.randn(count, len(deviations), generator=generator).to(z.device) * deviations
        rows = normalize(next(whitened)[:count]) + NOISE * normalize(noise)
        return torch.cat([layout.inputs(rows), layout.targets(rows)], 1)

    # What a latent writes to later layers starts at 0.
    _fill(trainer, [own.encoder for own in layers] + [own.decoder for own in layers], tokens)
    for own in layers:
        own.encoder *= encoder_gains(own.x.var(0))
    with trainer.seeded():
        trainer.architecture.start(batch)


def geometric_median(points: Tensor) -> Tensor:
    """Weiszfeld's iteration."""
    median = points.mean(0)
    for _ in range(100):
        shares = 1 / (points - median).norm(dim=1).clamp_min(1e-12)
        previous, median = median, shares @ points / shares.sum()
        if (median - previous).norm() < 1e-5:
            break
    return median
