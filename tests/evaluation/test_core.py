import numpy as np
import pytest
import torch
import transformers
from helpers import CPU, activations, random_sae

from isotrope.activations.exclusion import Exclusion
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.models import ModelFiles
from isotrope.evaluation.intervals import estimates
from isotrope.evaluation.model_loss import Scored, model_loss
from isotrope.evaluation.reconstruction import independent, reconstruction


def figures(sae, batches):
    return estimates(reconstruction(sae, independent(batches), np.random.default_rng(0)))


def test_figures_match_their_definitions():
    sae, x = random_sae(d=24), activations(1000)
    batches, f, x_hat = x.split(300), sae.encode(x), sae(x)
    error = (x - x_hat).square().sum(1)
    r, s = (np.mean([float(part.mean()) for part in each.split(300)]) for each in (error, x.square().sum(1)))
    expected = {
        "explained_variance": 1 - error.sum() / (x - x.mean(0)).square().sum(),
        "explained_variance_uncentred": 1 - r / (s - (s / 24) ** 2),
        "explained_variance_legacy": (
            1 - error / torch.cat([(b - b.mean(0)).square().sum(1) for b in batches])
        ).mean(),
        "l0": (f > 0).sum() / 1000,
        "l1": f.sum() / 1000,
        "cossim": torch.cosine_similarity(x, x_hat).mean(),
        "frac_alive": (f.sum(0) > 0).float().mean(),
        "freq_over_10_percent": ((f > 0).sum(0) > 100).float().mean(),
    }
    found = figures(sae, batches)
    assert {key: found[key]["value"] for key in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, rel=1e-4
    )


def test_a_batch_of_one_token_spoils_no_figure():
    sae, x = random_sae(d=24), activations()
    with_it, without = figures(sae, [x[:500], x[500:501]]), figures(sae, [x[:500]])
    assert with_it.keys() == without.keys()
    key = "explained_variance_legacy"
    assert with_it[key]["value"] == pytest.approx(without[key]["value"])


def test_predicting_the_mean_scores_zero():
    sae, x = random_sae(d=24), activations() + 1000
    sae.W_dec.zero_(), sae.b_dec.copy_(x.mean(0))
    assert figures(sae, x.split(500))["explained_variance"]["value"] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("module", ["gpt_neox.layers.1", "gpt_neox.layers.1.mlp"])
def test_losses_match_a_hooked_model_and_excluded_tokens_pass_through(tiny_models, module):
    hooked, sae, tokens = (
        HookedModel(ModelFiles(str(tiny_models["neox"])), module, CPU),
        random_sae(d=32),
        torch.randint(8, (6, 20)),
    )
    x = hooked.read(tokens)
    exclusion = Exclusion((0,), float(x.norm(dim=-1).quantile(0.8)) + 1e-3)
    kept = exclusion.apply(x, tokens)[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_models["neox"])

    def logs(new):
        def splice(_module, _inputs, output):
            return (new, *output[1:]) if isinstance(output, tuple) else new

        with model.get_submodule(module).register_forward_hook(splice), torch.no_grad():
            return model(tokens).logits.log_softmax(-1)

    clean, spliced, zero = logs(x), logs(torch.where(kept[..., None], sae(x), x)), logs(0 * x)
    ce, with_bos = (
        [
            float(-each[:, :-1].gather(-1, tokens[:, 1:, None])[counted].mean())
            for each in (clean, spliced, zero)
        ]
        for counted in (kept[:, :-1] & (tokens[:, 1:] != 0), kept[:, :-1])
    )
    kl = [float((clean.exp() * (clean - each)).sum(-1)[kept].mean()) for each in (spliced, zero)]
    hooked.exclusion = exclusion
    (found,) = model_loss([sae], hooked, map(Scored, tokens.split(4), x.split(4), tokens.split(4)), seed=0)
    assert found["ce_loss_without_sae"][0] == pytest.approx(ce[0], rel=1e-5)
    assert found["ce_loss_increase"][0] == pytest.approx(ce[1] - ce[0], abs=1e-4)
    assert found["ce_loss_without_sae_all_targets"][0] == pytest.approx(with_bos[0], rel=1e-5)
    assert found["ce_loss_score"][0] == pytest.approx((ce[2] - ce[1]) / (ce[2] - ce[0]), rel=2e-3)
    assert found["kl_div_score"][0] == pytest.approx(1 - kl[0] / kl[1], rel=1e-3)


def test_intervals_cover_the_truth_where_documents_differ():
    """Each document has its own scale and length, so its tokens tell far less than as many others would."""
    sae, rng = random_sae(d=24), np.random.default_rng(0)
    pool = activations(4000)

    def sample(documents):
        keys = torch.from_numpy(
            np.repeat(4 * rng.integers(2**40, size=documents), rng.integers(5, 40, documents))
        )
        _, owners = keys.unique(return_inverse=True)
        x = (
            pool[rng.integers(4000, size=len(keys))]
            * torch.from_numpy(rng.lognormal(0, 0.3, documents)).float()[owners, None]
        )
        return estimates(reconstruction(sae, zip(x.split(2048), keys.split(2048), strict=True), rng))["l1"]

    truth, found = sample(10_000)["value"], [sample(150) for _ in range(100)]
    assert sum(each["low"] <= truth <= each["high"] for each in found) >= 90
    assert np.mean([each["high"] - each["low"] for each in found]) < 6 * np.std(
        [each["value"] for each in found]
    )
    assert sample(20)["low"] is None
