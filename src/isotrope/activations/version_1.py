"""Hook points as format version 1 guessed them, so that a job begun then goes on with the same."""

import re

from isotrope.activations.models import ModelFiles


def layer_in_version_1(files: ModelFiles, layer: int | str, transcode: bool) -> int | str:
    if transcode and isinstance(layer, int):
        return f"{files.blocks}.{layer}.mlp"
    if (before := re.fullmatch(r"blocks\.([1-9]\d*)\.hook_resid_pre", str(layer))) and int(
        before[1]
    ) < files.depth:
        return f"{files.blocks}.{int(before[1]) - 1}"
    named = re.fullmatch(r"blocks\.(\d+)\.(mlp\.hook_in|hook_mlp_out|hook_attn_out)", str(layer))
    if not named or int(named[1]) >= files.depth:
        return layer
    block = files.skeleton.get_submodule(path := f"{files.blocks}.{named[1]}")
    norms_outputs = hasattr(block, "post_feedforward_layernorm")
    children = {
        "mlp.hook_in": ["mlp"],
        "hook_mlp_out": ["post_feedforward_layernorm", "mlp"],
        "hook_attn_out": ["post_attention_layernorm"] * norms_outputs
        + ["self_attn", "attention", "attn", "self_attention"],
    }[named[2]]
    return next((f"{path}.{child}" for child in children if hasattr(block, child)), layer)
