"""Each text's mean residual and mean latents: all that the probe metrics need of model and SAE."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from isotrope.activations.exclusion import Exclusion
from isotrope.evaluation.cache import Shard
from isotrope.evaluation.tasks import Problem
from isotrope.kernels import SparseCode
from isotrope.kernels.product import linear
from isotrope.sae import SAE

ENCODED_AT_ONCE = 2048


@dataclass(frozen=True)
class Latents:
    pooled: sparse.csr_array  # [texts, width]
    decoder: np.ndarray  # [width, d] in raw space
    at_zero: np.ndarray  # [width] the latents of a zero vector
    training_scale: np.ndarray  # [width] turns latents into those of the space that they were trained in

    @cached_property
    def norms(self) -> np.ndarray:
        return np.linalg.norm(self.decoder, axis=1)

    def mean_differences(self, problems: Sequence[Problem]) -> np.ndarray:
        """[problems, width]: the mean over positives less the mean over negatives."""
        return (_averager(problems, self.pooled.shape[0], sign=-1) @ self.pooled).toarray()

    def deviations(self, problems: Sequence[Problem]) -> np.ndarray:
        """[problems, width]: the standard deviation over each problem's texts."""
        mean = _averager(problems, self.pooled.shape[0], sign=1) / 2
        return np.sqrt(
            ((mean @ self.pooled.power(2)).toarray() - (mean @ self.pooled).toarray() ** 2).clip(0)
        )

    def columns(self, latents: np.ndarray) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """A quick dense lookup by (texts, latents), for latents among those given."""
        held = np.unique(latents)
        part = self.pooled[:, held]
        return lambda texts, wanted: part[texts][:, np.searchsorted(held, wanted)].toarray()


def _averager(problems: Sequence[Problem], texts: int, sign: int) -> sparse.csr_array:
    shares = [np.where(each.labels, 1 / len(each.positives), sign / len(each.negatives)) for each in problems]
    starts = np.cumsum([0, *map(len, shares)]).astype(np.int32)
    places = np.concatenate([each.texts for each in problems]).astype(np.int32)
    return sparse.csr_array(
        (np.concatenate(shares).astype(np.float32), places, starts), (len(problems), texts)
    )


def _kept(shard: Shard, exclusion: Exclusion) -> tuple[Tensor, Tensor, Tensor]:
    """The activations that count, the text of each, and each text's number of them."""
    kept, _ = exclusion.apply(shard.x, shard.tokens)
    owners = torch.repeat_interleave(shard.lengths)[kept]
    return shard.x[kept], owners, owners.bincount(minlength=len(shard.lengths))


def pool_residual(shards: Iterable[Shard], exclusion: Exclusion) -> tuple[np.ndarray, np.ndarray]:
    """[texts, d] means, and [texts] numbers of tokens. For a transcoder, they are of the output."""
    texts, means, counts = [], [], []
    for shard in shards:
        x, owners, count = _kept(shard, exclusion)
        x = x[:, exclusion.input_columns :]
        sums = _add(x.new_zeros(len(count), x.shape[1]), owners, x)
        texts.append(shard.texts)
        means.append((sums / count.clamp_min(1)[:, None]).cpu().numpy())
        counts.append(count.cpu().numpy())
    order = np.argsort(np.concatenate(texts))
    return np.concatenate(means)[order], np.concatenate(counts)[order]


def pool_latents(sae: SAE, shards: Iterable[Shard], exclusion: Exclusion) -> Latents:
    texts, parts = [], []
    for shard in shards:
        x, owners, count = _kept(shard, exclusion)
        sums = x.new_zeros(len(count) * sae.width)
        for rows, owner in zip(x.split(ENCODED_AT_ONCE), owners.split(ENCODED_AT_ONCE), strict=True):
            code = sae.encode(sae.sides(rows)[0], sparse=True)
            _add(sums, owner[code.tokens()] * sae.width + code.latents, code.values)
        means = SparseCode.from_dense(sums.view(len(count), -1).div_(count.clamp_min(1)[:, None]))
        texts.append(shard.texts)
        parts.append(
            sparse.csr_array(
                tuple(each.cpu().numpy() for each in (means.values, means.latents, means.offsets)),
                means.shape,
            )
        )
    pooled = sparse.vstack(parts, format="csr")
    del parts
    at_zero = sae.encode(torch.zeros(sae.d_in)).cpu().numpy()
    decoder = sae.W_dec.detach().cpu()
    scale = np.ones(sae.width, np.float32)
    if sae.whitener:
        scale = linear(decoder, sae.whitener.matrix.float()).norm(dim=1).numpy()
    return Latents(pooled[np.argsort(np.concatenate(texts))], decoder.numpy(), at_zero, scale)


def _add(sums: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """Each form adds in a fixed order on its device, so that results repeat."""
    return (
        sums.index_put_((places,), values, accumulate=True)
        if sums.is_cuda
        else sums.index_add_(0, places, values)
    )
