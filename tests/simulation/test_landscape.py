import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import isotrope
from isotrope.simulation.claims import hessian_condition, local_optima
from isotrope.simulation.landscape import Landscape, Mixture, random_dictionary, sparse_sources, unit


@given(st.integers(0, 1000), st.booleans())
def test_matches_brute_force(seed, whiten):
    mixture = Mixture.of(sparse_sources(400), random_dictionary(np.random.default_rng(seed)))
    mixture = mixture.whitened() if whiten else mixture
    landscape, truth = (
        Landscape.of(mixture, 12),
        mixture.dictionary / np.linalg.norm(mixture.dictionary, axis=1)[:, None],
    )
    for i, j in np.ndindex(12, 12):
        W = unit(np.array([i, j]) * np.pi / 6)
        sparsity = 0 if i % 6 == j % 6 else 1 / np.abs(mixture.points @ np.linalg.inv(W)).sum(1).mean()
        cosines = np.abs(truth @ W.T)
        assert landscape.sparsity[i, j] == pytest.approx(sparsity)
        assert landscape.recovery[i, j] == pytest.approx(max(cosines.trace(), cosines[::-1].trace()) / 2)


def test_whitening_makes_the_features_orthogonal_and_the_optimum_round():
    plain = Mixture.of(sparse_sources(10_000), np.array([[3, 1], [0.3, 0.4]]))
    white = plain.whitened()
    np.testing.assert_allclose(white.points.T @ white.points / 10_000, np.eye(2), atol=1e-9)
    assert white.dictionary[0] @ white.dictionary[1] == pytest.approx(0, abs=1e-9)
    assert hessian_condition(white, white.true_angles) < 1.5 < hessian_condition(plain, plain.true_angles)


def test_counts_each_optimum_once():
    first, second = np.meshgrid(*2 * [np.arange(120) * np.pi / 120])
    # Peaks near each pair of different multiples of π/3: three, and their twins.
    peaks = (1 + np.cos(6 * first)) * (1 + np.cos(6 * second))
    assert local_optima(peaks * (np.round(first * 3 / np.pi) % 3 != np.round(second * 3 / np.pi) % 3)) == 3


def test_command(tmp_path):
    result = isotrope.landscape(out=tmp_path, angles=32, dictionaries=3, quiet=True)
    assert {each.shape for each in np.load(tmp_path / "landscapes.npz").values()} == {(32, 32)}
    assert len(list(tmp_path.glob("figure-*.png"))) == 2
    assert result.claims[0].whitened[1] > result.claims[0].plain[1]
