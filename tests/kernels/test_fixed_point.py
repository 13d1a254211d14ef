import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from helpers import make_trainer, needs_vnni
from hypothesis import example, given, settings
from hypothesis import strategies as st

from isotrope.kernels.cpu.fixed_point import FixedPoint, typical_error
from isotrope.kernels.matmul import linear, packed
from isotrope.training import space

shapes = st.tuples(st.integers(0, 70), st.integers(1, 900), st.integers(1, 200))


def by_columns(matrix):
    return matrix.T.contiguous().T


@settings(max_examples=60, deadline=None, derandomize=True)
@given(shape=shapes, layouts=st.tuples(*[st.sampled_from([torch.clone, by_columns])] * 2))
@example(shape=(19, 300, 9001), layouts=(by_columns, torch.clone))
def test_16_bits_match_float64_at_any_shape_and_scale(shape, layouts):
    torch.manual_seed(0)
    a, b = (
        torch.randn(rows, shape[2]) * 10 ** (span * torch.rand(rows, 1))
        for rows, span in zip(shape, (-25, 9), strict=False)
    )
    found = linear(layouts[0](a), packed(layouts[1](b), torch.int16))
    a, b = a.double(), b.double()
    typical = typical_error(shape[2]) * a.norm(dim=1)[:, None] * b.norm(dim=1) / shape[2] ** 0.5
    assert ((found - a @ b.T).abs() <= 6 * typical).all()


@needs_vnni
@settings(max_examples=30, deadline=None, derandomize=True)
@given(shapes)
@example((3, 50, 9001))
def test_8_bits_are_exact(shape):
    torch.manual_seed(0)
    a, b = (torch.randint(-127, 128, (rows, shape[2]), dtype=torch.int8) for rows in shape[:2])
    first, sums = FixedPoint.of_bytes(a, torch.ones(len(a)), 0)
    second, _ = FixedPoint.of_bytes(b, torch.ones(len(b)), 128)
    found = first.times(second, torch.empty(shape[:2]), margins=-128 * sums)
    assert torch.equal(found.double(), a.double() @ b.double().T)


@needs_vnni
def test_scales_apply_in_one_order_however_the_loop_was_compiled():
    a, b = torch.randint(0, 128, (2, 100, 64), dtype=torch.int8)
    a_scales, b_scales, bias = torch.rand(3, 100)
    first, second = FixedPoint.of_bytes(a, a_scales, 0)[0], FixedPoint.of_bytes(b, b_scales, 0)[0]
    expected = a.float() @ b.float().T * a_scales[:, None] * b_scales + bias
    assert torch.equal(first.times(second, torch.empty(100, 100), bias), expected)


@pytest.mark.parametrize("layout", [torch.clone, by_columns])
def test_extreme_rows(layout):
    x, bias = torch.ones(6, 20_000), torch.tensor([1, -torch.inf])
    x[1], x[2], x[3, 1:], x[4, 7], x[5, 7] = -1, 0, 0, torch.nan, torch.inf
    found = linear(layout(x), packed(torch.ones(2, 20_000), torch.int16), bias)
    torch.testing.assert_close(found[:4], x[:4].sum(1, keepdim=True) + bias, rtol=0.005, atol=0)
    assert found[4:].isnan().all()


def test_pytorchs_thread_count_holds():
    script = """import numba, torch
from isotrope.kernels.matmul import packed
torch.set_num_threads(1)
packed(torch.ones(3, 3), torch.int16)
print(numba.get_num_threads(), torch.get_num_threads())"""
    found = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"NUMBA_NUM_THREADS": "2"}
    )
    assert found.split() == [b"1", b"1"]


def test_shapes_are_checked():
    with pytest.raises(ValueError, match="do not match"):
        linear(torch.ones(2, 63), packed(torch.ones(3, 64), torch.int16))


@pytest.mark.parametrize(("weakest", "fixed"), [(0.1, True), (0.004, False)])
def test_whitening_stays_in_float32_where_weak_directions_would_drown(weakest, fixed):
    x = torch.randn(4096, 200) * torch.tensor([1.0] * 100 + [weakest] * 100)
    with patch.object(space, "ROUNDING_LIMIT", 0.003):
        trainer = make_trainer(x, "numba", torch.int16, k=2)
    exact = trainer.space.whitener.whiten(x.double())
    error = (trainer.whiten(x) - exact).norm() / exact.norm()
    assert (1e-4 < error < 0.003) if fixed else error < 1e-4
