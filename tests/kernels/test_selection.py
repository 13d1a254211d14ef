import pytest
import torch
from helpers import CPU, INT16, ON_GPUS, TRITON, make_kernels, needs_vnni, triton_marks
from hypothesis import given
from hypothesis import strategies as st

from isotrope.kernels import SparseCode, kernels_for
from isotrope.kernels.cpu import screening
from isotrope.kernels.matmul import linear, packed
from isotrope.sae import SAE, Relu, TopK


@st.composite
def problems(draw):
    width = draw(st.integers(1, 1500))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    # Small whole numbers are exact in bfloat16, and tie often.
    x, encoder = (
        torch.randint(-3, 4, (rows, 6), generator=generator).float()
        for rows in (draw(st.integers(1, 40)), width)
    )
    return x, encoder, torch.full((width,), float(draw(st.integers(-30, 5)))), draw(st.integers(1, width))


@pytest.mark.parametrize("back_end", ["numba", "portable", *ON_GPUS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@given(problems())
def test_selection_matches_sorting(back_end, dtype, problem):
    check_selection(make_kernels(back_end, dtype), *problem)


@pytest.mark.parametrize(
    "dtype", [pytest.param(each, marks=triton_marks) for each in (torch.float32, torch.bfloat16)]
)
@pytest.mark.parametrize(("width", "k", "bias"), [(5, 5, 0), (2500, 70, 0), (1100, 9, -28), (40, 3, -99)])
def test_triton_selection(dtype, width, k, bias):
    x, encoder = (torch.randint(-3, 4, (rows, 6)).float() for rows in (2, width))
    check_selection(make_kernels(TRITON, dtype), x, encoder, torch.full((width,), float(bias)), k)


def check_selection(kernels, x, encoder, bias, k):
    x, encoder, bias = (each.to(kernels.device) for each in (x, encoder, bias))
    pre = (x @ encoder.T + bias).relu()
    top = kernels.top_k(x, encoder, bias, k).to_dense()
    assert torch.equal(top.topk(k).values, pre.topk(k).values)
    assert torch.equal(top[top > 0], pre[top > 0])
    assert (top > 0).sum(1).max() <= k
    assert torch.equal(kernels.positive(x, encoder, bias).to_dense(), pre)
    largest = kernels.largest(x, encoder, bias, k).to_dense()
    assert torch.equal(largest.flatten().topk(k).values, pre.flatten().topk(k).values)
    assert torch.equal(largest[largest > 0], pre[largest > 0])
    assert (largest > 0).sum() <= k


def test_selection_across_chunks():
    kernels, x, encoder = make_kernels("numba"), torch.randn(500, 8), torch.randn(3001, 8)
    kernels.chunk_bytes = 1
    code = kernels.top_k(x, encoder, torch.zeros(3001), 7)
    assert torch.equal(code.latents.view(-1, 7).long(), (x @ encoder.T).topk(7).indices.sort().values)
    largest = kernels.largest(x, encoder, torch.zeros(3001), 99).to_dense().flatten()
    assert torch.equal(largest.nonzero()[:, 0], (x @ encoder.T).flatten().topk(99).indices.sort().values)


def test_code_keeps_leading_dimensions_and_empty_rows():
    dense, rows = torch.randn(2, 5, 9).relu() * (torch.rand(2, 5, 1) > 0.3), torch.randn(9, 4)
    code = SparseCode.from_dense(dense)
    assert torch.equal(code.to_dense(), dense)
    torch.testing.assert_close(code.times(rows), dense @ rows)


@pytest.mark.parametrize("rows", [0, 1, 70])
def test_product_matches_torch(rows):
    x, weight, bias = torch.randn(rows, 33), torch.randn(17, 33), torch.randn(17)
    for prepared in weight, weight.T.contiguous().T, packed(weight, torch.float32):
        torch.testing.assert_close(linear(x, prepared, bias), x @ weight.T + bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, INT16])
def test_training_takes_nearly_the_exact_winners_from_int8(dtype):
    x, encoder, bias = (
        torch.randn(700, 256) * torch.logspace(0, -1, 256),
        torch.randn(5001, 256),
        torch.randn(5001),
    )
    x[0], encoder[0], bias[:9] = 0, 0, -torch.inf
    pre = x @ encoder.T + bias
    found = kernels_for(CPU, dtype, exact=False).top_k(x, encoder, bias, 40)
    true_values = pre[found.tokens(), found.latents]
    assert (found.values - true_values).norm() < 0.01 * true_values.norm()
    assert true_values.sum() / pre.topk(40).values.sum() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("offset", [0, 300])
def test_float32_winners_are_exact_even_where_int8_is_poor(offset):
    x, encoder = torch.randn(300, 256) + offset, torch.randn(3000, 256)
    bias = -offset * encoder.sum(1)
    found, expected = make_kernels("numba").top_k(x, encoder, bias, 16), (x @ encoder.T + bias).topk(16)
    torch.testing.assert_close(
        found.values.view(-1, 16).sort(descending=True).values, expected.values, atol=0.02, rtol=0
    )
    pre = x @ encoder.T + (bias := bias - 36)
    clear = pre.abs() > 0.02
    found = make_kernels("numba").positive(x, encoder, bias)
    assert (found.values > 0).all()
    torch.testing.assert_close(found.to_dense()[clear], pre.relu()[clear], atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("vnni", "fast"), [(False, None), (True, None), pytest.param(True, torch.int16, marks=needs_vnni)]
)
def test_int8_estimates_bound_the_truth_closely(monkeypatch, vnni, fast):
    if vnni and not screening.HAS_VNNI:
        pytest.skip("needs VNNI")
    monkeypatch.setattr(screening, "HAS_VNNI", vnni)
    monkeypatch.setattr(screening, "fast_dtype", lambda _: fast)
    monkeypatch.setattr(screening, "BLOCK_LATENTS", 192)
    x, encoder, bias = torch.randn(100, 300) * torch.rand(100, 1), torch.randn(500, 300), torch.randn(500)
    x[0], encoder[0] = 0, 0
    gaps = torch.cat(list(screening.estimates(make_kernels("numba"), x, encoder, bias, 5))) - (
        x @ encoder.T + bias
    )
    assert -1e-6 < gaps.min() < gaps.max() < 0.2 * 300**0.5


@pytest.mark.parametrize("side", [0, 1])
def test_massive_entries_hide_no_latent(side):
    """The other entries of their rows round to 0, and with them what the latent responds to."""
    encoder = torch.nn.functional.normalize(torch.randn(1000, 512))
    x, bias = 12 * encoder[:300] + 0.3 * torch.randn(300, 512), torch.full((1000,), -11.0)
    (x, encoder)[side][:9, 0], (x, encoder)[1 - side][:, 0] = (500, 30)[side], 0
    found = make_kernels("numba").positive(x, encoder, bias).to_dense()
    torch.testing.assert_close(found, (x @ encoder.T + bias).relu(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("activation", [TopK(8), Relu()])
def test_an_sae_of_any_type_is_screened_rightly(dtype, activation):
    encoder, x = torch.randn(256, 2048) / 16, torch.randn(512, 256).to(dtype)
    sae = SAE(activation, encoder, torch.randn(2048) / 4 - 2.5, encoder.T, torch.zeros(256)).to(dtype)
    found = sae.encode(x, sparse=True).to_dense()
    expected = activation(x.float() @ sae.W_enc.float() + sae.b_enc.float())
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
