import numpy as np
import pytest
import torch
from hypothesis import given, strategies

import isotrope
from isotrope.config import SyntheticOptions
from isotrope.evaluation.recovery import recovery
from isotrope.sae import SAE, JumpRelu
from isotrope.simulation.features import SCORING, TRAINING, TrueFeatures

SHAPE = {"dimensions": 32, "features": 128, "active": 3}


def drawn(**options):
    truth = TrueFeatures(SyntheticOptions(**SHAPE | options), seed=0)
    x, code = truth.chunk(TRAINING, 0)
    return truth, x, code.to_dense()


def test_the_true_features_of_a_seed_never_change():
    """Saved SAEs are scored against features made again from their seed."""
    assert drawn()[0].directions[5, :2].tolist() == pytest.approx([0.182, -0.0315], abs=1e-4)


@pytest.mark.parametrize("correlation", [0, 0.8])
def test_frequencies_follow_zipf_whatever_the_correlation(correlation):
    fired = drawn(hierarchy=0, zipf=1, correlation=correlation)[2] > 0
    shares = 1 / torch.arange(1, 129)
    expected = 1 - (-3 * shares / shares.sum()).exp()
    # Repeated draws of one feature count once, which correlation makes more common.
    assert fired.float().mean(0)[8:].sum() == pytest.approx(float(expected[8:].sum()), rel=0.04)
    assert fired[:, 9].sum() / fired[:, 79:120].sum(0).float().mean() == pytest.approx(10, rel=0.2)


def test_features_of_one_topic_fire_together():
    for correlation, least, most in (0, -0.002, 0.002), (0.9, 0.01, 1):
        truth, _, code = drawn(hierarchy=0, correlation=correlation)
        same = (truth.topics[:, None] == truth.topics) & ~torch.eye(128, dtype=torch.bool)
        assert least < (code > 0).float().T.corrcoef()[same].mean() < most


@given(strategies.floats(0, 0.9), strategies.floats(0.01, 0.5), strategies.floats(0, 1))
def test_children_bring_their_parents_and_noise_has_its_share(hierarchy, noise, correlation):
    truth, x, code = drawn(hierarchy=hierarchy, noise=noise, correlation=correlation)
    assert (code[:, truth.parents][code > 0] > 0).all()
    assert (truth.parents != torch.arange(128)).float().mean() == pytest.approx(hierarchy, abs=0.15)
    assert (x - code @ truth.directions).var(0).sum() / x.var(0).sum() == pytest.approx(noise, rel=0.1)


def test_anisotropy_sets_the_slope_of_the_spectrum():
    for anisotropy in 0.5, 2:
        x = drawn(anisotropy=anisotropy, features=4096, zipf=0, noise=0)[1]
        slope = np.polyfit(np.log(np.arange(1, 33)), torch.linalg.eigvalsh(x.T.cov()).flip(0).log(), 1)[0]
        assert -slope == pytest.approx(anisotropy, rel=0.15)


def test_known_answers():
    """With as many features as dimensions and no noise, the directions' inverse is a perfect encoder."""
    truth = drawn(features=32, noise=0)[0]
    order, rng = torch.randperm(32), np.random.default_rng(0)
    for kept in 32, 8:
        own = order[:kept]
        weights = (
            truth.directions.inverse()[:, own],
            torch.zeros(kept),
            3 * truth.directions[own],
            torch.zeros(32),
        )
        figures = recovery(
            SAE(JumpRelu(torch.full((kept,), 0.1)), *weights), truth, truth.first(SCORING, 8192), rng
        )
        assert [draws[0] for draws in figures.values()] == pytest.approx([kept / 32] * 3, abs=1e-4)
    half = torch.where(torch.arange(32) < 16, 1.0, 0.1)  # the median strength is 1
    sae = SAE(JumpRelu(half), truth.directions.inverse(), torch.zeros(32), truth.directions, torch.zeros(32))
    assert recovery(sae, truth, truth.first(SCORING, 8192), rng)["firing_f1"][0] == pytest.approx(
        5 / 6, abs=0.01
    )


def test_training_finds_the_features_and_eval_needs_no_model(tmp_path):
    options = SHAPE | {"width": 160, "k": 4, "batch_size": 256, "hierarchy": 0, "quiet": True}
    runs = [isotrope.train(synthetic=True, tokens=n, out=tmp_path / n, **options) for n in ("1k", "150k")]
    short, long = isotrope.evaluate(runs, tokens="16k", quiet=True)
    assert long["decoder_cosine"] > max(short["decoder_cosine"], 0.9)
    assert long["firing_f1"] > max(short["firing_f1"], 0.5)
    assert long["explained_variance"] == pytest.approx(runs[1].scores["explained_variance"], abs=0.01)
