"""Files made from each format's definition. benchmarks/formats.py runs the peers' own loaders."""

import json

import numpy as np
import pytest
import torch
from helpers import random_sae
from safetensors.torch import save_file

import isotrope
from isotrope import InputError

generator = torch.Generator().manual_seed(0)
X, E, D, b_dec, b, gate, r = (
    torch.randn(s, generator=generator) for s in ((9, 6), (6, 20), (20, 6), (6,), (20,), (20,), (20,))
)
H, THRESHOLD, NORMS = (X - b_dec) @ E, gate.abs(), D.norm(dim=1)
BASE = {"W_enc": E, "W_dec": D, "b_dec": b_dec}
GATED = (H + gate > 0) * (H * r.exp() + b).relu()


def top(pre):
    return pre.relu() * (pre >= pre.topk(3).values[:, -1:])


def jump(pre, threshold=THRESHOLD):
    return pre * (pre > threshold)


def write(folder, config_name, config, weights_name, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / config_name).write_text(json.dumps(config))
    tensors = {name: each.contiguous() for name, each in tensors.items()}
    torch.save(tensors, folder / weights_name) if weights_name == "ae.pt" else save_file(
        tensors, folder / weights_name
    )
    return folder


def saelens(folder, config, tensors):
    return write(
        folder, "cfg.json", {"d_in": 6, "d_sae": 20} | config, "sae_weights.safetensors", BASE | tensors
    )


def sparsify(folder, **config):
    tensors = {"encoder.weight": E.T, "encoder.bias": b, "W_dec": D, "b_dec": b_dec}
    return write(folder, "cfg.json", {"d_in": 6, "k": 3} | config, "sae.safetensors", tensors)


def check(sae, latents, decoder=D):
    for code in sae.encode(X), sae.encode(X, sparse=True):
        torch.testing.assert_close(
            code if isinstance(code, torch.Tensor) else code.to_dense(), latents, atol=1e-4, rtol=1e-5
        )
        torch.testing.assert_close(sae.decode(code), latents @ decoder + b_dec, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("config", "tensors", "latents", "decoder"),
    [
        ({"architecture": "standard"}, {"b_enc": b}, (H + b).relu(), D),
        ({"architecture": "standard", "apply_b_dec_to_input": False}, {"b_enc": b}, (X @ E + b).relu(), D),
        ({"architecture": "topk", "k": 3}, {"b_enc": b}, top(H + b), D),
        ({"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 3}}, {"b_enc": b}, top(H + b), D),
        (
            {"architecture": "topk", "k": 3, "rescale_acts_by_decoder_norm": True},
            {"b_enc": b},
            top((H + b) * NORMS),
            D / NORMS[:, None],
        ),
        ({"architecture": "jumprelu"}, {"b_enc": b, "threshold": THRESHOLD}, jump(H + b), D),
        ({"architecture": "jumprelu"}, {"b_enc": b, "log_threshold": THRESHOLD.log()}, jump(H + b), D),
        ({"architecture": "gated"}, {"b_gate": gate, "b_mag": b, "r_mag": r}, GATED, D),
    ],
)
def test_reads_saelens(tmp_path, config, tensors, latents, decoder):
    check(isotrope.load(saelens(tmp_path, config, tensors)), latents, decoder)


LINEAR = {"encoder.weight": E.T, "decoder.weight": D.T}
BATCH = {"b_dec": b_dec, "k": torch.tensor(3), "threshold": torch.tensor(0.5)}


@pytest.mark.parametrize(
    ("kind", "tensors", "latents", "decoder"),
    [
        (
            "AutoEncoder",
            LINEAR | {"encoder.bias": b, "bias": b_dec},
            (H + b).relu() * NORMS,
            D / NORMS[:, None],
        ),
        ("AutoEncoderTopK", LINEAR | BATCH | {"encoder.bias": b}, top(H + b), D),
        ("BatchTopKSAE", LINEAR | BATCH | {"encoder.bias": b}, jump(H + b, 0.5), D),
        (
            "MatryoshkaBatchTopKSAE",
            BASE | BATCH | {"b_enc": b, "group_sizes": torch.tensor([20])},
            jump(H + b, 0.5),
            D,
        ),
        ("JumpReluAutoEncoder", BASE | {"b_enc": b, "threshold": THRESHOLD}, jump(X @ E + b), D),
        (
            "GatedAutoEncoder",
            LINEAR | {"decoder_bias": b_dec, "gate_bias": gate, "mag_bias": b, "r_mag": r},
            GATED,
            D,
        ),
    ],
)
def test_reads_dictionary_learning(tmp_path, kind, tensors, latents, decoder):
    trainer = {"dict_class": kind, "layer": 4, "lm_name": "m", "submodule_name": "resid_post_layer_4"}
    sae = isotrope.load(write(tmp_path, "config.json", {"trainer": trainer}, "ae.pt", tensors))
    check(sae, latents, decoder)
    assert sae.metadata == {"model_name": "m", "hook_name": "blocks.4.hook_resid_post"}


def test_reads_gemma_scope(tmp_path):
    (folder := tmp_path / "gemma-scope-2b-pt-res/layer_12/width_16k/average_l0_82").mkdir(parents=True)
    np.savez(
        folder / "params.npz",
        **{k: v.numpy() for k, v in (BASE | {"b_enc": b, "threshold": THRESHOLD}).items()},
    )
    (other := tmp_path / "gemma-scope-2b-pt-mlp").mkdir()
    check(sae := isotrope.load(other / ".." / folder.relative_to(tmp_path)), jump(X @ E + b))
    assert sae.metadata == {"model_name": "google/gemma-2-2b", "hook_name": "blocks.12.hook_resid_post"}


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"architecture": "matching_pursuit"}, {}, "matching_pursuit"),
        ({"normalize_activations": "covariance_whitening"}, {}, "covariance_whitening"),
        ({"normalize_activations": "expected_average_only_in"}, {}, "expected_average_only_in"),
        ({"model_from_pretrained_kwargs": {"center_writing_weights": True}}, {}, "center_writing_weights"),
        ({"architecture": "standard", "k": 3}, {}, "yet has a k"),
        ({"architecture": "topk", "k": 21}, {}, "k = 21"),
        ({"d_in": 7}, {}, "sizes"),
        ({}, {"W_skip": E.clone()}, "W_skip"),
        ({}, {"W_dec": E.clone()}, "shapes"),
        ({}, {"b_dec": b_dec * torch.nan}, "NaN"),
    ],
)
def test_refuses_by_name(tmp_path, config, tensors, message):
    with pytest.raises(InputError, match=message):
        isotrope.load(saelens(tmp_path, config, {"b_enc": b} | tensors))


