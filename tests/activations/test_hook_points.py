import json

import numpy as np
import pytest
import torch
import transformers
from activations.families import random_model, save
from helpers import CPU, SMALL, random_sae

import isotrope
from isotrope import InputError
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.model_parts import blocks_path
from isotrope.activations.models import ModelFiles
from isotrope.activations.version_1 import layer_in_version_1

TOKENS = torch.randint(1, 100, (2, 9), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("family", "layer", "name", "hook_name"),
    [
        ("bloom", "blocks.1.hook_mlp_out", "transformer.h.1.mlp.dense_4h_to_h", None),
        ("bloom", "blocks.1.hook_attn_out", "transformer.h.1.self_attention.dense", None),
        ("bloom", "h.1.mlp", "transformer.h.1.mlp", "transformer.h.1.mlp"),
        ("opt", "blocks.1.mlp.hook_in", "model.decoder.layers.1.fc1.input", None),
        ("gemma2", "blocks.1.hook_mlp_out", "model.layers.1.post_feedforward_layernorm", None),
        ("gemma2", "layers.1.mlp", "model.layers.1.mlp", "model.layers.1.mlp"),
        ("llama", "layers.1.mlp.down_proj.output", "model.layers.1.mlp.down_proj", "blocks.1.hook_mlp_out"),
        ("llama", "blocks.1.attn.hook_z", "model.layers.1.self_attn.o_proj.input", None),
        ("llama", "layers.2.input", "model.layers.1", "blocks.1.hook_resid_post"),
        ("llama", "blocks.0.hook_resid_pre", "model.layers.0.input", None),
        ("granite", "blocks.1.hook_mlp_out", "blocks.1.hook_mlp_out", None),
        ("gpt2", "blocks.1.attn.hook_z", "transformer.h.1.attn.c_proj.input", None),
        (
            "gemma3",
            "model.layers.1.mlp",
            "model.language_model.layers.1.mlp",
            "model.language_model.layers.1.mlp",
        ),
    ],
)
def test_a_point_has_the_module_and_the_names_that_its_definition_gives(
    family, layer, name, hook_name, tmp_path
):
    files = ModelFiles(save(random_model(family), tmp_path))
    point = HookedModel(files, layer, CPU).point
    assert (point.name, point.hook_name) == (name, hook_name or layer)
    assert HookedModel(files, name, CPU).point.hook_name == point.hook_name


@pytest.mark.parametrize(("layer", "blocks"), [("embed_tokens", 0), ("norm", 3), ("lm_head.input", 3)])
def test_modules_outside_the_blocks(tiny_models, layer, blocks):
    hooked = HookedModel(ModelFiles(str(tiny_models["llama"])), layer, CPU)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tiny_models["llama"])(
        TOKENS, output_hidden_states=True
    )
    torch.testing.assert_close(x := hooked.read(TOKENS), stock.hidden_states[blocks], atol=1e-4, rtol=1e-4)
    assert len(hooked.weights.blocks) == blocks
    torch.testing.assert_close(hooked.logits(TOKENS, x), stock.logits, atol=1e-4, rtol=1e-4)


def test_a_hook_that_never_fires_is_an_error(tmp_path):
    model = random_model("qwen3_5")
    with (
        pytest.raises(InputError, match="never runs"),
        isotrope.splice(model, random_sae(), layer="model.visual.blocks.1"),
    ):
        model(input_ids=TOKENS)
    files = ModelFiles(save(random_model("gemma3"), tmp_path))
    with pytest.raises(InputError, match="never runs"):
        HookedModel(files, "model.vision_tower", CPU).read(TOKENS)


def test_an_sae_of_the_text_model_steers_its_multimodal_wrapper():
    model, sae = (
        random_model("qwen3_5"),
        random_sae(d=32, metadata={"isotrope": {"module": "model.layers.1"}}),
    )
    with isotrope.splice(model, sae, steer={3: 4.0}):
        steered = model(input_ids=TOKENS).logits
    model.model.language_model.layers[1].register_forward_hook(lambda *call: call[2] + 4 * sae.W_dec[3])
    torch.testing.assert_close(steered, model(input_ids=TOKENS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "granite"])
def test_the_proof_holds_in_bfloat16_and_nobody_sees_it(family):
    model, seen = random_model(family).bfloat16().train(), []
    model.get_submodule(blocks_path(model))[1].register_forward_hook(lambda *call: seen.append(1))
    outer, inner = (
        random_sae(d=32, metadata={"hook_name": f"blocks.1.{name}"})
        for name in ("hook_resid_post", "hook_resid_mid")
    )
    with (
        isotrope.splice(model, outer, edit=lambda latents: seen.append(2) or latents),
        isotrope.splice(model, inner),
    ):
        assert not seen
        assert all(module.training for module in model.modules())
        model(input_ids=TOKENS)
    assert seen == [2, 1]


