"""Only the weights that run are held, in their stored type."""

import json

import pytest
import torch
from activations.families import random_model, save
from helpers import CPU, SMALL

import isotrope
from isotrope import InputError, resources
from isotrope.activations import calibration, placement, resident, stages, stored_weights
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.mixed_precision import BFLOAT16, FLOAT16, FLOAT32, TF32
from isotrope.activations.model_parts import blocks_path
from isotrope.activations.models import ModelFiles
from isotrope.activations.stored_weights import MatmulMode, StoredWeight
from isotrope.evaluation import held_out

TOKENS = torch.randint(1, 128, (4, 12), generator=torch.Generator().manual_seed(0))


def held(model):
    return {
        name: getattr(each, "stored", each) for name, each in model.named_parameters() if not each.is_meta
    }


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "gemma3"])
def test_only_the_blocks_that_run_are_loaded_and_matrices_stay_in_16_bits(family, tmp_path):
    hooked = HookedModel(ModelFiles(save(random_model(family), tmp_path)), 1, CPU)
    exact = hooked.read(TOKENS)
    weights = held(hooked.weights.model)
    assert {each.dtype for each in weights.values() if each.ndim > 1} == {torch.bfloat16}
    assert not [name for name in weights if any(part in name for part in ("layers.2", "lm_head", "vision"))]
    assert hooked.weights.held_bytes() == sum(each.nbytes for each in weights.values())
    hooked.use(BFLOAT16)
    assert 1e-4 < ((hooked.read(TOKENS) - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.05


def test_a_tied_head_is_no_second_copy(tmp_path):
    model = HookedModel(ModelFiles(save(random_model("gemma2"), tmp_path)), 1, CPU).whole()
    assert model.lm_head.weight.stored.data_ptr() == model.get_input_embeddings().weight.stored.data_ptr()


def test_weights_are_not_rounded_to_the_type_that_the_config_names(tmp_path):
    model = random_model("llama")
    model.model.layers[0].mlp.up_proj.weight.mul_(1.001)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"dtype": "bfloat16"}))
    expected = model(TOKENS, output_hidden_states=True).hidden_states[1]
    torch.testing.assert_close(
        HookedModel(ModelFiles(str(tmp_path)), 0, CPU).read(TOKENS), expected, atol=1e-4, rtol=1e-5
    )


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "llama4"])
def test_weights_converted_in_parts_give_the_same_values_and_gradients(family, tmp_path, monkeypatch):
    monkeypatch.setattr(resident, "COPY_BYTES", 0)
    monkeypatch.setattr(stored_weights, "CONVERTED_ON_CPU", 500)
    model = random_model(family)
    hooked = HookedModel(ModelFiles(save(model, tmp_path)), "blocks.0.hook_resid_pre", CPU)
    with torch.inference_mode():
        torch.testing.assert_close(
            hooked.logits(TOKENS, hooked.read(TOKENS)), model(TOKENS).logits, atol=1e-3, rtol=1e-3
        )
    x, seen = hooked.read(TOKENS).requires_grad_(), []
    block = model.get_submodule(blocks_path(model))[0]
    block.register_forward_pre_hook(lambda _, args: seen.append(args[0].requires_grad_()))
    expected = torch.autograd.grad(model(TOKENS).logits.sin().sum(), seen)[0]
    found = torch.autograd.grad(hooked.logits(TOKENS, x).sin().sum(), x)[0]
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_a_stored_weight_is_a_float32_tensor_that_cannot_be_changed():
    stored = torch.randn(6, 4).bfloat16()
    weight = StoredWeight(stored, MatmulMode())
    assert torch.equal(weight[1:3].T + 1, stored[1:3].T.float() + 1)
    with pytest.raises(InputError, match="changes its weights"):
        weight.div_(2)


def test_tf32_is_on_for_a_product_alone():
    before = torch.backends.cuda.matmul.fp32_precision
    with MatmulMode(tf32=True).applied():
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.backends.cuda.matmul.fp32_precision == before