@pytest.mark.parametrize(
    "config", [{"activation": "groupmax"}, {"signed": True}, {"skip_connection": True, "transcode": False}]
)
def test_refuses_other_sparsify_coders(tmp_path, config):
    with pytest.raises(InputError, match=next(iter(config))):
        isotrope.load(sparsify(tmp_path, **config))


def test_runs_no_pickled_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "config.json").write_text("{}")
    torch.save({"bias": Trap()}, tmp_path / "ae.pt")
    with pytest.raises(InputError, match="pickled code"):
        isotrope.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["saelens", "sparsify", "dictionary_learning"])
@pytest.mark.parametrize("kind", ["topk", "relu", "jumprelu"])
@pytest.mark.parametrize("centres_input", [True, False])
def test_export_is_exact_or_refused(tmp_path, name, kind, centres_input):
    sae, x, out = random_sae(kind, centres_input=centres_input), torch.randn(30, 16), tmp_path / "out"
    if (name, kind) == ("sparsify", "jumprelu"):
        with pytest.raises(InputError, match="no thresholds"):
            isotrope.export(sae, format=name, out=out)
        assert not out.exists()
        return
    back = isotrope.load(isotrope.export(sae, format=name, out=out))
    torch.testing.assert_close(back.encode(x), sae.encode(x))
    torch.testing.assert_close(back(x), sae(x))
    with pytest.raises(InputError, match="not empty"):
        isotrope.export(sae, format=name, out=out)


def test_dense_form_is_differentiable_and_shapes_are_checked():
    sae, x = random_sae(), torch.randn(2, 3, 16, requires_grad=True)
    sae(x).sum().backward()
    assert x.grad.abs().sum() > 0
    assert sae.encode(x[0, 0], sparse=True).to_dense().shape == (48,)
    with pytest.raises(InputError, match=r"\[\.\.\., 16\]"):
        sae.encode(torch.zeros(4, 15))
