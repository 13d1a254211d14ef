"""Gemma Scope and Gemma Scope 2. Their paths say which layer and place an SAE is for."""

import re
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch

from isotrope.errors import InputError, explained
from isotrope.formats.common import Tensors, for_unscaled_inputs, mlp_hooks, refuse
from isotrope.formats.releases import Listing
from isotrope.sae import SAE, JumpRelu
from isotrope.storage import read_json
from isotrope.tensor_files import read_tensors

_HOOKS = {"res": "hook_resid_post", "mlp": "hook_mlp_out", "att": "attn.hook_z"}
# The same in Gemma Scope 2's config.json, after model.layers.N.
_PLACES = {"output": "res", "post_feedforward_layernorm.output": "mlp", "self_attn.o_proj.input": "att"}


def _sae(found: dict[str, Any], folder: Path, metadata: dict[str, Any], transcodes: bool) -> SAE:
    tensors = Tensors({name.replace("w_", "W_"): each for name, each in found.items()}, folder)
    if "scaling_factor" in tensors.left and not (tensors.take("scaling_factor") == 1).all():
        raise refuse(folder, "a fine-tuned scaling_factor")
    activation = JumpRelu(tensors.take("threshold"))
    W_enc, b_enc, W_dec, b_dec = map(tensors.take, ("W_enc", "b_enc", "W_dec", "b_dec"))
    if W_dec.ndim > 2:
        raise refuse(folder, "decoders for several layers")
    skips = transcodes and "affine_skip_connection" in tensors.left
    W_skip = tensors.take("affine_skip_connection").T if skips else None
    return tensors.sae(activation, W_enc, b_enc, W_dec, b_dec, metadata, False, transcodes, W_skip)


def read_first(weights: Path, _listing: Listing) -> SAE:
    with (
        explained(f"cannot read {weights}", OSError, ValueError, TypeError, BadZipFile),
        np.load(weights) as file,
    ):
        found = {name: torch.from_numpy(file[name]) for name in file}
    path, metadata = weights.as_posix(), dict[str, Any]()
    release = re.search(r".*gemma-scope-(\d+b)-(pt|it)-(res|mlp|att|transcoders)", path)
    if release:
        metadata["model_name"] = f"google/gemma-2-{release[1]}" + "-it" * (release[2] == "it")
    transcodes = bool(release and release[3] == "transcoders")
    if release and (layers := re.findall(r"/layer_(\d+)/", path)):
        hook = f"blocks.{layers[-1]}.{_HOOKS.get(release[3])}"
        metadata |= mlp_hooks(layers[-1], "ln2.hook_normalized") if transcodes else {"hook_name": hook}
    sae = _sae(found, weights.parent, metadata, transcodes)
    if release and "/embedding/" in path[release.end() :]:
        # It was trained on the embeddings before Gemma multiplies them by √d.
        sae.metadata["hook_name"] = "blocks.0.hook_resid_pre"
        return for_unscaled_inputs(sae, sae.d_in**-0.5)
    return sae


def read_second(weights: Path, _listing: Listing) -> SAE:
    """Some of its folders have no config."""
    config = read_json(path) if (path := weights.with_name("config.json")).exists() else {}
    if config.get("architecture", "jump_relu") != "jump_relu":
        raise refuse(weights.parent, f"the architecture '{config['architecture']}'")
    if named := re.search(r"/(res|mlp|att|transcoder)\w*/layer_(\d+)_[^/]*/[^/]+$", weights.as_posix()):
        kind, layer = named.groups()
    elif named := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", config.get("hf_hook_point_in") or ""):
        kind, layer = "transcoder" if "pre_feedforward" in named[2] else _PLACES[named[2]], named[1]
    else:
        raise InputError(f"{weights.parent} does not say which place it is for; keep its folders' names")
    models = (
        re.search(r"gemma-(?:scope-2|v?3)-(\d+[bm])(-it)?", each)
        for each in (config.get("model_name", ""), str(weights))
    )
    metadata: dict[str, Any] = (
        mlp_hooks(layer) if kind == "transcoder" else {"hook_name": f"blocks.{layer}.{_HOOKS[kind]}"}
    )
    if model := next(filter(None, models), None):
        # The smallest base model alone has no suffix.
        metadata["model_name"] = f"google/gemma-3-{model[1]}" + (model[2] or "-pt" * (model[1] != "270m"))
    return _sae(read_tensors(weights), weights.parent, metadata, kind == "transcoder")
