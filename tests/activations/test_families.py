"""Reading, splicing and steering against each family's stock code, by what a hook point is defined to be."""

from contextlib import contextmanager

import pytest
import torch
from activations.families import VOCABULARY, random_model, save
from helpers import CPU, random_sae

import isotrope
from isotrope import InputError
from isotrope.activations import stages
from isotrope.activations.hook_points import HOOKS
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.model_parts import blocks_path
from isotrope.activations.models import ModelFiles

PARALLEL = {"hook_resid_mid"}
BRANCHES = set(HOOKS) - {"hook_resid_pre", "hook_resid_post"}
# What each family is refused.
FAMILIES = {
    **dict.fromkeys(
        """apertus arcee biogpt bloom ctrl deepseek_v3 ernie4_5 exaone4 gemma gemma2 gemma3 gemma3_text glm4
        glm4_moe gpt2 gpt_bigcode gpt_neo gpt_oss granite granitemoe helium jamba lfm2 llama llama4 mistral
        mixtral mpt nemotron olmo olmo2 olmo3 olmoe opt persimmon phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_5
        qwen3_moe qwen3_next seed_oss smollm3 stablelm starcoder2 xglm""".split(),  # noqa: SIM905
        frozenset(),
    ),
    **dict.fromkeys(["codegen", "cohere", "cohere2", "falcon", "gpt_neox", "gptj", "phi"], PARALLEL),
    **dict.fromkeys(["gemma4_text", "mamba", "mamba2", "openai-gpt"], BRANCHES),
    "gemma3n_text": set(HOOKS),
}
TOKENS = torch.randint(1, VOCABULARY, (3, 7), generator=torch.Generator().manual_seed(0))


def close(got, right):
    assert (got - right).norm() <= 1e-4 * right.norm()


def first(output):
    return output[0] if isinstance(output, tuple | list) else output


@contextmanager
def changed(module, at_input, change):
    """With plain hooks. `change` gets and gives [rows, positions, size]."""

    def new(x):
        return change(x.reshape(*TOKENS.shape, -1).clone()).reshape(x.shape)

    def before(_module, args, keywords):
        if args:
            return (new(args[0]), *args[1:]), keywords
        return args, keywords | {"hidden_states": new(keywords["hidden_states"])}

    def after(_module, _args, output):
        return (new(output[0]), *output[1:]) if isinstance(output, tuple | list) else new(output)

    with (
        module.register_forward_pre_hook(before, with_kwargs=True)
        if at_input
        else module.register_forward_hook(after)
    ):
        yield


def logits_of(model):
    return model(input_ids=TOKENS, use_cache=False).logits


def value_at(model, module, at_input):
    seen = []
    with changed(module, at_input, lambda x: seen.append(x.clone()) or x):
        logits_of(model)
    return seen[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_points_match_the_stock_model_or_are_refused_by_name(family, tmp_path, monkeypatch):
    model = random_model(family)
    files, values, refused = ModelFiles(save(model, tmp_path)), {}, set()
    block = model.get_submodule(blocks_path(model))[1]
    weights, stream = HookedModel(files, 0, CPU).weights, value_at(model, block, True)
    for hook in HOOKS:
        hooked = HookedModel(files, name := f"blocks.1.{hook}", CPU)
        hooked.weights = weights
        try:
            x = values[hook] = hooked.read(TOKENS)
        except InputError as error:
            assert name in str(error) or f"{files.blocks}." in str(error)
            refused.add(hook)
            continue
        point = hooked.point
        module = model.get_submodule(blocks_path(model) + point.module.removeprefix(files.blocks))
        close(
            x,
            point.scale * value_at(model, module, point.at_input)
            + point.with_stream * (point.with_stream and stream),
        )

        sae = random_sae(d=x.shape[-1], metadata={"hook_name": name})
        for new, options in (sae(x), {}), (x + 3 * sae.W_dec[5], {"steer": {5: 3.0}}):
            with changed(module, point.at_input, lambda old, shift=(new - x) / point.scale: old + shift):
                right = logits_of(model)
            assert (right - logits_of(model)).norm() > 1e-3 * right.norm()
            close(hooked.logits(TOKENS, new), right)
            with isotrope.splice(model, sae, **options):
                close(logits_of(model), right)
    assert refused == FAMILIES[family]

    if "hook_mlp_out" in values:
        close(stream + values["hook_attn_out"] + values["hook_mlp_out"], value_at(model, block, False))
    if "hook_resid_mid" in values:
        close(values["hook_resid_mid"] + values["hook_mlp_out"], values["hook_resid_post"])
        check_mlp_input(model, block, values, name="blocks.1.mlp.hook_in")
    if values:
        close(values["hook_resid_pre"], stream)
        monkeypatch.setattr(stages, "SMALLEST_STAGE_BYTES", 0)
        hooked = HookedModel(files, "blocks.0.hook_resid_pre", CPU)
        staged, x = stages.Stages(hooked), [2 * hooked.read(TOKENS)]
        staged.advance([(TOKENS, x)])
        with changed(model.get_submodule(blocks_path(model))[0], True, lambda old: 2 * old):
            close(staged.logits(TOKENS, x[0]), logits_of(model))


def check_mlp_input(model, block, values, name):
    """It alone decides the MLP's output: with its rows in another order, the outputs follow."""
    sae, x = (
        random_sae(d=values["mlp.hook_in"].shape[-1], metadata={"hook_name": name}),
        values["mlp.hook_in"],
    )
    sae.output = lambda _latents, _read: x.roll(1, 0).reshape(_read.shape)
    with isotrope.splice(model, sae):
        close(value_at(model, block, False) - values["hook_resid_mid"], values["hook_mlp_out"].roll(1, 0))
