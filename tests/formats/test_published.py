"""Published layouts against their formulas. `benchmarks/registry.py` holds them against SAELens itself."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from activations.families import random_model, save
from formats import published
from helpers import CPU, SMALL, random_sae
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file, save_file

import isotrope
from isotrope import InputError
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.models import ModelFiles
from isotrope.formats.common import recorded_input, recorded_layer, recorded_model, recorded_revision
from isotrope.formats.releases import on_the_hub, releases


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Backed by a folder, with a cache in the real layout."""
    state = SimpleNamespace(root=tmp_path / "hub", listed=[], reachable=True)
    monkeypatch.setattr(
        huggingface_hub,
        "scan_cache_dir",
        lambda real=huggingface_hub.scan_cache_dir: real(tmp_path / "cache"),
    )

    def tree(repository, folder, **_):
        if not state.reachable:
            raise ConnectionError("unreachable")
        state.listed.append(folder)
        files = (state.root / repository / (folder or "")).rglob("*")
        return [SimpleNamespace(path=file.relative_to(state.root / repository).as_posix()) for file in files]

    def download(repository, name, revision=None):
        if not state.reachable:
            raise ConnectionError("unreachable")
        if not (file := state.root / repository / name).exists():
            raise EntryNotFoundError(name)
        cached = tmp_path / "cache" / f"models--{repository.replace('/', '--')}"
        for folder in (copy := cached / "snapshots" / ("a" * 40) / name).parent, cached / "refs":
            folder.mkdir(parents=True, exist_ok=True)
        (cached / "refs/main").write_text("a" * 40)
        return shutil.copy(file, copy)

    monkeypatch.setattr(huggingface_hub, "list_repo_tree", tree)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return state


def publish(hub, source, loader):
    name, sae_id = source.split("/", 1)
    release = releases()[name]
    path = release["paths"][sae_id]
    scale = release.get("scales", {}).get(path)
    published.write(hub.root / release["repository"], path, loader, sae_id, release.get("model", ""), scale)
    return hub.root / on_the_hub(source)


@pytest.mark.parametrize(
    ("source", "loader", "model", "hooks"),
    [
        (
            "gemma-scope-2b-pt-att-canonical/layer_25/width_65k/canonical",
            "gemma_2",
            "google/gemma-2-2b",
            "25.attn.hook_z",
        ),
        (
            "gemma-scope-2b-pt-res/embedding/width_4k/average_l0_6",
            "gemma_2",
            "google/gemma-2-2b",
            "0.hook_resid_pre",
        ),
        (
            "gemma-scope-2b-pt-transcoders/layer_25/width_16k/average_l0_41",
            "gemma_2",
            "google/gemma-2-2b",
            "25.ln2.hook_normalized 25.hook_mlp_out",
        ),
        (
            "gemma-scope-2-270m-pt-res/layer_12_width_16k_l0_small",
            "gemma_3",
            "google/gemma-3-270m",
            "12.hook_resid_post",
        ),
        (
            "gemma-scope-2-4b-it-transcoders-all/layer_9_width_262k_l0_small_affine",
            "gemma_3",
            "google/gemma-3-4b-it",
            "9.mlp.hook_in 9.hook_mlp_out",
        ),
        ("llama_scope_lxm_8x/l31m_8x", "llama_scope", "meta-llama/Llama-3.1-8B", "31.hook_mlp_out"),
        (
            "llama_scope_r1_distill/l31r_800m_openr1_math",
            "llama_scope_r1_distill",
            "deepseek-ai/DeepSeek-R1-Distill-Llama-8B",
            "31.hook_resid_post",
        ),
        (
            "qwen-scope-3.5-2b-base-w32k-l50/layer23",
            "qwen_scope",
            "Qwen/Qwen3.5-2B-Base",
            "23.hook_resid_post",
        ),
        (
            "mwhanna-qwen3-4b-transcoders/layer_35",
            "mwhanna_transcoder",
            "Qwen/Qwen3-4B",
            "35.mlp.hook_in 35.hook_mlp_out",
        ),
        (
            "goodfire-llama-3.1-8b-instruct/layer_19",
            "goodfire",
            "meta-llama/Llama-3.1-8B-Instruct",
            "19.hook_resid_post",
        ),
        ("gpt2-small-mlp-tm/blocks.11.hook_mlp_out", None, "openai-community/gpt2", "11.hook_mlp_out"),
        (
            "mistral-7b-res-wg/blocks.24.hook_resid_pre",
            None,
            "mistralai/Mistral-7B-v0.1",
            "24.hook_resid_pre",
        ),
    ],
)
def test_a_release_opens_by_its_name_with_its_place_and_then_from_the_cache(
    hub, tmp_path, source, loader, model, hooks
):
    publish(hub, source, loader)
    sae, x = isotrope.load(source), torch.randn(9, published.D)
    assert recorded_model(sae, source) == model
    assert [each for each in (recorded_input(sae), recorded_layer(sae)) if each] == [
        f"blocks.{each}" for each in hooks.split()
    ]
    assert hub.listed in ([], [on_the_hub(source).split("/", 2)[2]])
    hub.reachable = False
    for same in (
        isotrope.load(source.split("/")[0], sae_id=source.split("/", 1)[1]),
        isotrope.load(sae.save(tmp_path / "saved")),
    ):
        torch.testing.assert_close(same(x), sae(x))
    with pytest.raises(InputError, match="unreachable"):
        isotrope.load("someone/else/folder")


