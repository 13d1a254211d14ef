import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from helpers import PAPER_METRICS, SMALL, random_sae

import isotrope
from isotrope import InputError
from isotrope.activations.hooked_model import HookedModel
from isotrope.commands import given
from isotrope.evaluation.context import EvalContext
from isotrope.reports.scores import HEADLINES
from isotrope.sae import Relu, TopK


@pytest.fixture
def options(corpus, task_file):
    return {
        "data": corpus,
        "tasks": task_file,
        "context": 32,
        "tokens": "8k",
        "ce_tokens": "2k",
        "quiet": True,
    }


def test_all_metrics_with_intervals_and_references(tmp_path, trained, options):
    options |= {"tokens": "16k", "ce_tokens": "16k"}
    ours, residual, pca, random = results = isotrope.evaluate(
        trained, references=True, json=tmp_path / "a.json", **options
    )
    for key in PAPER_METRICS:
        assert ours.metrics[key]["low"] < ours[key] < ours.metrics[key]["high"]
    assert ours["explained_variance"] > random["explained_variance"]
    assert random["l0"] == pytest.approx(ours["l0"], abs=0.5)
    assert "explained_variance" not in pca.metrics
    assert residual["sae_top_5_test_accuracy"] > 0.55
    assert json.loads((tmp_path / "a.json").read_text())["results"][0]["metrics"] == ours.metrics
    assert "loses nothing" in str(results)


def test_same_result_cold_warm_damaged_and_in_company(tmp_path, trained, options, monkeypatch):
    (cold,) = isotrope.evaluate(trained, **options)
    with monkeypatch.context() as patch:
        patch.setattr(HookedModel, "read", None)
        other = isotrope.load(trained).rescaled(torch.rand(128) + 0.5)
        assert isotrope.evaluate([other, trained], **options)[1] == cold
        (alone,) = isotrope.evaluate(trained, metrics="tpp", **options)
    assert alone.metrics.items() <= cold.metrics.items()
    for shard in (tmp_path / "cache").rglob("*.safetensors"):
        shard.write_bytes(shard.read_bytes()[:500])
    assert isotrope.evaluate(trained, **options)[0] == cold


def test_every_option_changes_the_result(trained, options):
    changes = [
        {}, {"seed": 1}, {"tokens": "4k"}, {"ce_tokens": "1k"}, {"context": 16}, {"texts_per_class": 100},
        {"probe_seeds": 2}, {"max_norm_ratio": 1.1}, {"layer": 2, "transfer": True},
    ]  # fmt: skip
    found = [
        isotrope.evaluate(trained, **options | {"metrics": ["core", "tpp"]} | change)[0] for change in changes
    ]
    assert len({json.dumps(each.metrics) for each in found}) == len(changes)


def test_wrong_place_is_an_error_not_a_score(trained, options, tiny_models):
    model = tiny_models["neox"]
    cases = [
        (trained, {"layer": 2}, "was trained on gpt_neox.layers.1"),
        (trained, {"model": tiny_models["llama"], "layer": 1}, "was trained on"),
        (random_sae(metadata={"model_name": "pythia-70m"}), {"model": "gpt2", "layer": 1}, "was trained on"),
        (random_sae(d=32), {}, "does not name its model"),
        (random_sae(d=16), {"model": model, "layer": 1}, "takes 16 dimensions"),
        (random_sae("relu", d=32), {"model": model, "layer": 1}, "worse than the mean"),
    ]
    for sae, change, message in cases:
        with pytest.raises(InputError, match=message):
            isotrope.evaluate(sae, **options | change)


def test_json_replaces_no_other_file(trained, options, task_file):
    before = task_file.read_bytes()
    with pytest.raises(InputError, match="holds something else"):
        isotrope.evaluate(trained, json=task_file, **options)
    assert task_file.read_bytes() == before


def test_probe_metrics_need_no_text(tmp_path, trained, options):
    (scores,) = isotrope.evaluate(trained, **options | {"data": tmp_path / "missing", "metrics": "tpp"})
    assert "tpp_threshold_20_total_metric" in scores.metrics


def test_a_model_is_known_by_its_content(tmp_path, trained, options, tiny_models):
    moved = shutil.copytree(tiny_models["neox"], tmp_path / "moved")
    assert isotrope.evaluate(trained, **options, model=moved, metrics="core")[0]["l0"] > 0
    namesake = shutil.copytree(tiny_models["neox"], tmp_path / tiny_models["neox"].name)
    model = transformers.AutoModelForCausalLM.from_pretrained(moved)
    torch.manual_seed(1)
    type(model)(model.config).save_pretrained(namesake)
    with pytest.raises(InputError, match="was trained on"):
        isotrope.evaluate(trained, **options, model=namesake)


