import pytest
import torch
from helpers import SMALL, activations

import isotrope
from isotrope.activations.exclusion import Exclusion
from isotrope.activations.from_model import ModelSource
from isotrope.config import SourceOptions


def left_out(x, from_model=False):
    tokens = torch.ones(len(x), dtype=torch.int64) if from_model else None
    return ~Exclusion.calibrated(x, tokens, (0,), None).apply(x, tokens)[0]


@pytest.mark.parametrize("offset", [0, 5])
def test_large_rows_that_are_a_real_share_stay_and_sinks_above_them_go(offset):
    x = torch.randn(7000, 32) + offset
    x[::7] *= 20
    assert not left_out(x).any()
    x[1::100, 3] = 1e5
    assert left_out(x).nonzero()[:, 0].tolist() == list(range(1, 7000, 100))


@pytest.mark.parametrize(("every", "from_model"), [(100, False), (30, False), (100, True), (8, True)])
def test_sinks_at_five_medians_go(every, from_model):
    x = torch.randn(8000, 32)
    x[::every, 3] = 5 * 32**0.5
    assert left_out(x, from_model).nonzero()[:, 0].tolist() == list(range(0, 8000, every))


def test_large_outputs_that_point_every_way_are_no_sinks():
    x = torch.randn(8000, 32)
    x[::25] *= 5
    assert not left_out(x, from_model=True).any()


def test_the_sinks_of_pythia_70m_layer_4_are_left_out():
    options = SourceOptions(
        model="EleutherAI/pythia-70m-deduped", layer=4, data="sample", held_out_tokens=3000
    )
    source = ModelSource(options)
    rows = source.held_out()
    assert rows.norm(dim=1).max() < 3.1 * rows.norm(dim=1).median()
    assert 0.003 < 1 - len(rows) / (source.held_out_contexts() != 0).sum() < 0.03


def test_a_column_that_dwarfs_the_others_is_kept_apart(tmp_path):
    x = activations(d=64)
    x[:, 0] *= 3000
    result = isotrope.train(activations=x, max_norm_ratio="inf", whitening="pca", out=tmp_path, **SMALL)
    assert (result.sae.whitener.gains > 0).all()
    assert "lies in 1 of the 64 directions. In the others, explained variance is" in str(result)