def test_later_blocks_take_the_first_precision_within_the_bound(tiny_models, monkeypatch):
    hooked = HookedModel(ModelFiles(str(tiny_models["llama"])), 0, CPU)
    tokens, ladder = TOKENS % 100, [BFLOAT16, FLOAT16, TF32]
    coarse = calibration.calibrate_later_blocks(hooked, tokens, ladder)
    assert (hooked.precision, hooked.later_precision) == (FLOAT32, BFLOAT16)
    assert 0 < coarse < calibration.DIVERGENCE_LIMIT
    monkeypatch.setattr(calibration, "DIVERGENCE_LIMIT", coarse / 4)
    calibration.calibrate_later_blocks(hooked, tokens, ladder)
    assert hooked.later_precision == FLOAT16


@pytest.mark.parametrize(
    "options", [{"layer": 0}, {"layer": 0, "transcode": True}, {"layer": "blocks.1.attn.hook_z"}]
)
def test_the_closing_score_holds_no_more_than_training_did(source, tmp_path, monkeypatch, options):
    whole = isotrope.train(**source | options | SMALL, k=4, out=tmp_path / "whole").scores
    real, counts = resident.ResidentModel.holding, []

    def counting(weights, *given, **keywords):
        model = real(weights, *given, **keywords)
        counts.append(len(weights.blocks) + weights.has_head)
        return model

    monkeypatch.setattr(resident.ResidentModel, "holding", counting)
    monkeypatch.setattr(stages, "SMALLEST_STAGE_BYTES", 0)
    staged = isotrope.train(**source | options | SMALL, k=4, out=tmp_path / "staged").scores
    assert max(counts) == (2 if "hook_z" in str(options) else 1)
    assert staged["ce_loss_increase"] == pytest.approx(whole["ce_loss_increase"], abs=1e-6)
    assert staged["ce_loss_score"] == pytest.approx(whole["ce_loss_score"], rel=1e-3)


def test_a_closing_score_that_cannot_run_leaves_the_sae(source, tmp_path, monkeypatch):
    def refusing(*_):
        raise InputError("no room")

    monkeypatch.setattr(held_out, "model_loss", refusing)
    assert isotrope.train(**source | SMALL, k=4, out=tmp_path / "run").scores["ce_skipped"] == "no room"


def test_a_model_that_cannot_fit_is_refused_before_it_is_loaded(tiny_models, monkeypatch):
    hooked = HookedModel(ModelFiles(str(tiny_models["llama"])), 0, CPU)
    monkeypatch.setattr(resources, "memory_of", lambda *_: hooked.weights.memory_needed([0]))
    hooked.read(TOKENS % 100)
    with pytest.raises(InputError, match="the model needs"):
        hooked.whole()
    assert hooked.weights.blocks == {0}


@pytest.fixture
def three_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(placement, "memory_of", lambda _: 100_000)


@pytest.mark.usefixtures("three_gpus")
def test_blocks_spread_over_gpus_only_when_they_must(monkeypatch):
    def places(count):
        blocks = {str(i): torch.nn.Sequential(torch.nn.Linear(50, 50, False, "meta")) for i in range(count)}
        return [each.index for each in placement.device_map(blocks, 10_000 * (count + 1), own).values()]

    own = torch.device("cuda", 1)
    assert places(6) == [1] * 6
    assert (spread := places(16)) == sorted(spread)
    assert set(spread) == {0, 1, 2}
    # Half of its own GPU is left for the SAE.
    assert spread.count(1) <= 4
    with pytest.raises(InputError, match="3 GPUs have room"):
        places(30)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert set(places(16)) == {1}


def test_a_block_on_another_device_fetches_its_inputs():
    block, shared = torch.nn.Module(), {}
    block.forward = lambda x, angles, keys: (x + angles[0], keys)
    placement.fetch_inputs(block, torch.device("meta"), ["keys"], None)
    output, keys = block(torch.ones(2), angles=(torch.ones(2),), keys=shared)
    assert output.is_meta
    assert keys is shared