def test_latents_are_never_expanded_for_all_tokens(trained, options, monkeypatch):
    real, rows = TopK.forward, []
    monkeypatch.setattr(TopK, "forward", lambda topk, pre: rows.append(pre.numel() // 128) or real(topk, pre))
    monkeypatch.setattr(isotrope.SparseCode, "to_dense", None)
    isotrope.evaluate(trained, **options)
    assert set(rows) == {1}


def test_the_headlines_depend_neither_on_padding_nor_on_the_latents_scale(trained, options):
    options |= {"metrics": ["sparse_probing", "scr", "tpp"], "probe_seeds": 1}
    sae = trained.sae
    # ReLU, since rescaling changes which latents a TopK SAE keeps.
    sae.activation = Relu()
    short, rescaled = isotrope.evaluate(
        [sae, sae.rescaled(torch.rand(128) * 9 + 1)], **options | {"context": 48}
    )
    (long,) = results = isotrope.evaluate(sae, **options | {"context": 256})
    for key in short.metrics.keys() & HEADLINES:
        assert short[key] == pytest.approx(long[key], abs=1e-6) == pytest.approx(rescaled[key], abs=1e-6)
    assert short["tpp_threshold_20_total_metric"] != long["tpp_threshold_20_total_metric"]
    assert str(results).index("TPP, top 20") < str(results).index("SAEBench's sparse probing")


def test_too_few_documents_give_no_interval(trained, options):
    results = isotrope.evaluate(trained, **options | {"metrics": "core", "tokens": "1k", "ce_tokens": 512})
    assert {(each["low"], each["high"]) for each in results[0].metrics.values()} == {(None, None)}
    assert "[too few]" in str(results)


def test_each_sae_is_loaded_once_and_each_task_read_once_for_all(tmp_path, trained, options, monkeypatch):
    calls = []
    for owner, name in (given, "load"), (EvalContext, "shards"):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, name=name: calls.append(name) or real(*a))
    copies = [shutil.copytree(trained, tmp_path / name) for name in "abc"]
    assert len(isotrope.evaluate(copies, references=True, **options)) == 6
    assert sorted(calls) == ["load", "load", "load", "shards"]


def test_activations_of_a_store_give_the_figures_that_closed_the_run(tmp_path, source, trained):
    store = isotrope.collect(**source, tokens=3000, out=tmp_path / "store")
    (scores,) = isotrope.evaluate(trained, activations=store, quiet=True)
    for key in "explained_variance", "ce_loss_increase":
        assert scores[key] == pytest.approx(trained.scores[key], abs=2e-3)
    assert scores.metrics["explained_variance"]["low"] < scores["explained_variance"]
    other = isotrope.collect(**source | {"layer": 2}, tokens=100, held_out_tokens=100, out=tmp_path / "other")
    with pytest.raises(InputError, match=r"was trained on gpt_neox\.layers\.1"):
        isotrope.evaluate(trained, activations=other)


def test_arrays_are_scored_only_on_rows_that_were_not_trained_on(tmp_path):
    """Noise can only be learnt by heart."""
    x, options = torch.randn(400, 64), SMALL | {"width": 512, "k": 2, "batch_size": 64}
    run = isotrope.train(activations=x, out=tmp_path / "run", **options)
    np.save(tmp_path / "x.npy", x.flip(0).numpy())
    for given_rows in x, tmp_path / "x.npy":
        (scores,) = isotrope.evaluate(run, activations=given_rows)
        assert scores["explained_variance"] == pytest.approx(run.scores["explained_variance"], abs=1e-4)
    fresh = torch.randn(4000, 64)
    expected = float(1 - (run.sae(fresh) - fresh).square().sum() / (fresh - fresh.mean(0)).square().sum())
    assert isotrope.evaluate(run, activations=fresh)[0]["explained_variance"] == pytest.approx(
        expected, abs=1e-4
    )
    tuned = isotrope.train(
        activations=x.flip(0), init=run, out=tmp_path / "tuned", **options | {"tokens": 256}
    )
    assert tuned.scores["explained_variance"] < 0.35 or "flatter" in str(tuned)
    with pytest.raises(InputError, match="64 columns, but the activations have 8"):
        isotrope.evaluate(run, activations=torch.randn(99, 8))
