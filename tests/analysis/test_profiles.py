import json

import numpy as np
import pytest
import tiny
import torch
import transformers
from helpers import random_sae

import isotrope
from isotrope import InputError
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.source import Origins
from isotrope.analysis.observations import Observations, Wanted
from isotrope.analysis.passages import Passages
from isotrope.analysis.relations import nearest
from isotrope.commands import collect
from isotrope.text.pieces import key_of


def test_observations_match_keeping_everything():
    sae, x, tokens = random_sae(), torch.randn(40, 30, 16), torch.arange(1200).view(40, 30)
    kept = torch.rand(40, 30) > 0.1
    seen, latents, (top, _, before, after, *_) = (
        Observations(sae, seed=0),
        sae.encode(x) * kept[..., None],
        Wanted(),
    )
    for ids, rows, counted in zip(tokens.split(7), x.split(7), kept.split(7), strict=True):
        origins = Origins(
            ids.flatten(), ids.flatten() % 30, ids.flatten() // 30, counted.flatten().nonzero()[:, 0]
        )
        seen.add(Passages(origins, rows[counted]))
    assert torch.equal(seen.histogram.sum(1), (latents > 0).sum((0, 1)))
    torch.testing.assert_close(
        seen.top.priority.sort(descending=True).values, latents.amax(1).T.topk(top).values
    )
    for examples in seen.top, seen.sampled:
        latent, slot = (examples.priority > 0).nonzero(as_tuple=True)
        ids, documents, positions = (
            examples.tokens[latent, slot],
            examples.documents[latent, slot],
            examples.positions[latent, slot],
        )
        torch.testing.assert_close(
            examples.values[latent, slot], latents.flatten(0, 1)[ids, latent[:, None]] * (ids >= 0)
        )
        torch.testing.assert_close(examples.values[latent, slot, before], latents.amax(1)[documents, latent])
        assert torch.equal(ids[:, before], 30 * documents + positions)
        assert torch.equal(
            (ids >= 0).sum(1), positions.clamp_max(before) + 1 + (29 - positions).clamp_max(after)
        )


def test_nearest_is_by_cosine():
    a, b = random_sae().W_dec, random_sae(seed=1).W_dec
    assert nearest(a, b, 3)[0] == torch.cosine_similarity(a[:, None], b, dim=-1).topk(3).indices.tolist()


def test_a_profile_agrees_with_encode_and_with_the_unembedding(trained, tiny_models):
    rng, sae = np.random.default_rng(0), trained.sae
    texts = [" ".join(rng.choice(tiny.WORDS, 20)) for _ in range(50)]
    found, encoded = (
        isotrope.profile(sae, texts, latents=np.array([7, 3]), quiet=True),
        isotrope.encode(sae, texts),
    )
    assert list(found) == [7, 3]
    values = np.stack([each.latents[:, [7]].toarray()[:, 0] for each in encoded])
    assert found[7].rate == pytest.approx((values > 0).sum() / found.tokens) == found.rates[7]
    best = found[7].top[0]
    # Texts that start alike tie.
    assert values[best.document, best.position] == pytest.approx(values.max(), rel=1e-5)
    assert best.strongest == encoded[best.document].tokens[best.position]
    assert found.typical_top[7] == pytest.approx(np.sort(values.max(1))[-6])

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_models["neox"])
    norm = model.gpt_neox.final_layer_norm
    logits = model.get_output_embeddings()(norm(100 * sae.W_dec[7]) - norm(torch.zeros(32)))
    spelt = [found.speller.spell(int(each)) for each in logits.argsort(descending=True)]
    assert (found[7].promotes, found[7].suppresses) == (spelt[:10], spelt[::-1][:10])
    assert "Top contexts" in repr(found[7]) and "<table>" in found._repr_html_()
    with pytest.raises(KeyError, match="not among"):
        found[4]
    with pytest.raises(InputError, match="no latent 128"):
        isotrope.profile(sae, texts, latents=[128])


def test_a_store_keeps_each_rows_token_and_gives_contexts_without_the_model(
    trained, source, tmp_path, monkeypatch
):
    monkeypatch.setattr(collect, "SHARD_BYTES", 1)
    store = isotrope.collect(**source, precision="float32", tokens=20_000, out=tmp_path / "store")
    (_, _), (array, origins) = store.shards()
    rows = origins.places[:5].numpy()
    assert origins.positions[rows].tolist() == [1, 2, 3, 4, 5] and len(origins.places) == array.shape[0]
    (text,) = isotrope.encode(trained, [origins.tokens[:32]], precision="float32")
    np.testing.assert_allclose(text.latents[rows].toarray(), trained.sae.encode(array.read(0, 5)), atol=1e-4)

    monkeypatch.setattr(HookedModel, "read_rows", None)
    found = isotrope.profile(trained, activations=store, precision="float32", quiet=True)
    assert found.tokens == 20_000
    context = found[0].top[0]
    documents = {
        key_of(json.loads(line)["text"]): json.loads(line)["text"]
        for line in source["data"].read_text().splitlines()
    }
    assert context.strongest.strip() in documents[context.document].split()
