"""Each text's mean residual and mean latents: all that the probe metrics need of model and SAE."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from isotrope.activations.hooked_model import HookedModel
from isotrope.evaluation.cache import Shard
from isotrope.evaluation.tasks import Problem
from isotrope.kernels import SparseCode
from isotrope.kernels.matmul import linear
from isotrope.sae import SAE, TopK
from isotrope.whitening import Whitener

ENCODED_AT_ONCE = 2048


@dataclass(frozen=True)
class PooledLatents:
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


class Pooled(NamedTuple):
    residual: np.ndarray  # [texts, d] means; for a transcoder, of the output
    counts: np.ndarray  # [texts] tokens that count
    latents: list[PooledLatents]  # of each SAE


def pool(shards: Iterable[Shard], hooked: HookedModel, saes: Sequence[SAE]) -> Pooled:
    """One pass over a task's activations serves all SAEs."""
    texts, means, counts = [], [], []
    parts: list[list[sparse.csr_array]] = [[] for _ in saes]
    for shard in shards:
        kept, _ = hooked.kept(shard.x, shard.tokens)
        rows, owners = shard.x[kept], torch.repeat_interleave(shard.lengths)[kept]
        count, target = owners.bincount(minlength=len(shard.lengths)), hooked.layout.targets(rows)
        sums = _add(target.new_zeros(len(count), target.shape[1]), owners, target)
        texts.append(shard.texts)
        means.append((sums / count.clamp_min(1)[:, None]).cpu().numpy())
        counts.append(count.cpu().numpy())
        for sae, own in zip(saes, parts, strict=True):
            own.append(_mean_latents(sae, hooked.layout.inputs(rows), owners, count))
    order = np.argsort(np.concatenate(texts))
    latents = [_pooled_latents(sae, sparse.vstack(parts.pop(0), format="csr")[order]) for sae in saes]
    return Pooled(np.concatenate(means)[order], np.concatenate(counts)[order], latents)


def _mean_latents(sae: SAE, x: Tensor, owners: Tensor, counts: Tensor) -> sparse.csr_array:
    sums = x.new_zeros(len(counts) * sae.width)
    # Each call prepares the encoder again. Only TopK's codes are sure to stay small.
    size = ENCODED_AT_ONCE * (8 if isinstance(sae.activation, TopK) else 1)
    for rows, owner in zip(x.split(size), owners.split(size), strict=True):
        code = sae.encode(rows, sparse=True)
        _add(sums, owner[code.tokens()] * sae.width + code.latents, code.values)
    return _as_scipy(SparseCode.from_dense(sums.view(len(counts), -1).div_(counts.clamp_min(1)[:, None])))


def unit_latents(sae: SAE, x: Tensor) -> sparse.csr_array:
    """[rows, width], at the scale at which each raw-space decoder row has norm 1."""
    code, norms = sae.encode(x.to(sae.device), sparse=True), sae.W_dec.detach().norm(dim=1)
    latents = _as_scipy(code.with_values(code.values * code.per_entry(norms)))
    latents.eliminate_zeros()
    return latents


def _as_scipy(code: SparseCode) -> sparse.csr_array:
    parts = code.values, code.latents, code.offsets
    return sparse.csr_array(tuple(each.cpu().numpy() for each in parts), code.shape)


def _pooled_latents(sae: SAE, pooled: sparse.csr_array) -> PooledLatents:
    decoder, at_zero = sae.W_dec.detach().cpu(), sae.encode(torch.zeros(1, sae.d_in))[0].cpu()
    scale = (
        linear(decoder, sae.whitener.matrix.float()).norm(dim=1)
        if isinstance(sae.whitener, Whitener)
        else torch.ones(sae.width)
    )
    return PooledLatents(pooled, decoder.numpy(), at_zero.numpy(), scale.numpy())


def _add(sums: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """Each form adds in a fixed order on its device, so that results repeat."""
    return (
        sums.index_put_((places,), values, accumulate=True)
        if sums.is_cuda
        else sums.index_add_(0, places, values)
    )
