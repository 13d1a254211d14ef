import pytest
import torch
from helpers import ON_GPUS, TRITON, make_kernels, triton_marks
from hypothesis import given
from hypothesis import strategies as st

from isotrope.kernels import RowGradient, SparseCode
from isotrope.kernels.by_latent import RUN


def skewed_code(tokens, width, seed, device):
    """With a latent that fires on every token, and some padding. Whole numbers add up exactly."""
    generator = torch.Generator().manual_seed(seed)
    fires = torch.rand(tokens, width, generator=generator) < torch.rand(width, generator=generator) ** 4
    fires[:, seed % width] = True
    code = SparseCode.from_dense(fires.float().to(device))
    return code.with_values(torch.randint(4, code.values.shape, generator=generator).float().to(device))


def check_gradients(kernels, code):
    dense = code.to_dense()
    x, d_output = torch.randint(-3, 4, (2, len(dense), 5), device=kernels.device).float()
    weights = x.new_zeros(code.width, 5)
    d_encoder, d_decoder = (RowGradient(lambda: torch.empty_like(weights)) for _ in range(2))
    firing = kernels.gradients(code, -code.values, x, d_output, d_encoder, d_decoder)
    assert torch.equal(kernels.materialise(d_encoder, weights), -dense.T @ x)
    assert torch.equal(kernels.materialise(d_decoder, weights), dense.T @ d_output)
    assert torch.equal(kernels.transposed_matmul(code, x), dense.T @ x)
    assert torch.equal(torch.stack(firing), torch.stack([(dense > 0).sum(0), dense.sum(0), -dense.sum(0)]))


@pytest.mark.parametrize("back_end", ["portable", "numba", *ON_GPUS])
@given(st.integers(1, 500), st.integers(1, 40), st.integers(0, 1000))
def test_sums_by_latent_match_dense_products(back_end, tokens, width, seed):
    kernels = make_kernels(back_end)
    check_gradients(kernels, skewed_code(tokens, width, seed, kernels.device))


@pytest.mark.parametrize("tokens", [pytest.param(each, marks=triton_marks) for each in (RUN, 3 * RUN + 5)])
def test_triton_sums_across_runs(tokens):
    kernels = make_kernels(TRITON)
    check_gradients(kernels, skewed_code(tokens, 4, 1, kernels.device))


def test_a_code_without_entries():
    check_gradients(make_kernels("portable"), SparseCode.from_dense(torch.zeros(3, 4)))


def test_no_sum_is_long_when_a_latent_fires_on_every_token():
    code = skewed_code(4096, 50, 0, "cpu")
    runs = code.by_latent()._runs
    assert runs.starts.diff().max() <= RUN
    assert runs.firsts.unique(return_counts=True)[1].max() <= 4096 // RUN + 1
