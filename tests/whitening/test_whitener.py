import pytest
import torch
from helpers import activations
from hypothesis import given
from hypothesis import strategies as st

from isotrope import InputError
from isotrope.whitening import Moments, Whitener


@given(st.integers(1, 700), st.floats(-1e6, 1e6))
def test_streamed_moments_match_one_pass(batch, offset):
    x = activations(700, 5).double() + offset
    moments = Moments.of(x.split(batch))
    torch.testing.assert_close(moments.mean, x.mean(0))
    torch.testing.assert_close(moments.covariance, x.T.cov(), atol=1e-8, rtol=1e-6)


@given(st.integers(-12, 12))
def test_whitens_in_any_units(exponent):
    x = activations().double() * 10.0**exponent
    whitener = Whitener.pca(Moments.of([x]))
    torch.testing.assert_close(whitener.whiten(x).T.cov(), torch.eye(24).double(), atol=0.03, rtol=0)
    assert (whitener.dewhiten(whitener.whiten(x)) - x).norm() < 1e-10 * x.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_constant_and_dependent_dimensions_give_no_noise(dtype):
    x = activations()
    x[:, 0], x[:, 1] = 1234.5, x[:, 2] + x[:, 3]
    x = x.to(dtype).float()
    whitener = Whitener.pca(Moments.of([x]))
    assert (whitener.whiten(x + 1e-3 * torch.randn_like(x)).std(0) == 0).sum() == 2


def test_weighted_loss_is_the_raw_loss():
    x = activations().double()
    whitener = Whitener.pca(Moments.of([x]))
    z = torch.randn_like(x)
    weighted = (z - whitener.whiten(x)).square() @ whitener.loss_weights()
    torch.testing.assert_close(weighted, (whitener.dewhiten(z) - x).square().sum(1))


def test_constant_activations_are_refused():
    with pytest.raises(InputError, match="constant"):
        Whitener.pca(Moments.of([torch.full((100, 4), 0.1)]))
