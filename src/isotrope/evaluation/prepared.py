"""A task with all that its metrics share between SAEs: problems, probes and resamples."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from isotrope.evaluation.intervals import Draws, mean_of, ratio, resample_weights, widening, without_interval
from isotrope.evaluation.residual_probes import Probe, train_probes
from isotrope.evaluation.tasks import Problem, Task

# For an interval.
FEWEST_SEEDS, FEWEST_TEST_TEXTS = 3, 16


class Binary(NamedTuple):
    train: Problem
    test: Problem


class Probed(NamedTuple):
    train: Problem
    test: Problem
    probe: Probe


@dataclass
class PreparedTask:
    task: Task
    residual: np.ndarray  # [texts, d] pooled
    padding: np.ndarray  # [texts] masked positions per counted token
    seeds: int
    seed: int

    def _rng(self, purpose: str) -> np.random.Generator:
        """A stream for each purpose, so that no figure depends on which others were asked for."""
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode())])

    @cached_property
    def classes(self) -> list[list[Binary]]:
        """For each seed, each class against the rest."""
        rng, task = self._rng("negatives"), self.task
        return [
            [
                Binary(*(task.one_versus_rest(name, split, rng) for split in ("train", "test")))
                for name in task.classes
            ]
            for _ in range(self.seeds)
        ]

    @cached_property
    def class_probes(self) -> list[list[Probed]]:
        return self._probed(self.classes, "class probes")

    @cached_property
    def pair_probes(self) -> list[list[list[Probed]]]:
        """For each pair and seed: the attribute probe, the class probe and the biased probe."""
        return [
            self._probed(
                [list(map(Binary, pair.problems("train").values(), pair.problems("test").values()))]
                * self.seeds,
                pair.name,
            )
            for pair in self.task.pairs
        ]

    def _probed(self, by_seed: list[list[Binary]], purpose: str) -> list[list[Probed]]:
        probes = iter(
            train_probes(self.residual, [each for row in by_seed for each in row], self._rng(purpose))
        )
        return [[Probed(*each, next(probes)) for each in row] for row in by_seed]

    @cached_property
    def _test_weights(self) -> tuple[np.ndarray, np.ndarray]:
        # Texts are resampled within their class or cell, which keeps problems balanced as they were drawn.
        rng, task = self._rng("texts"), self.task
        groups = [
            *task.classes.values(),
            *(cell for pair in task.pairs for cell in pair.cells),
        ]
        places, weights = np.full(len(task.texts), -1), []
        for group in groups:
            if len(new := np.unique(group["test"][places[group["test"]] < 0])):
                places[new] = places.max() + 1 + np.arange(len(new))
                weights.append(resample_weights(len(new), rng).T.astype(np.float32))
        return places, np.concatenate(weights)

    def accuracy(self, test: Problem, predictions: np.ndarray) -> np.ndarray:
        """[..., texts] predictions to [..., draws] accuracies."""
        places, weights = self._test_weights
        weights = weights[places[test.texts]]
        if len(test.texts) < FEWEST_TEST_TEXTS:
            weights[:, 1:] = np.nan
        return ratio(
            ((predictions == test.labels).astype(np.float32) @ weights).astype(float), weights.sum(0)
        )

    def over_seeds(self, figures: list[dict[str, Draws]]) -> dict[str, Draws]:
        """The mean over seeds, which each draw resamples too."""
        weights = resample_weights(self.seeds, self._rng("seeds"))
        means = {}
        for name in figures[0]:
            draws = mean_of([each[name] for each in figures])
            by_seeds = mean_of([np.full_like(draws, each[name][0]) for each in figures], weights)
            if self.seeds >= FEWEST_SEEDS:
                draws = draws + widening(self.seeds) * (by_seeds - by_seeds[0])
            # Where every resample agrees, there were too few texts to show a spread.
            has_spread = np.isfinite(draws[1:]).any() and np.nanmax(draws) > np.nanmin(draws)
            means[name] = draws if has_spread and self.seeds >= FEWEST_SEEDS else without_interval(draws)
        return means
