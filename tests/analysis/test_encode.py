import gc
import weakref

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import isotrope
from isotrope import InputError
from isotrope.analysis import encoding, opening, passages
from isotrope.analysis.contrast import differences
from isotrope.analysis.spelling import Speller

TEXTS = [" ".join(tiny.WORDS[i : i + length]) for i, length in enumerate([5, 0, 40, 1, 17, 40, 90, 3])]


@pytest.fixture(scope="module")
def stock(tiny_models):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_models["neox"])


def expected(stock, sae, ids):
    x = stock(torch.tensor(ids)[None].long(), output_hidden_states=True).hidden_states[2][0].detach()
    return sae.encode(x) * torch.tensor(ids != 0)[:, None]


@pytest.mark.parametrize("how", ["named", "loaded", "in small parts"])
def test_latents_are_those_of_each_text_alone(trained, stock, monkeypatch, how):
    sae, options = trained.sae, {"model": stock} if how == "loaded" else {"precision": "float32"}
    if how == "in small parts":
        monkeypatch.setattr(passages, "NUMBERS_AT_ONCE", 32 * 30)
        monkeypatch.setattr(encoding, "MEMORY_BYTES", 1000)
    found = isotrope.encode(sae, iter(TEXTS), max_norm_ratio=float("inf"), **options)
    assert len(found) == len(TEXTS)
    dense = [expected(stock, sae, each.ids) for each in found]
    for text, each, right in zip(TEXTS, found, dense, strict=True):
        assert "".join(each.tokens).split() == ["<s>", *text.split()]
        assert each.kept.tolist() == [False] + [True] * len(text.split())
        np.testing.assert_allclose(each.latents.toarray(), right, atol=1e-4)
    pools = {
        "max": lambda x: x.amax(0),
        "mean": lambda x: x.sum(0) / max(len(x) - 1, 1),
        "last": lambda x: x[-1],
    }
    for name, pool in pools.items():
        pooled = found.pooled(name)
        assert sparse.issparse(pooled)
        np.testing.assert_allclose(pooled.toarray(), torch.stack(list(map(pool, dense))), atol=1e-4)
    assert [latent for latent, _ in found[0].top(3)[2]] == dense[0][2].topk(3).indices.tolist()


def test_a_long_text_goes_on_in_further_contexts_and_streams_whole(trained, stock, monkeypatch):
    monkeypatch.setattr(passages, "NUMBERS_AT_ONCE", 32 * 20)
    parts = list(isotrope.encode(trained, TEXTS, context=16, stream=True, precision="float32"))
    texts = [text for part in parts for text in part]
    assert len(parts) > 2
    assert [[token.strip() for token in each.tokens if "<s>" not in token] for each in texts] == [
        text.split() for text in TEXTS
    ]
    np.testing.assert_allclose(
        texts[6].latents[16:32].toarray(), expected(stock, trained.sae, texts[6].ids[16:32]), atol=1e-4
    )


def test_calls_share_a_model_for_as_long_as_the_sae_lives(trained):
    sae = isotrope.load(trained.folder)
    isotrope.encode(sae, "w1 w2", max_norm_ratio=7)
    hooked = weakref.ref(opening._kept_for[sae])
    assert len(isotrope.encode(sae, [[{"role": "user", "content": "w3"}], [5, 6]], max_norm_ratio=7)) == 2
    assert opening._kept_for[sae] is hooked()
    del sae
    gc.collect()
    assert hooked() is None


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["w1", None], {}, "text 1 is a NoneType"),
        ({"text": "w1"}, {}, "not as a dict"),
        (transformers.BatchEncoding({"input_ids": [[3]]}), {}, "not as a BatchEncoding"),
        ([[999]], {}, "outside the model's vocabulary"),
        ("w1", {"data": "sample"}, "no effect"),
        ("w1", {"layer": 0}, "was trained on"),
    ],
)
def test_bad_input(trained, texts, options, message):
    with pytest.raises(InputError, match=message):
        isotrope.encode(trained, texts, **options)


def test_no_texts_and_displays(trained):
    assert isotrope.encode(trained, []).pooled("max").shape == (0, 128)
    found = isotrope.encode(trained, TEXTS)
    assert "8 texts" in repr(found)
    assert "excluded" in repr(found[0])
    assert "&lt;s&gt;" in found._repr_html_() and "<s>" not in found._repr_html_() + found[0]._repr_html_()


@pytest.fixture(scope="module")
def speller():
    return Speller(transformers.AutoTokenizer.from_pretrained("openai-community/gpt2"))


@given(st.text("ab 天气蝴蝶🙂é\n", max_size=12))
def test_tokens_join_to_the_text_where_they_split_characters(speller, text):
    ids = speller._tokenizer(text)["input_ids"]
    assert "".join(tokens := speller.tokens(ids)) == text
    assert len(tokens) == len(ids)
    assert "\ufffd" not in "".join(speller.tokens(ids[1:-1]))


@given(st.integers(2, 12), st.integers(2, 12), st.integers(0, 999))
def test_effect_sizes_are_scipys(first, second, seed):
    rng = np.random.default_rng(seed)
    dense = rng.integers(-1, 4, (first + second, 6)) * (rng.random((first + second, 6)) < 0.5)
    for each in differences(sparse.csr_array(dense.astype(np.float32)), first, 19, 0):
        a, b = dense[:first, each.latent], dense[first:, each.latent]
        assert each.auc == pytest.approx(stats.mannwhitneyu(a, b).statistic / (first * second))
        if a.var() + b.var():
            assert each.cohens_d == pytest.approx(
                stats.ttest_ind(a, b).statistic * (1 / first + 1 / second) ** 0.5, abs=1e-9
            )


def test_with_no_difference_one_is_reported_once_in_twenty_times():
    """Among rare latents and sets of unequal size, where an approximate test fails."""
    rng, reported = np.random.default_rng(0), 0
    for seed in range(300):
        dense = rng.exponential(size=(60, 100)) * (rng.random((60, 100)) < np.logspace(-2, 0, 100))
        reported += min(each.p for each in differences(sparse.csr_array(dense), 10, 99, seed)) <= 0.05
    assert 5 <= reported <= 26


def test_contrast_finds_a_latent_of_the_word_that_differs(trained):
    rng = np.random.default_rng(0)
    plain = [" ".join(rng.choice(tiny.WORDS[10:], 8)) for _ in range(80)]
    found = isotrope.contrast(trained, [f"{text} w3" for text in plain[:40]] * 2, plain[40:], pool="last")
    assert found.sizes == (40, 40)
    assert found[0].p == 0.001 and found[0].auc > 0.9
    assert isotrope.encode(trained, "w50 w3").pooled("last")[0, found[0].latent] > 0
    assert "corrected for all latents" in repr(found)
    with pytest.raises(InputError, match="two different texts"):
        isotrope.contrast(trained, ["w1", "w1"], plain)