@pytest.mark.parametrize(
    "source",
    [
        "gpt2-small-res-jb/blocks.8.hook_resid_pre",
        "gpt2-small-resid-mid-v5-32k/blocks.11.hook_resid_mid",
        "mistral-7b-res-wg/blocks.24.hook_resid_pre",
    ],
)
def test_each_token_is_normalised_as_in_training(hub, tmp_path, source):
    weights = load_file(publish(hub, source, None) / "sae_weights.safetensors")
    sae, x = isotrope.load(source), 3 * torch.randn(9, published.D) + 2
    shift = x.mean(1, keepdim=True) * ("gpt2" in source)
    scale = {
        "centre": 1,
        "layer_norm": x.std(1, keepdim=True),
        "constant_norm_rescale": x.norm(dim=1, keepdim=True) / published.D**0.5,
    }[sae.normalisation]
    latents = sae.activation(((x - shift) / scale - weights["b_dec"]) @ weights["W_enc"] + weights["b_enc"])
    torch.testing.assert_close(sae.encode(x, sparse=True).to_dense(), latents, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        sae(x), (latents @ weights["W_dec"] + weights["b_dec"]) * scale + shift, atol=1e-3, rtol=1e-4
    )
    if "jb" not in source:
        with pytest.raises(InputError, match=r"sae\.output"):
            sae.decode(latents)
        with pytest.raises(InputError, match="scales each token"):
            sae.save(tmp_path / "other", "sparsify")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("gpt2-small-res-jb", "has 13 SAEs; name one"),
        ("gpt2-small-res-jb/blocks.88.hook_resid_pre", "such as gpt2-small-res-jb/blocks.8"),
        ("temporal-sae-gemma-2-2b/blocks.12.hook_resid_post", "a temporal SAE"),
        ("mntss-gemma-2-2b-2.5m-clt-as-per-layer/layer_25", "a cross-layer transcoder"),
    ],
)
def test_refusals_need_no_download(hub, source, message):
    with pytest.raises(InputError, match=message):
        isotrope.load(source)
    assert not hub.listed


def test_an_older_sparsify_transcoder_takes_b_dec_from_its_input(hub):
    sae, skip, x = random_sae(), torch.randn(16, 16), torch.randn(5, 16)
    (folder := hub.root / "me/run/layers.3.mlp").mkdir(parents=True)
    tensors = {
        "encoder.weight": sae.W_enc.T,
        "encoder.bias": sae.b_enc,
        "W_dec": sae.W_dec,
        "b_dec": sae.b_dec,
        "W_skip": skip,
    }
    save_file(
        {name: each.detach().contiguous() for name, each in tensors.items()}, folder / "sae.safetensors"
    )
    (folder / "cfg.json").write_text(json.dumps({"k": 5, "skip_connection": True}))
    (folder.parent / "config.json").write_text(
        json.dumps({"transcode": True, "model": "m", "revision": "step9"})
    )
    older = isotrope.load("me/run/layers.3.mlp")
    torch.testing.assert_close(older(x), sae(x) + x @ skip.T)
    assert (older.layout.transcodes, recorded_layer(older), recorded_revision(older)) == (
        True,
        "layers.3.mlp",
        "step9",
    )


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_the_stream_before_the_norms_gain_can_be_read(family, tmp_path):
    files, tokens = ModelFiles(save(random_model(family), tmp_path)), torch.randint(1, 100, (2, 9))
    x = HookedModel(files, "blocks.1.hook_resid_mid", CPU).read(tokens)
    read = HookedModel(files, 1, CPU, True, "blocks.1.ln2.hook_normalized").read(tokens)[..., :32]
    norm = torch.nn.functional.rms_norm if family == "gemma2" else torch.nn.functional.layer_norm
    torch.testing.assert_close(read, norm(x, (32,)), atol=1e-3, rtol=1e-3)


def test_a_normalised_sae_is_scored_and_steers_by_each_tokens_scale(source, task_file):
    sae = random_sae(
        d=32, metadata={"model_name": str(source["model"]), "hook_name": "blocks.1.hook_resid_post"}
    )
    sae.normalisation, model = (
        "layer_norm",
        transformers.AutoModelForCausalLM.from_pretrained(source["model"]),
    )
    tokens = torch.arange(3, 9)[None]
    x = model(tokens, output_hidden_states=True).hidden_states[2]
    with isotrope.splice(model, sae, steer={2: 3.0}):
        steered = model(tokens, output_hidden_states=True).hidden_states[2]
    torch.testing.assert_close(steered, x + 3 * sae.W_dec[2] * x.std(-1, keepdim=True))
    (scores,) = isotrope.evaluate(
        sae, data=source["data"], tasks=task_file, tokens=512, context=32, quiet=True
    )
    assert {"ce_loss_score", "sae_top_1_test_accuracy"} <= scores.metrics.keys()
    assert "token's scale" in scores.skipped["scr on SAE 1"]


def test_a_plain_topk_sae_says_that_its_norms_may_be_folded(source, trained, tmp_path):
    plain = isotrope.train(**source | SMALL, k=4, whitening="none", out=tmp_path / "plain")
    flags = [
        json.loads((run.folder / "cfg.json").read_text())["rescale_acts_by_decoder_norm"]
        for run in (plain, trained)
    ]
    assert flags == [True, False]
    assert torch.equal(plain.sae.W_dec, load_file(plain.folder / "sae_weights.safetensors")["W_dec"])
