from unittest.mock import Mock

import pytest
import torch
from helpers import CPU, contents
from tiny import write_rows

import isotrope
from isotrope import InputError
from isotrope.activations import calibration, mixed_precision
from isotrope.activations.calibration import ERROR_LIMIT, whitened_error
from isotrope.activations.from_model import ModelSource
from isotrope.activations.hooked_model import HookedModel
from isotrope.commands import collect as module
from isotrope.config import SourceOptions
from isotrope.whitening import Moments, Whitener


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(module, "SHARD_BYTES", 1)


def test_store_holds_the_models_activations_and_trains(tmp_path, source):
    store = isotrope.collect(**source, tokens="40k", out=tmp_path / "store")
    assert (store.size, store.record["shards"]) == (40_000, 3)
    expected = next(ModelSource(SourceOptions(**source)).chunks(0, 1, CPU)).rows
    stored, whitener = store.blocks.arrays[0].read(0, len(expected)), Whitener.pca(Moments.of([expected]))
    error = whitened_error(stored, expected, whitener)
    assert 0 < error < 1.2 * store.provenance.precision_error < ERROR_LIMIT
    assert store.blocks.arrays[0].stored(0, 10).nbytes == 10 * (32 + 4)
    result = isotrope.train(activations=store, batch_size=256, tokens="20k", out=tmp_path / "sae", quiet=True)
    assert result.scores["ce_loss_score"] is not None
    assert result.tokens["read"]["special"] == store.counts.special > 0


def test_resumes_to_the_same_store(tmp_path, source, monkeypatch):
    whole, cut, real = tmp_path / "whole", tmp_path / "cut", module.write_shard
    isotrope.collect(**source, tokens="40k", out=whole)

    def full_disk(path, *rest, **others):
        if "000002" in path.name:
            raise InputError("no space")
        real(path, *rest, **others)

    with monkeypatch.context() as patch, pytest.raises(InputError):
        patch.setattr(module, "write_shard", full_disk)
        isotrope.collect(**source, tokens="40k", out=cut)
    with pytest.raises(InputError, match="unfinished"):
        isotrope.train(activations=cut, out=tmp_path / "sae")
    isotrope.collect(**source, tokens="40k", out=cut)
    a, b = (
        {path.name: data for path, data in contents(each).items() if path.suffix != ".json"}
        for each in (whole, cut)
    )
    assert a == b


def test_a_store_continued_on_other_hardware_reports_its_worst_precision(tmp_path, source, monkeypatch):
    monkeypatch.setattr(mixed_precision, "model_dtype", lambda _: torch.float32)
    with monkeypatch.context() as patch, pytest.raises(InputError):
        patch.setattr(module, "write_shard", Mock(side_effect=InputError("no space")))
        isotrope.collect(**source, tokens="5k", out=tmp_path)
    monkeypatch.setattr(mixed_precision, "model_dtype", lambda _: torch.bfloat16)
    assert isotrope.collect(**source, tokens="5k", out=tmp_path).provenance.precision == "bfloat16"


def test_short_data_is_not_repeated(tmp_path, source):
    assert 50_000 < isotrope.collect(**source, tokens="1M", out=tmp_path).size < 63_000


def test_truncated_shard_is_named(tmp_path, source):
    isotrope.collect(**source, tokens="5k", out=tmp_path / "store")
    shard = tmp_path / "store" / "shard-000000.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(InputError, match="shard-000000"):
        isotrope.train(activations=tmp_path / "store", out=tmp_path / "sae")


def test_a_job_too_large_for_the_disk_is_refused(tmp_path, source):
    with pytest.raises(InputError, match="GB on disk"):
        isotrope.collect(**source, tokens="1e15", out=tmp_path / "store")


def test_several_layers_come_from_one_pass(tmp_path, source, monkeypatch):
    real, passes = HookedModel._values, []
    monkeypatch.setattr(
        HookedModel,
        "_values",
        lambda hooked, tokens, points: passes.append(tokens.numel()) or real(hooked, tokens, points),
    )
    layers, options = [2, "layers.0.mlp.dense_h_to_4h"], source | {"tokens": "40k", "precision": "float32"}
    stores = isotrope.collect(**options | {"layer": layers}, out=tmp_path)
    together = sum(passes)
    for layer in layers:
        passes.clear()
        alone = isotrope.collect(**options | {"layer": layer}, out=tmp_path / "alone" / str(layer))
        assert torch.equal(stores[layer].held_out(), alone.held_out())
        assert torch.equal(*(next(each.chunks(0, 1, CPU)).rows for each in (stores[layer], alone)))
    assert together < 1.01 * sum(passes)


@pytest.mark.parametrize(
    "row",
    [
        lambda i: {"messages": [{"role": "user", "content": f"w{i} " * 40}]},
        lambda i: {"input_ids": [0] + [i + 2] * 40},
    ],
)
def test_chats_and_token_ids(tmp_path, source, row):
    data = write_rows(tmp_path / "data.jsonl", map(row, range(100)))
    store = isotrope.collect(**source | {"data": data}, tokens="2k", out=tmp_path / "store")
    assert store.size == 2000
    assert 1 not in store.held_out_contexts()


def test_rows_stay_floats_where_int8_would_pass_the_limit(tmp_path, source, monkeypatch):
    monkeypatch.setattr(calibration, "ERROR_LIMIT", 2e-3)
    store = isotrope.collect(**source, tokens="10k", out=tmp_path)
    assert store.record["dtype"] != "int8"
    expected = next(ModelSource(SourceOptions(**source)).chunks(0, 1, CPU)).rows[:5000]
    torch.testing.assert_close(store.blocks.arrays[0].read(0, 5000), expected, atol=1e-4, rtol=1e-3)


def test_a_store_in_int8_trains_as_its_floats_do(tmp_path, source):
    store = isotrope.collect(**source, tokens="40k", out=tmp_path / "store")
    rows = torch.cat([each.read(0, each.shape[0]) for each in store.blocks.arrays])
    options, held_out = {"width": 128, "k": 8, "tokens": "80k", "quiet": True}, store.held_out()
    errors = [
        (isotrope.train(activations=given, **options, out=tmp_path / name).sae(held_out) - held_out).norm()
        for name, given in (("bytes", store), ("floats", rows))
    ]
    assert 0.95 < errors[0] / errors[1] < 1.05
    with pytest.raises(InputError, match="give --activations the store's folder"):
        isotrope.train(activations=next(store.folder.glob("shard-*")), out=tmp_path / "shard")
