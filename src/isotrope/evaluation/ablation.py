"""Ablating latents from pooled texts, which for an affine decoder is a little linear algebra."""

from collections.abc import Sequence

import numpy as np
import torch

from isotrope.evaluation.pooling import PooledLatents
from isotrope.evaluation.prepared import PreparedTask, Probed
from isotrope.evaluation.residual_probes import Probe
from isotrope.evaluation.tasks import Problem

SIZES = 2, 5, 10, 20, 50, 100, 500
# SAEBench encodes padding as zero vectors and ablates those too, and it fills up a set with latents that have
# no effect on the probe's own class. The second figure does neither.
VARIANTS = "", "_corrected"


def clean_accuracy(prepared: PreparedTask, probe: Probe, test: Problem) -> np.ndarray:
    return prepared.accuracy(test, prepared.residual[test.texts] @ probe.weight + probe.bias > 0)


class Ablations:
    """Each source probe ranks the latents by how much they move its logit between its classes."""

    def __init__(
        self, prepared: PreparedTask, latents: PooledLatents, sources: Sequence[Probed], signed: bool
    ) -> None:
        self.prepared, self.latents = prepared, latents
        differences = latents.mean_differences([source.train for source in sources])
        alignment = np.stack([source.probe.weight for source in sources]) @ latents.decoder.T
        scores = differences.clip(0) * alignment if signed else np.abs(differences * alignment)
        self._sets = list(map(_ablated_sets, scores))
        self._pooled = latents.columns(np.concatenate([which for which, _ in self._sets]))

    def accuracy(self, source: int, probe: Probe, test: Problem) -> np.ndarray:
        """[variants, sizes, draws]: the probe's accuracy without that source's top latents."""
        (which, members), texts = self._sets[source], test.texts
        # [variants, sizes, latents]: what a unit of each ablated latent adds to the logit.
        effects = members * (self.latents.decoder[which] @ probe.weight)
        logits = (
            self.prepared.residual[texts] @ probe.weight + probe.bias - effects @ self._pooled(texts, which).T
        )
        logits[0] -= np.outer(effects[0] @ self.latents.at_zero[which], self.prepared.padding[texts])
        return self.prepared.accuracy(test, logits > 0)


def _ablated_sets(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The latents in any set, and [variants, sizes, latents] memberships."""
    # torch.topk, as in SAEBench, because it decides which of the latents that tie at 0 fill up a large set.
    tops = [
        torch.from_numpy(scores).topk(min(size, int(np.count_nonzero(scores)))).indices.numpy()
        for size in SIZES
    ]
    which = np.unique(np.concatenate(tops))
    members = np.array([np.isin(which, top) for top in tops])
    return which, np.stack([members, members & (scores[which] > 0)])


def named(pattern: str, draws: np.ndarray) -> dict[str, np.ndarray]:
    """[variants, sizes, draws] under SAEBench's keys."""
    return {
        pattern.format(size) + variant: draws[i, j]
        for i, variant in enumerate(VARIANTS)
        for j, size in enumerate(SIZES)
    }
