import weakref
from unittest.mock import patch

import pytest
import torch
from helpers import make_kernels
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrope.kernels import RowGradient, SparseCode
from isotrope.kernels.cpu import numba_rows


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 70), st.integers(1, 37)),
    density=st.sampled_from([0, 0.1, 0.6]),
    block_bytes=st.integers(1, 3000),
    in_order=st.booleans(),
)
def test_blocks_of_rows_give_the_dense_products(dtype, shape, density, block_bytes, in_order):
    (tokens, width, d), kernels = shape, make_kernels("numba", dtype)
    torch.manual_seed(0)
    # Small whole numbers are exact in either type.
    dense = torch.randint(1, 4, (tokens, width)) * (torch.rand(tokens, width) < density).float()
    decoder, x, cost = (torch.randint(-1, 2, each).float() for each in ((width, d), (tokens, d), (width,)))
    order = torch.arange(width) if in_order else torch.randperm(width)
    mixed = SparseCode.from_dense(dense[:, order])
    code = SparseCode(mixed.offsets, order[mixed.latents].int(), mixed.values, mixed.shape)
    d_encoder, d_decoder = (RowGradient(lambda: torch.ones(width, d)) for _ in range(2))
    with patch.multiple(numba_rows, BLOCK_BYTES=block_bytes, LEAST_PER_BLOCK=1e-9):
        error, d_pre = kernels.reconstruct(code, decoder, x, torch.ones(d), cost)
        firing = kernels.gradients(code, d_pre, x, error, d_encoder, d_decoder)
        for gradient in d_encoder, d_decoder:
            kernels.materialise(gradient, decoder)
    d_dense = (error @ decoder.T + cost) * (dense > 0)
    assert torch.equal(error, dense @ decoder - x)
    assert torch.equal(code.with_values(d_pre).to_dense(), d_dense)
    assert torch.equal(d_encoder.values, d_dense.T @ x)
    assert torch.equal(d_decoder.values, dense.T @ error)
    assert torch.equal(firing.d_bias, d_dense.sum(0))


def test_adams_bfloat16_copy_is_pytorchs_and_never_stale():
    kernels, rows = make_kernels("numba", torch.bfloat16), torch.randn(50, 33)
    gradient = RowGradient(lambda: torch.randn(50, 33))
    # Halfway between two bfloat16 numbers, and left there.
    rows[0], gradient.values[0] = 1 + torch.arange(33) / 256, 0
    kernels.rounded("weight", rows, torch.bfloat16)
    kernels.adam(rows, gradient, *torch.zeros(2, 50, 33), torch.tensor([0.1, 0.1, 0.1, 1, 1e-8, 1]))
    kept = kernels.rounded("one", rows, torch.bfloat16)
    assert kept is kernels.rounded("another", rows, torch.bfloat16)
    assert torch.equal(kept, rows.bfloat16())
    rows[3:5] *= 2
    assert torch.equal(kernels.rounded("one", rows, torch.bfloat16), rows.bfloat16())
    copy = weakref.ref(kept)
    del rows, kept
    assert copy() is None
