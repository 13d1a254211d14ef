"""Paired comparisons, and what they support."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from isotrope.study.results import RunResult

LEVEL = 0.05
NO_SPREAD = 1e-12
# Two seeds give a t-test one degree of freedom, which says nothing about the spread.
FEWEST_SEEDS = 3


@dataclass
class Difference:
    """Pairs that share a seed share its luck, so each seed counts once, with the mean of its pairs."""

    key: str
    before: np.ndarray  # the baseline's value for each seed
    after: np.ndarray
    pairs: int = 0
    adjusted_p: float = math.nan

    @property
    def seeds(self) -> int:
        return len(self.before)

    @property
    def mean(self) -> float:
        return float(np.mean(self.after - self.before))

    @property
    def percent(self) -> float:
        """Undefined where the baseline is not clearly above 0."""
        baseline = float(self.before.mean())
        return 100 * self.mean / baseline if baseline > 2 * np.nan_to_num(sem(self.before)) else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """95%, from Student's t."""
        error = sem(self.after - self.before)
        if self.seeds < FEWEST_SEEDS or error < NO_SPREAD:
            return math.nan, math.nan
        half = float(stats.t.ppf(1 - LEVEL / 2, self.seeds - 1)) * error
        return self.mean - half, self.mean + half

    @property
    def p(self) -> float:
        """Of the two-sided paired t-test."""
        error = sem(self.after - self.before)
        if self.seeds < FEWEST_SEEDS:
            return math.nan
        # Identical differences have no spread to judge by; all that they show is a common sign.
        if error < NO_SPREAD:
            return 2.0 ** (1 - self.seeds) if self.mean else 1.0
        return float(2 * stats.t.sf(abs(self.mean) / error, self.seeds - 1))

    @property
    def detected(self) -> bool:
        return self.adjusted_p < LEVEL


def sem(values: np.ndarray) -> float:
    return float(np.std(values, ddof=1) / math.sqrt(len(values))) if len(values) > 1 else math.nan


def holm(p: np.ndarray) -> np.ndarray:
    """Holm's step-down correction."""
    order = np.argsort(p)
    adjusted = np.empty(len(p))
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return adjusted


@dataclass
class Comparison:
    """One condition against the baseline, over the pairs of one table."""

    table: str
    baseline: str
    condition: str
    pairs: list[tuple[RunResult, RunResult]]
    tested: list[Difference] = field(default_factory=list)
    described: list[Difference] = field(default_factory=list)  # shown, but outside the family of tests

    @property
    def seeds(self) -> int:
        return len({baseline.run.options.seed for baseline, _ in self.pairs})

    def differences(self, keys: Sequence[str]) -> list[Difference]:
        differences = []
        for key in keys:
            by_seed: dict[int, list[list[float]]] = {}
            for pair in self.pairs:
                if all(key in side.final for side in pair):
                    values = [side.final[key]["value"] for side in pair]
                    by_seed.setdefault(pair[0].run.options.seed, []).append(values)
            if by_seed:
                before, after = np.array([np.mean(values, 0) for values in by_seed.values()]).T
                differences.append(Difference(key, before, after, sum(map(len, by_seed.values()))))
        return differences


def compare(
    results: Sequence[RunResult], conditions: Sequence[str], tested: Sequence[str], described: Sequence[str]
) -> list[Comparison]:
    """The correction runs over every tested metric of every table."""
    baselines = {result.run.pair: result for result in results if result.run.condition == conditions[0]}
    comparisons: dict[tuple[str, str], Comparison] = {}
    for result in results:
        if (run := result.run).condition != conditions[0]:
            comparison = comparisons.setdefault(
                (run.comparison, run.condition), Comparison(run.comparison, conditions[0], run.condition, [])
            )
            if result.final and baselines[run.pair].final:
                comparison.pairs.append((baselines[run.pair], result))
    for comparison in comparisons.values():
        comparison.tested, comparison.described = (
            comparison.differences(tested),
            comparison.differences(described),
        )
    family = [
        each for comparison in comparisons.values() for each in comparison.tested if not math.isnan(each.p)
    ]
    for difference, adjusted in zip(family, holm(np.array([each.p for each in family])), strict=True):
        difference.adjusted_p = float(adjusted)
    return list(comparisons.values())
