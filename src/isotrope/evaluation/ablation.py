"""Ablating latents from pooled texts, which for an affine decoder is a little linear algebra."""

from collections.abc import Sequence

import numpy as np

from isotrope.evaluation.pooling import Latents
from isotrope.evaluation.prepared import PreparedTask, Probed
from isotrope.evaluation.residual_probes import Probe
from isotrope.evaluation.tasks import Problem

SIZES = 2, 5, 10, 20, 50, 100, 500
# SAEBench encodes padding as zero vectors and then ablates those too. The second figure leaves them out.
VARIANTS = "", "_corrected"


def clean_accuracy(prepared: PreparedTask, probe: Probe, test: Problem) -> np.ndarray:
    return prepared.accuracy(test, prepared.residual[test.texts] @ probe.weight + probe.bias > 0)


class Ablations:
    """Each source probe ranks the latents by how much they move its logit between its classes."""

    def __init__(
        self, prepared: PreparedTask, latents: Latents, sources: Sequence[Probed], signed: bool
    ) -> None:
        self.prepared, self.latents = prepared, latents
        differences = latents.mean_differences([source.train for source in sources])
        alignment = np.stack([source.probe.weight for source in sources]) @ latents.decoder.T
        scores = differences.clip(0) * alignment if signed else np.abs(differences * alignment)
        self._ranked = [
            np.argsort(-row, kind="stable")[: min(max(SIZES), np.count_nonzero(row))] for row in scores
        ]
        self._pooled = latents.columns(np.concatenate(self._ranked))

    def accuracy(self, source: int, probe: Probe, test: Problem) -> np.ndarray:
        """[variants, sizes, draws]: the probe's accuracy without that source's top latents."""
        ranked, texts = self._ranked[source], test.texts
        # [latents, sizes]: what a unit of each latent adds to the logit, if it is among those ablated.
        effects = (self.latents.decoder[ranked] @ probe.weight)[:, None] * (
            np.arange(len(ranked))[:, None] < SIZES
        )
        logits = (
            self.prepared.residual[texts] @ probe.weight
            + probe.bias
            - (self._pooled(texts, ranked) @ effects).T
        )
        leak = np.outer(self.latents.at_zero[ranked] @ effects, self.prepared.padding[texts])
        return self.prepared.accuracy(test, np.stack([logits - leak, logits]) > 0)


def named(pattern: str, draws: np.ndarray) -> dict[str, np.ndarray]:
    """[variants, sizes, draws] under SAEBench's keys."""
    return {
        pattern.format(size) + variant: draws[i, j]
        for i, variant in enumerate(VARIANTS)
        for j, size in enumerate(SIZES)
    }
