from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from isotrope.report.wording import verdict
from isotrope.study.results import RunResult
from isotrope.study.statistics import Difference, compare, holm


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
            SimpleNamespace(pair=pair, condition=condition, comparison="TopK"),
            final={"explained_variance": {"value": 0.5 + side * gain}, "l0": {"value": l0 if side else 10}},
        )
        for pair, gain in enumerate(gains)
        for side, condition in enumerate("ab")
    ]
    return verdict(compare(results, "ab", ["explained_variance"], ["l0"])[0])


def test_verdicts():
    assert sentence([-0.1, -0.11, -0.09]) == "Over 3 pairs, b lowers explained variance by 0.100."
    assert "no detectable difference" in sentence([0.1, -0.1, 0.05])
    assert "no detectable difference" in sentence([0.0, 0.0, 0.0])
    assert "too few pairs" in sentence([0.1, 0.1001])
    assert "not equally sparse" in sentence([0.1, 0.2, 0.3], l0=30)


def test_percent_needs_a_baseline_clear_of_zero():
    assert Difference("l0", np.array([2.0, 2.0]), np.array([3.0, 3.0])).percent == 50
    assert np.isnan(Difference("l0", np.array([-0.1, 0.11]), np.array([3.0, 3.0])).percent)
