import pytest
import torch
import transformers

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
