"""Spurious correlation removal: does ablating one signal's latents free a biased probe of it?"""

from collections.abc import Iterator

import numpy as np

from isotrope.evaluation.ablation import Ablations, clean_accuracy, named
from isotrope.evaluation.intervals import Draws
from isotrope.evaluation.pooling import PooledLatents
from isotrope.evaluation.prepared import PreparedTask, Probed

SMALLEST_GAP = 0.001


def scr(prepared: PreparedTask, latents: PooledLatents) -> Iterator[tuple[str, dict[str, Draws] | str]]:
    task = prepared.task
    for pair, probes in zip(task.pairs, prepared.pair_probes, strict=True):
        yield (
            task.name if pair.name in task.name else f"{task.name}: {pair.name}",
            scr_of_pair(prepared, latents, probes),
        )


def scr_of_pair(
    prepared: PreparedTask, latents: PooledLatents, by_seed: list[list[Probed]]
) -> dict[str, Draws] | str:
    """One pair's figures, or why it has none."""
    ablations = Ablations(prepared, latents, [probed for row in by_seed for probed in row[:2]], signed=False)
    figures, room = [], False
    for seed, (attribute, label, biased) in enumerate(by_seed):
        bases, gaps, scores = [], [], []
        # Direction 1 ablates the attribute's latents and tests on the class. Direction 2 is the reverse.
        for source, target in enumerate((label, attribute), 2 * seed):
            base = clean_accuracy(prepared, biased.probe, target.test)
            gap = clean_accuracy(prepared, target.probe, target.test) - base
            gain = ablations.accuracy(source, biased.probe, target.test) - base
            scores.append(np.where(gap < SMALLEST_GAP, 0, gain / gap.clip(SMALLEST_GAP)))
            bases.append(base)
            gaps.append(gap[0])
        headline = np.select([bases[0] < bases[1], bases[0] > bases[1]], scores, np.nan)
        room |= shows_bias([base[0] for base in bases], gaps)
        figures.append(
            named("scr_metric_threshold_{}", headline)
            | named("scr_dir1_threshold_{}", scores[0])
            | named("scr_dir2_threshold_{}", scores[1])
        )
    return prepared.over_seeds(figures) if room else "the biased probe shows no bias to remove"


def shows_bias(bases: list[float], gaps: list[float]) -> bool:
    """Whether the direction that counts has room to improve. Where it has none, SAEBench scores 0."""
    return bases[0] != bases[1] and gaps[int(bases[0] > bases[1])] >= SMALLEST_GAP
