import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from isotrope.reports.scores import HEADLINES
from isotrope.reports.wording import verdict
from isotrope.study.results import RunResult
from isotrope.study.statistics import Difference, compare, holm

KEYS = list(HEADLINES)[:6]


@given(st.integers(3, 30), st.integers(0, 100))
def test_paired_test_matches_scipy(pairs, seed):
    before, after = np.random.default_rng(seed).normal(size=(2, pairs))
    ours, expected = Difference("l0", before, after), stats.ttest_rel(after, before)
    assert ours.p == pytest.approx(expected.pvalue)
    assert ours.interval == pytest.approx(tuple(expected.confidence_interval()))


def test_holm():
    assert holm(np.array([0.04, 0.01, 0.03, 0.5])) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def sentence(gains, l0=10):
    results = [
        RunResult(
            SimpleNamespace(
                pair=pair, condition=condition, comparison="TopK", options=SimpleNamespace(seed=pair)
            ),
            final={"explained_variance": {"value": 0.5 + side * gain}, "l0": {"value": l0 if side else 10}},
        )
        for pair, gain in enumerate(gains)
        for side, condition in enumerate("ab")
    ]
    return verdict(compare(results, "ab", ["explained_variance"], ["l0"])[0])


def test_verdicts():
    assert sentence([-0.1, -0.11, -0.09]) == "Over 3 seeds (3 pairs), b lowers explained variance by 0.100."
    assert "no detectable difference" in sentence([0.1, -0.1, 0.05])
    assert "no detectable difference" in sentence([0.0, 0.0, 0.0])
    assert "too few seeds" in sentence([0.1, 0.1001])
    assert "not equally sparse" in sentence([0.1, 0.2, 0.3], l0=30)


def test_percent_needs_a_baseline_clear_of_zero():
    assert Difference("l0", np.array([2.0, 2.0]), np.array([3.0, 3.0])).percent == 50
    assert np.isnan(Difference("l0", np.array([-0.1, 0.11]), np.array([3.0, 3.0])).percent)


def simulated_study(rng, seeds, effect):
    """Six settings and two conditions. A seed's luck under a condition is shared by all its settings."""
    luck, results = rng.normal(size=(seeds, 3, len(KEYS))), []
    for seed, setting, condition in itertools.product(range(seeds), range(6), range(3)):
        values = setting + luck[seed, condition] + 0.3 * rng.normal(size=len(KEYS)) + effect * (condition > 0)
        run = SimpleNamespace(
            pair=(seed, setting), condition=condition, comparison="TopK", options=SimpleNamespace(seed=seed)
        )
        results.append(
            RunResult(run, final={key: {"value": value} for key, value in zip(KEYS, values, strict=True)})
        )
    return [each for comparison in compare(results, range(3), KEYS, []) for each in comparison.tested]


@pytest.mark.parametrize("seeds", [3, 5])
def test_false_findings_are_rare_and_intervals_cover(seeds):
    rng = np.random.default_rng(0)
    without_effect = [simulated_study(rng, seeds, 0) for _ in range(400)]
    # 400 studies tell a rate of 5% to within 2 points. benchmarks/intervals.py runs more.
    assert np.mean([any(each.detected for each in study) for study in without_effect]) < 0.07
    intervals = [each.interval for _ in range(30) for each in simulated_study(rng, seeds, 0.5)]
    assert np.mean([low <= 0.5 <= high for low, high in intervals]) > 0.9


def test_pairs_of_one_seed_are_one_unit():
    (difference, *_) = simulated_study(np.random.default_rng(0), 1, 99)
    assert (difference.pairs, difference.seeds, difference.detected) == (6, 1, False)
    assert np.isnan(difference.interval).all()
