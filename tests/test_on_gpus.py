"""Whole commands on a GPU, against the same on the CPU. The models are random, so no network is needed."""

import pytest
import torch
import transformers
from activations.families import random_model, save
from helpers import SMALL, needs_cuda, needs_mps, weights

import isotrope
from isotrope.activations import placement, stages
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.mixed_precision import reduced_precisions
from isotrope.activations.models import ModelFiles
from isotrope.storage import read_json

# The CPU stands in as well, so that these tests themselves are tested.
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda), pytest.param("mps", marks=needs_mps)]


@pytest.mark.parametrize("device", DEVICES)
def test_collect_train_eval_and_splice(device, source, task_file, tmp_path, monkeypatch):
    exact = {"device": "cpu", "precision": "float32"}
    store, right = (
        isotrope.collect(**source, **options, tokens=20_000, out=tmp_path / name)
        for name, options in (("store", {"device": device}), ("exact", exact))
    )
    assert (store.held_out() - right.held_out()).norm() < 0.03 * right.held_out().norm()

    monkeypatch.setattr(stages, "SMALLEST_STAGE_BYTES", 0)
    run, again, reference = (
        isotrope.train(activations=store, **SMALL, **options, k=8, closing_tokens=256, out=tmp_path / name)
        for name, options in (
            ("run", {"device": device}),
            ("again", {"device": device}),
            ("reference", exact),
        )
    )
    assert weights(run) == weights(again)
    assert run.scores["explained_variance"] == pytest.approx(reference.scores["explained_variance"], abs=0.02)
    assert run.scores["ce_loss_increase"] == pytest.approx(reference.scores["ce_loss_increase"], abs=0.02)
    chosen = read_json(run.folder / "run.json")["kernels"]
    assert chosen["name"] in {"cpu": ["numba"], "cuda": ["triton", "portable"], "mps": ["portable"]}[device]

    asked = {"data": source["data"], "tasks": task_file, "context": 32, "tokens": 2048, "quiet": True}
    (scores,), (expected,) = (
        isotrope.evaluate(run.folder, **asked, **options) for options in ({"device": device}, exact)
    )
    for key in "explained_variance", "ce_loss_with_sae", "sae_top_1_test_accuracy":
        assert scores[key] == pytest.approx(expected[key], abs=0.03)

    model, tokens, logits = (
        transformers.AutoModelForCausalLM.from_pretrained(source["model"]),
        torch.arange(9)[None],
        [],
    )
    for place in "cpu", device:
        with isotrope.splice(model.to(place), isotrope.load(run.folder, place), steer={3: 2.0}):
            logits.append(model(tokens.to(place)).logits.cpu())
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "arch", [pytest.param(each, marks=needs_cuda) for each in ("relu", "matryoshka", "jumprelu", "gated")]
)
def test_training_from_text_repeats_bit_for_bit(arch, source, tmp_path):
    options = source | SMALL | {"arch": arch, "l0": 8, "width": 2048, "device": "cuda", "kernels": "portable"}
    assert len({weights(isotrope.train(**options, out=tmp_path / name)) for name in "ab"}) == 1


@pytest.mark.parametrize("family", [pytest.param(each, marks=needs_cuda) for each in ("qwen3_moe", "gemma2")])
def test_a_bfloat16_model_on_as_many_gpus_as_there_are(family, tmp_path, monkeypatch):
    model, tokens = random_model(family), torch.randint(1, 128, (4, 16))
    hooked = HookedModel(ModelFiles(save(model, tmp_path)), 2, torch.device("cuda", 0))
    monkeypatch.setattr(
        placement, "memory_of", lambda _: int(1.2 * hooked.weights.weight_bytes(range(4), True))
    )
    exact = hooked.read(tokens)
    torch.testing.assert_close(
        hooked.logits(tokens.cuda(), exact).cpu(), model(tokens).logits, atol=1e-3, rtol=1e-3
    )
    devices = {each.device for each in hooked.whole().parameters()}
    assert (len(devices) > 1) == (torch.cuda.device_count() > 1)
    for precision in reduced_precisions(hooked.device, "auto"):
        hooked.use(precision)
        assert ((hooked.read(tokens) - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.05
