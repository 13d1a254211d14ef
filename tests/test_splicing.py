import pytest
import torch
import transformers
from helpers import SMALL, random_sae

import isotrope
from isotrope import InputError

TOKENS = torch.tensor([[0, 5, 9, 0, 30, 7]])


@pytest.fixture
def model(tiny_models):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_models["neox"]).requires_grad_(False)


def entering_next_block(model):
    seen = []
    with model.gpt_neox.layers[2].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(TOKENS)
    return seen[0]


def test_reconstructs_ablates_and_steers_but_not_at_special_tokens(model, trained):
    sae, x, ordinary = trained.sae, entering_next_block(model), (TOKENS != 0)[..., None]
    latents = sae.encode(x)
    i = int(latents[0, 1].argmax())
    cases = [
        ({}, sae(x)),
        ({"ablate": [i]}, x - latents[..., i, None] * sae.W_dec[i]),
        ({"steer": {i: 3.0}}, x + 3 * sae.W_dec[i]),
        ({"edit": torch.zeros_like, "keep_error": False}, sae.b_dec),
    ]
    for options, expected in cases:
        with isotrope.splice(model, sae, **options):
            torch.testing.assert_close(entering_next_block(model), torch.where(ordinary, expected, x))
    assert torch.equal(entering_next_block(model), x)


def test_generation_with_a_cache_matches_that_without(model, trained):
    with isotrope.splice(model, trained.sae, steer={3: 5.0}):
        a, b = (
            model.generate(TOKENS[:, :3], attention_mask=torch.ones(1, 3), max_new_tokens=5, use_cache=each)
            for each in (True, False)
        )
    assert torch.equal(a, b)


def test_unknown_latent(model, trained):
    with pytest.raises(InputError, match="no latent 128"), isotrope.splice(model, trained.sae, ablate=[128]):
        pass


@pytest.mark.parametrize("options", [{"ablate": []}, {"steer": {}}, {"ablate": iter(())}])
def test_an_empty_edit_leaves_the_model_as_it_is(model, trained, options):
    clean = model(TOKENS).logits
    with isotrope.splice(model, trained.sae, **options):
        assert torch.equal(model(TOKENS).logits, clean)


def test_the_limit_of_an_sae_from_arrays_applies(tmp_path, model):
    x = entering_next_block(model)
    rows = torch.randn(3000, 32) * x.norm(dim=-1).min() / 100
    sae = isotrope.train(activations=rows, out=tmp_path, **SMALL).sae
    with isotrope.splice(model, sae, layer=1):
        assert torch.equal(entering_next_block(model), x)


@pytest.mark.parametrize("family", ["neox", "gemma2"])
def test_embeddings_give_what_their_ids_give(tiny_models, trained, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_models[family])
    sae, embeddings = trained.sae, model.get_input_embeddings()(TOKENS)
    sae.metadata["isotrope"]["max_norm"] = None
    with isotrope.splice(model, sae, layer=1):
        assert torch.equal(model(inputs_embeds=embeddings).logits, model(TOKENS).logits)


def test_hidden_states_show_the_edit_each_time_and_splices_nest(model, trained):
    sae, clean = trained.sae, entering_next_block(model)
    for _ in range(2):
        with isotrope.splice(model, sae, steer={3: 1.0}):
            with isotrope.splice(model, sae, steer={3: 0.5}):
                shown = model(TOKENS, output_hidden_states=True).hidden_states[2]
            torch.testing.assert_close(shown[0, 1], clean[0, 1] + 1.5 * sae.W_dec[3])
            torch.testing.assert_close(entering_next_block(model)[0, 1], clean[0, 1] + sae.W_dec[3])


@pytest.mark.parametrize("kind", ["topk", "relu", "jumprelu"])
@pytest.mark.parametrize("rows", [255, 256, 600])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_row_of_nan_is_encoded_as_nan(kind, rows, sparse):
    sae, x = random_sae(kind, d=256, width=2048), torch.randn(rows, 256)
    clean = sae.encode(x)
    x[7, 0] = torch.nan
    latents = sae.encode(x, sparse=True).to_dense() if sparse else sae.encode(x)
    assert latents[7].isnan().any()
    torch.testing.assert_close(latents[8:], clean[8:], atol=1e-4, rtol=1e-4)


def test_splices_that_end_out_of_order_leave_the_model_clean(model, trained):
    clean = model(TOKENS).logits
    splices = [isotrope.splice(model, trained.sae, steer={3: 5.0}) for _ in range(2)]
    for each in splices:
        each.__enter__()
    for each in splices:
        each.__exit__(None, None, None)
    assert torch.equal(model(TOKENS).logits, clean)
    assert "forward" not in vars(model.gpt_neox.layers[1])
