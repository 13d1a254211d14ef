import itertools
from string import ascii_lowercase

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import isotrope
from isotrope.activations.models import ModelFiles
from isotrope.evaluation.absorption import of_words
from isotrope.evaluation.first_letters import letter_probes, word_prompts
from isotrope.sae import SAE, Relu

WORDS = ["".join(each) for each in itertools.product(ascii_lowercase, "xyzw", "bcdfghjklm")]


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    """Column i of an embedding is 1 for the ith letter. Column 26 marks the quarter of words with an x."""

    def plant(model):
        rows = model.get_input_embeddings().weight[2:].zero_()
        for row, word in zip(rows, WORDS, strict=False):
            row[ascii_lowercase.index(word[0])], row[26] = 1, float(word[1] == "x")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "WORDS", [*WORDS, "has", "the", "first", "letter", ":", *ascii_lowercase.upper()])
        plain = tiny.model(tmp_path_factory.mktemp("plain"))
    return tiny.edited(tmp_path_factory.mktemp("speller"), plain, plant)


def test_prompts_end_at_a_word_that_they_do_not_solve(speller):
    files = ModelFiles(str(speller))
    train, test, again = word_prompts(files.vocabulary, seed=0)
    assert {each[-1] for each in train.prompts}.isdisjoint(each[-1] for each in test.prompts)
    assert [each[-1] for each in test.prompts] == [each[-1] for each in again.prompts]
    words = files.tokenizer.convert_ids_to_tokens(
        next(each for each in train.prompts if 2 <= each[-1] < 1000)
    )
    lines = np.reshape(words[1:-1], (10, 7))
    assert all(" ".join(line[1:]) == f"has the first letter : {line[0][0].upper()}" for line in lines)
    assert words[-1] not in lines[:, 0]


def test_absorption_tells_a_clean_sae_from_one_that_absorbs(speller):
    letters, marker = torch.eye(32)[:26], torch.eye(32)[26]
    clean = SAE(Relu(), torch.eye(32), torch.zeros(32), torch.eye(32), torch.zeros(32))
    # A letter's latent is silent on marked words. Those are in a latent for letter and marker together.
    encoder, biases = torch.cat([letters - marker, letters + marker]).T, torch.arange(52) // 26 * -1.0
    absorbing = SAE(
        Relu(), encoder.contiguous(), biases, torch.cat([letters, letters + marker]), torch.zeros(32)
    )
    options = {
        "model": speller,
        "layer": "blocks.0.hook_resid_pre",
        "metrics": "absorption",
        "transfer": True,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("isotrope.evaluation.absorption.MOST_MAIN", 1)
        scores = isotrope.evaluate([clean, absorbing], **options, quiet=True)
    assert scores[0]["mean_absorption_fraction_score"] == 0
    for key in "mean_absorption_fraction_score", "mean_full_absorption_score":
        assert scores[1].metrics[key]["low"] < scores[1][key] < scores[1].metrics[key]["high"]
        assert 0.15 < scores[1][key] < 0.5
    assert isotrope.evaluate(absorbing, **options, quiet=True)[0]["mean_num_split_features"] > 1.5


def test_a_vocabulary_without_words_is_skipped(trained):
    assert "words in its vocabulary" in str(isotrope.evaluate(trained, metrics="absorption", quiet=True))


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_probes_match_autograd(form):
    x, letters = np.random.default_rng(0).random((260, 8), np.float32), np.arange(260) % 26
    weights, y = torch.zeros(9, 26, dtype=torch.float64, requires_grad=True), torch.eye(26)[letters].double()
    optimiser = torch.optim.Adam([weights], 0.01, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 1e-3 ** (1 / 50))
    rng, loss_of = np.random.default_rng([0, 3]), torch.nn.BCEWithLogitsLoss(pos_weight=torch.full((26,), 25))
    for _ in range(50):
        for rows in np.split(rng.permutation(260), [97, 194]):
            logits = torch.from_numpy(x[rows]).double() @ weights[:-1] + weights[-1]
            (loss_of(logits, y[rows]) + 0.01 * weights[:-1].abs().sum(0).mean()).backward()
            optimiser.step()
            optimiser.zero_grad()
        schedule.step()
    found = np.vstack(letter_probes(form(x), letters, batch=97, l2=1e-4, l1=0.01, seed=0))
    assert np.allclose(found, weights.detach(), atol=1e-3)


@given(st.integers(0, 1000))
def test_fractions_match_the_definition(seed):
    rng = np.random.default_rng(seed)
    latents, cosines = rng.random((20, 12)) * (rng.random((20, 12)) < 0.4), rng.uniform(-0.3, 0.8, 12)
    projections = rng.uniform(-0.2, 2, 20)
    for row, p, found in zip(
        latents, projections, of_words(latents, np.array([0, 1]), cosines, projections)[0], strict=True
    ):
        main = row[:2] @ cosines[:2]
        others = sum(sorted(f * c for f, c in zip(row[2:], cosines[2:], strict=True) if c >= 0.1)[-3:])
        taken = min(others, p - main)
        assert found == pytest.approx(
            0 if main >= p or others / p < 0.4 else 1 if main <= 0 else taken / (taken + main)
        )
