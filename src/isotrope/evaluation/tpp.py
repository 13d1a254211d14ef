"""Targeted probe perturbation: does ablating a class's latents hurt that class's probe alone?"""

from collections.abc import Iterator

import numpy as np

from isotrope.evaluation.ablation import Ablations, clean_accuracy, named
from isotrope.evaluation.intervals import Draws
from isotrope.evaluation.pooling import PooledLatents
from isotrope.evaluation.prepared import PreparedTask


def tpp(prepared: PreparedTask, latents: PooledLatents) -> Iterator[tuple[str, dict[str, Draws]]]:
    """Unlike SAEBench, a probe meets the same negatives before and after, so ablating nothing scores 0."""
    by_seed = prepared.class_probes
    ablations = Ablations(prepared, latents, [probed for row in by_seed for probed in row], signed=True)
    figures = []
    for seed, row in enumerate(by_seed):
        intended, unintended = np.zeros(1), np.zeros(1)
        for j, (_, test, probe) in enumerate(row):
            clean = clean_accuracy(prepared, probe, test)
            for c in range(len(row)):
                drop = (clean - ablations.accuracy(seed * len(row) + c, probe, test)) / len(row)
                if c == j:
                    intended = intended + drop
                else:
                    unintended = unintended + drop / (len(row) - 1)
        figures.append(
            named("tpp_threshold_{}_total_metric", intended - unintended)
            | named("tpp_threshold_{}_intended_diff_only", intended)
            | named("tpp_threshold_{}_unintended_diff_only", unintended)
        )
    yield prepared.task.name, prepared.over_seeds(figures)
