"""Which module of a model a layer number, module name or SAELens hook name means."""

import difflib
import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from isotrope.errors import InputError

# The children of a block whose output is added to the residual stream, most specific first.
_MLP_OUT = ("post_feedforward_layernorm", "mlp")
_ATTENTION_OUT = ("self_attn", "attention", "attn", "self_attention")


@dataclass(frozen=True)
class HookPoint:
    module: str  # its path in the causal language model
    hook_name: str  # SAELens's name for it, where there is one
    blocks: str  # the path of the model's list of blocks
    block: int | None  # the block that the module is, or lies in
    transcode: bool = False  # whether a row is the module's input followed by its output

    @property
    def input_hook_name(self) -> str:
        """SAELens names an MLP's input. Other inputs go by their module."""
        named = self.module.endswith(".mlp") and self.hook_name != self.module
        return f"blocks.{self.block}.mlp.hook_in" if named else self.module

    @property
    def is_block(self) -> bool:
        return self.module == f"{self.blocks}.{self.block}"


def find_hook_point(model: Any, layer: int | str, transcode: bool = False) -> HookPoint:
    """`transcode` is for a transcoder, and makes a number mean that block's MLP."""
    modules = dict(model.named_modules())
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [
        name for name, module in modules.items() if isinstance(module, nn.ModuleList) and len(module) == depth
    ]
    blocks = next((name for name in lists if "vision" not in name), "")
    hooks = _hooks(modules[blocks], blocks) if blocks else {}
    if isinstance(layer, int):
        if not blocks:
            raise InputError("cannot find this model's blocks; give --layer the name of a module")
        if not 0 <= layer < len(modules[blocks]):
            raise InputError(
                f"the model has no layer {layer}; its blocks are 0 to {len(modules[blocks]) - 1}"
            )
        layer = f"{blocks}.{layer}" + ".mlp" * transcode
    elif transcode:
        layer = re.sub(r"^blocks\.(\d+)\.mlp\.hook_in$", rf"{blocks}.\1.mlp", layer)
    spellings = hooks.get(layer), layer, f"{model.base_model_prefix}.{layer}"
    module = next((name for name in spellings if name and name in modules), None)
    if module is None:
        guess = difflib.get_close_matches(layer, modules, n=1, cutoff=0.4)
        raise InputError(
            f"the model has no module '{layer}'" + (f"; did you mean '{guess[0]}'?" if guess else "")
        )
    within = re.match(rf"{re.escape(blocks)}\.(\d+)", module)
    hook_name = next((hook for hook, name in hooks.items() if name == module), module)
    return HookPoint(module, hook_name, blocks, int(within[1]) if within else None, transcode)


def _hooks(blocks: nn.ModuleList, path: str) -> dict[str, str]:
    hooks = {}
    for i, block in enumerate(blocks):
        hooks[f"blocks.{i}.hook_resid_post"] = f"{path}.{i}"
        if i + 1 < len(blocks):
            hooks[f"blocks.{i + 1}.hook_resid_pre"] = f"{path}.{i}"
        # Gemma 2 normalises each sublayer's output. In Llama the same name is the MLP's input norm.
        attention = ("post_attention_layernorm",) if hasattr(block, _MLP_OUT[0]) else _ATTENTION_OUT
        for hook, children in ("hook_mlp_out", _MLP_OUT), ("hook_attn_out", attention):
            if child := next((child for child in children if hasattr(block, child)), None):
                hooks[f"blocks.{i}.{hook}"] = f"{path}.{i}.{child}"
    return hooks
