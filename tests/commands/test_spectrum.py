import numpy as np
import pytest
import torch

import isotrope
from isotrope import InputError


def test_a_known_spectrum(tmp_path):
    variances = torch.logspace(0, -2, 16)
    np.save(tmp_path / "x.npy", (torch.randn(200_000, 16) * variances.sqrt()).numpy())
    options = {"activations": tmp_path / "x.npy", "out": tmp_path / "out", "quiet": True}
    (found,) = (spectra := isotrope.spectrum(**options)).values()
    shares = variances / variances.sum()
    assert found.condition_number == pytest.approx(100, rel=0.03)
    assert found.effective_rank == pytest.approx(float((-shares * shares.log()).sum().exp()), rel=0.01)
    assert found.tokens[-1] == pytest.approx(180_000, rel=0.01)
    # For Gaussian data the error is the root of d/n, for both samples.
    expected = [(16 / n + 16 / 20_000) ** 0.5 for n in found.tokens]
    assert found.held_out_error[3:] == pytest.approx(expected[3:], rel=0.25)
    assert isotrope.spectrum(**options) == spectra
    assert "Effective rank" in str(spectra)
    assert (tmp_path / "out/spectrum.png").exists()


def test_every_layer_by_default(tmp_path, source):
    every = isotrope.spectrum(**source | {"layer": None}, tokens="20k", out=tmp_path / "all")
    one = isotrope.spectrum(**source, tokens="20k", out=tmp_path / "one")
    assert list(every) == ["layer 0", "layer 1", "layer 2"]
    assert every["layer 1"].variances == pytest.approx(one["layer 1"].variances, rel=0.05)
    with pytest.raises(InputError, match="too few tokens"):
        isotrope.spectrum(**source, tokens=10, out=tmp_path / "few")