@pytest.mark.parametrize(
    ("family", "options", "names", "model_class"),
    [
        ("gemma2", {}, ("blocks.1.mlp.hook_in", "blocks.1.hook_mlp_out"), "TransformerBridge"),
        (
            "gemma2",
            {"layer": "layers.1.mlp"},
            ("model.layers.1.pre_feedforward_layernorm", "model.layers.1.mlp"),
            "AutoModelForCausalLM",
        ),
        (
            "llama",
            {"layer": "blocks.2.hook_mlp_out", "input_layer": "blocks.0.hook_resid_mid"},
            ("blocks.0.hook_resid_mid", "blocks.2.hook_mlp_out"),
            "TransformerBridge",
        ),
    ],
)
def test_a_transcoder_reads_at_one_point_and_writes_at_another(
    source, tiny_models, tmp_path, family, options, names, model_class
):
    source = source | {"model": tiny_models[family]} | options
    run = isotrope.train(**source | SMALL, transcode=True, k=4, out=tmp_path / "run")
    saved = json.loads((run.folder / "cfg.json").read_text())["metadata"]
    assert (saved["hook_name"], saved["hook_name_out"], saved["model_class_name"]) == (*names, model_class)
    files, model = (
        ModelFiles(str(tiny_models[family])),
        transformers.AutoModelForCausalLM.from_pretrained(tiny_models[family], attn_implementation="eager"),
    )
    read, written = (HookedModel(files, name, CPU) for name in names)
    expected = written.logits(TOKENS, run.sae(read.read(TOKENS)))
    run.sae.metadata["isotrope"]["max_norm"] = None
    # As another tool's would be: by its SAELens names alone.
    for metadata in run.sae.metadata, {key: saved[key] for key in ("hook_name", "hook_name_out")}:
        run.sae.metadata = metadata
        with isotrope.splice(model, run.sae):
            torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
        with isotrope.splice(model, run.sae, layer=names[1]):
            torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    (scores,) = isotrope.evaluate(
        run.folder, data="sample", metrics="core", tokens=1024, context=32, quiet=True
    )
    assert scores["ce_loss_increase"] != 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transcode": True, "input_layer": 2}, "not before"),
        ({"transcode": True, "layer": "layers.1.mlp", "input_layer": "layers.1.mlp"}, "not before"),
        ({"input_layer": 0}, "add --transcode"),
        ({"transcode": True, "layer": "blocks.1.attn.hook_z"}, "needs --input-layer"),
        ({"layer": "blocks.1.hook_resid_mid"}, "side by side"),
        ({"layer": "blocks.1.hook_mlp_in"}, "did you mean 'blocks.1"),
    ],
)
def test_points_that_cannot_be_had(source, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        isotrope.collect(**source | options, tokens=1000, out=tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_a_job_of_version_1_keeps_its_modules(tiny_models, tmp_path):
    gemma, bloom = ModelFiles(str(tiny_models["gemma2"])), ModelFiles(save(random_model("bloom"), tmp_path))
    assert layer_in_version_1(gemma, 1, True) == "model.layers.1.mlp"
    assert (
        layer_in_version_1(gemma, "blocks.1.hook_attn_out", False)
        == "model.layers.1.post_attention_layernorm"
    )
    assert layer_in_version_1(bloom, "blocks.1.hook_mlp_out", False) == "transformer.h.1.mlp"
    assert layer_in_version_1(bloom, 1, False) == 1


def test_a_model_without_a_tokenizer_reads_rows_of_ids_as_they_are(tmp_path):
    config = transformers.GPT2Config(vocab_size=61, n_positions=59, n_embd=32, n_layer=2, n_head=4)
    (model := transformers.GPT2LMHeadModel(config).eval()).save_pretrained(tmp_path / "model")
    np.save(data := tmp_path / "games.npy", games := np.random.default_rng(0).integers(61, size=(400, 20)))
    source = {"model": tmp_path / "model", "layer": 0, "data": data, "quiet": True}
    store = isotrope.collect(**source, tokens=5000, max_norm_ratio=float("inf"), out=tmp_path / "store")
    tokens = store.held_out_contexts()[:, :20]
    assert set(map(tuple, tokens.tolist())) <= set(map(tuple, games.tolist()))
    expected = model(tokens, output_hidden_states=True).hidden_states[1].flatten(0, 1)
    torch.testing.assert_close(store.held_out(), expected, atol=1e-3, rtol=1e-3)
    run = isotrope.train(activations=store, **SMALL, k=4, out=tmp_path / "run")
    assert run.scores["ce_loss_score"] is not None
    (scores,) = isotrope.evaluate(run.folder, data=data, metrics="core", tokens=500, quiet=True)
    assert scores["l0"] == pytest.approx(4, abs=0.1)
    assert isotrope.browse(run.folder, data=data, tokens=500, out=tmp_path / "pages", quiet=True).exists()
    with pytest.raises(InputError, match="without a tokenizer"):
        isotrope.collect(**source | {"data": "sample"}, tokens=5000, out=tmp_path / "other")
