"""Which place in a model a layer number, module name or SAELens hook name asks for."""

import difflib
import re
from dataclasses import dataclass, replace
from typing import Any

from isotrope.activations.model_parts import blocks_path, path_of
from isotrope.errors import InputError

# SAELens's names within a block.
RESID_PRE, RESID_MID, RESID_POST = "hook_resid_pre", "hook_resid_mid", "hook_resid_post"
ATTN_IN, HOOK_Z, ATTN_OUT = "attn.hook_in", "attn.hook_z", "hook_attn_out"
MLP_IN, MLP_OUT = "mlp.hook_in", "hook_mlp_out"
# The stream before the MLP, normalised but without the norm's gain. Only a transcoder can read it.
NORMALISED = "ln2.hook_normalized"
HOOKS = RESID_PRE, ATTN_IN, HOOK_Z, ATTN_OUT, RESID_MID, MLP_IN, MLP_OUT, RESID_POST
_WRAPPERS = "(model|transformer|language_model|vision_model|encoder)"


@dataclass(frozen=True)
class HookPoint:
    """Its value is scale·(a module's output or input), plus the block's input if `with_stream`."""

    module: str | None  # its path; None until `hook` has been proven to be at some module
    block: int | None  # the block that the module is, or lies in
    at_input: bool = False
    hook: str | None = None  # one of `HOOKS`
    scale: float = 1.0
    with_stream: bool = False
    norm: tuple[bool, float] | None = None  # for `NORMALISED`: whether it centres, and its ε
    producer: str | None = None  # for an input, a module whose output it is

    @property
    def name(self) -> str:
        """By which it is found again."""
        if self.module is None or self.scale != 1 or self.with_stream or self.norm:
            return self.hook_name
        return f"{self.module}.input" if self.at_input else self.module

    @property
    def hook_name(self) -> str:
        """SAELens's name for it, where there is one."""
        return f"blocks.{self.block}.{self.hook}" if self.hook else self.name

    @property
    def output_name(self) -> str:
        """For tools that hook the outputs of modules only."""
        return self.producer or self.name


def locate(model: Any, layer: int | str) -> HookPoint:
    """As far as names tell. No weights are needed."""
    blocks = blocks_path(model)
    if isinstance(layer, int):
        return _in_block(model, blocks, layer, RESID_POST)
    if (named := re.fullmatch(r"blocks\.(\d+)\.(.*hook_.*)", layer)) and named[2] in (*HOOKS, NORMALISED):
        return _in_block(model, blocks, int(named[1]), named[2])
    if layer == "hook_embed":
        return HookPoint(path_of(model, model.get_input_embeddings()), None)
    modules = dict(model.named_modules())
    path = layer if layer in modules else re.sub(r"\.(input|output)$", "", layer)
    # The same model has a longer path inside a multimodal one.
    rebased = re.sub(rf"^({_WRAPPERS}\.)*{blocks.rpartition('.')[2]}(?=\.\d)", blocks, path)
    spellings = path, f"{model.base_model_prefix}.{path}", rebased
    if (module := next((name for name in spellings if name and name in modules), None)) is None:
        known = [*modules, *(f"blocks.{named[1] if named else 0}.{hook}" for hook in HOOKS)]
        guess = difflib.get_close_matches(layer, known, n=1, cutoff=0.4)
        raise InputError(
            f"the model has no module '{layer}'" + (f"; did you mean '{guess[0]}'?" if guess else "")
        )
    within, at_input = re.fullmatch(rf"{re.escape(blocks)}\.(\d+)(\..*)?", module), layer == f"{path}.input"
    if within and not within[2]:
        return _in_block(model, blocks, int(within[1]), RESID_PRE if at_input else RESID_POST)
    return HookPoint(module, int(within[1]) if within else None, at_input)


def _in_block(model: Any, blocks: str, block: int, hook: str) -> HookPoint:
    if block not in range(depth := len(model.get_submodule(blocks))):
        raise InputError(f"the model has no layer {block}; its blocks are 0 to {depth - 1}")
    module = f"{blocks}.{block}" if hook in (RESID_PRE, RESID_POST) else None
    return HookPoint(module, block, hook == RESID_PRE, hook)


def locate_spans(
    model: Any, layer: int | str, transcode: bool, input_layer: int | str | None
) -> list[HookPoint]:
    """One for each span of a row: what a transcoder reads, and then what is predicted."""
    point = locate(model, layer)
    if point.hook == NORMALISED:
        raise InputError(f"'{layer}' cannot be written; only a transcoder can read it, as its --input-layer")
    if not transcode:
        return [point]
    if isinstance(layer, int) or (point.hook == MLP_IN and input_layer is None):
        point = HookPoint(None, point.block, hook=MLP_OUT)
    if input_layer in (*HOOKS, NORMALISED) and point.block is not None:
        input_layer = f"blocks.{point.block}.{input_layer}"
    if input_layer is not None:
        return [locate(model, input_layer), point]
    if point.hook in (MLP_OUT, ATTN_OUT):
        return [replace(point, hook=MLP_IN if point.hook == MLP_OUT else ATTN_IN), point]
    if point.module is None or point.at_input:
        raise InputError(f"'{layer}' is no module's output, so a transcoder to it needs --input-layer")
    return [locate(model, f"{point.module}.input"), point]
