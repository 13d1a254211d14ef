from types import SimpleNamespace

import pytest
import torch
from helpers import CPU
from hypothesis import given
from hypothesis import strategies as st

from isotrope import TrainConfig
from isotrope.activations import batches as module
from isotrope.activations.arrays import in_memory
from isotrope.activations.batches import Batches, Cursor, default_window
from isotrope.activations.coding import Coding
from isotrope.activations.exclusion import Exclusion, TokenCounts
from isotrope.activations.from_arrays import ArraySource
from isotrope.layout import Layout


def numbered(rows):
    return ArraySource(
        [in_memory(torch.arange(rows)[:, None] + torch.ones(1, 2))],
        TrainConfig(held_out_tokens=rows // 20, out=""),
    )


def test_an_epoch_has_each_row_once_and_mixes_sorted_data(monkeypatch):
    monkeypatch.setattr(module, "WINDOW_ROWS", 20_000)
    source = numbered(200_000)
    batches = list(Batches(source, 500, source.size // 500, 0, CPU).read(Cursor(), 0))
    seen = torch.cat([*batches, source.held_out()])[:, 0]
    assert len(seen.unique()) == len(seen) > 199_500
    assert all(len((batch[:, 0] // 20_000).unique()) >= 10 for batch in batches)


@given(st.integers(0, 59))
def test_resumes_from_any_step(step):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "WINDOW_ROWS", 150)
        whole, resumed = (Batches(numbered(400), 17, 60, 0, CPU) for _ in range(2))
    steps = [(batch, whole.start) for batch in whole.read(Cursor(), 0)]
    rest = list(resumed.read(steps[step][1], step))
    assert torch.equal(torch.stack(rest), torch.stack([batch for batch, _ in steps[step:]]))
    assert resumed.end == whole.end


def test_bos_anywhere_and_high_norms_are_left_out_and_counted():
    x, tokens = torch.ones(1, 6, 4), torch.tensor([[0, 5, 0, 6, 7, 8]])
    x[0, [0, 3]] *= 100
    kept, counts = Exclusion.calibrated(x, tokens, (0,), 10).apply(x, tokens)
    assert kept[0].tolist() == [False, True, False, False, True, True]
    assert counts == TokenCounts(kept=3, special=2, high_norm=1)


@given(st.integers(-15, 15))
def test_halves_keep_any_range(exponent):
    x = torch.randn(50, 8, generator=torch.Generator().manual_seed(0)) * 10.0**exponent
    halves, scale = Coding(torch.float16).encode(x)
    assert ((halves.float() * scale - x).abs() <= 1e-3 * x.abs()).all()


@pytest.mark.parametrize(
    ("d", "context", "contexts"), [(768, 128, 1365), (4096, 128, 256), (2304, 1024, 227), (4096, 1024, 128)]
)
def test_a_window_from_a_model_holds_enough_contexts(d, context, contexts):
    assert (
        default_window(SimpleNamespace(layout=Layout.of(d), rows_per_context=context)) // context == contexts
    )
