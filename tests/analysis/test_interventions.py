"""Attribution, and steering in units at chosen tokens."""

import copy

import numpy as np
import pytest
import torch
import transformers
from activations.families import random_model
from helpers import random_sae

import isotrope
from isotrope import InputError

TEXT = "w5 w9 w40 w7 w7 w100"


@pytest.fixture(scope="module")
def model(tiny_models):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_models["neox"])


def placed(kind):
    sae = random_sae(d=32, metadata={"hook_name": "blocks.1.hook_resid_post"})
    sae.W_dec.mul_(0.05)
    sae.normalisation = kind if kind != "transcoder" else None
    if kind == "transcoder":
        hooks = {"hook_name": "blocks.1.mlp.hook_in", "hook_name_out": "blocks.1.hook_mlp_out"}
        return isotrope.Transcoder(
            sae.activation, sae.W_enc, sae.b_enc, sae.W_dec, sae.b_dec, hooks, torch.eye(32) / 9
        )
    return sae


@pytest.mark.parametrize("kind", [None, "layer_norm", "transcoder"])
def test_attributions_match_real_ablations_and_add_up(model, kind):
    sae, ids, options = (
        placed(kind),
        torch.tensor([[0, 7, 11, 42, 9, 9, 102]]),
        {"model": model, "max_norm_ratio": float("inf")},
    )
    found = isotrope.attribute(sae, TEXT, ("w3", "w4"), method="gradient", **options)
    for effect in found.top[:3]:
        with isotrope.splice(model, sae, ablate=[effect.latent], positions=effect.position):
            logits = model(ids).logits[0, -1].detach()
        assert found.value - float(logits[5] - logits[6]) == pytest.approx(effect.ablation, abs=1e-4)
        assert effect.attribution == pytest.approx(effect.ablation, rel=0.25)
        assert found.latents[effect.position, effect.latent] == effect.attribution
    whole = isotrope.attribute(
        sae, TEXT, lambda logits: logits.sin().sum(), method="integrated", steps=64, **options
    )
    assert whole.latents.sum() + whole.error.sum() == pytest.approx(whole.value - whole.baseline, rel=0.01)
    assert not whole.latents[[0]].nnz and whole.error[0] == 0
    assert "Real ablation" in found._repr_html_()


def test_attribution_with_the_saes_own_model(trained, model):
    named, loaded = (
        isotrope.attribute(trained, TEXT, **options)
        for options in ({"precision": "float32"}, {"model": model})
    )
    np.testing.assert_allclose(named.by_latent, loaded.by_latent, atol=1e-4)
    assert not any(each.grad is not None for each in model.parameters())
    for target, message in (
        ("w1 w2", "not one token"),
        (lambda logits: 1.0, "tensor of one number"),
        (999, "no token"),
    ):
        with pytest.raises(InputError, match=message):
            isotrope.attribute(trained, TEXT, target)


def test_a_model_object_is_used_as_it_is_at_each_call(trained, model):
    half = copy.deepcopy(model).half()
    with pytest.raises(InputError, match=r"model\.float"):
        isotrope.attribute(trained, TEXT, model=half)
    with pytest.raises(InputError, match="was trained on"):
        isotrope.encode(trained, TEXT, model=half, layer=0)
    own, ids, shift = half.float(), torch.tensor([[0, 7, 11, 42, 9, 9, 102]]), torch.linspace(-0.05, 0.05, 32)
    before = isotrope.encode(trained, TEXT, model=own).pooled("max")
    with own.gpt_neox.layers[1].register_forward_hook(lambda *call: call[2] + shift):
        assert (isotrope.encode(trained, TEXT, model=own).pooled("max") != before).nnz
        found = isotrope.attribute(trained, TEXT, lambda logits: logits[-1, 5], model=own)
        assert found.value == pytest.approx(own(ids).logits[0, -1, 5].item(), abs=1e-5)


def test_steps_are_added_until_the_attributions_add_up(model):
    def remainder(**options):
        found = isotrope.attribute(
            placed(None), TEXT, lambda logits: (300 * logits[-1, 5]).sin(), model=model, **options
        )
        return abs(found.value - found.baseline - found.latents.sum() - found.error.sum())

    assert remainder() < 0.1 < remainder(steps=16)


def latents_within(model, sae, ids, **options):
    seen = []
    with isotrope.splice(model, sae, **options, edit=lambda latents: seen.append(latents) or latents):
        model(ids)
    return seen[0]


def test_steering_and_clamping_in_units(trained, model, corpus):
    sae, ids = trained.sae, torch.arange(3, 13).view(2, 5)
    found = isotrope.profile(sae, data=corpus, tokens=4000, context=32, latents=[1, 2], quiet=True)
    clean, edited = (
        latents_within(model, sae, ids),
        latents_within(model, sae, ids, steer={1: 2}, clamp={2: 0.5}, unit=found),
    )
    torch.testing.assert_close(edited[..., 1], clean[..., 1] + 2 * float(found.typical_top[1]))
    assert (edited[..., 2] == 0.5 * found.typical_top[2]).all()
    for options, message in [
        ({"steer": {3: 1}, "unit": found}, "has no unit"),
        ({"ablate": 3}, "a list of latents"),
        ({"steer": [3]}, "latent: value"),
        ({"steer": {3: 1}, "unit": 2.0}, "isotrope.profile"),
        ({"steer": {3: 1}, "clamp": {3: 1}}, "is clamped"),
        ({"steer": {3: 1}, "rows": [2]}, "no row 2"),
        ({"steer": {3: 1}, "positions": [True, False]}, "list of numbers"),
    ]:
        with pytest.raises(InputError, match=message):
            latents_within(model, sae, ids, **options)
    with pytest.raises(InputError, match="for this SAE"):
        latents_within(model, random_sae(d=32, width=sae.width), ids, steer={1: 1}, unit=found, layer=1)
    for texts, options, message in ("corpus.jsonl", {}, "as data="), ([TEXT], {"tokens": 2}, "all the given"):
        with pytest.raises(InputError, match=message):
            isotrope.profile(sae, texts, **options)


@pytest.mark.parametrize(
    ("positions", "changed"),
    [(-1, [4]), ([1, 6], [1, 6]), (slice(5, None), [5, 6, 7]), (slice(-2, 6), [3, 4, 5])],
)
def test_positions_and_rows_hold_while_generating(model, positions, changed):
    sae, ids = placed(None), torch.arange(3, 13).view(2, 5)
    ask = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True}
    with isotrope.splice(model, sae, steer={3: 9.0}, positions=positions, rows=1):
        written = model.generate(ids, output_hidden_states=True, **ask)
    steered = torch.cat([step[2] for step in written.hidden_states], 1)
    expected = model(written.sequences[:, :-1], output_hidden_states=True).hidden_states[2].detach()
    expected[1, changed] += 9 * sae.W_dec[3]
    torch.testing.assert_close(steered, expected, atol=1e-4, rtol=1e-4)


def test_positions_in_a_recurrent_model_need_no_cache():
    model, sae, ids = random_model("mamba"), placed(None), torch.arange(3, 8)[None]
    with isotrope.splice(model, sae, steer={3: 1.0}, positions=[1]):
        model.generate(ids, max_new_tokens=2, use_cache=False)
        with pytest.raises(InputError, match="use_cache=False"):
            model.generate(ids, max_new_tokens=2)
