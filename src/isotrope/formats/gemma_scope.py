"""Gemma Scope's params.npz. It has no config: model and layer are in the path."""

import re
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch

from isotrope.errors import explained
from isotrope.formats.common import Tensors, refuse
from isotrope.sae import SAE, JumpRelu

WEIGHTS = "params.npz"
FILES = (WEIGHTS,)
_HOOKS = {"res": "hook_resid_post", "mlp": "hook_mlp_out", "att": "attn.hook_z"}


def read(folder: Path) -> SAE:
    if re.search(r"gemma-scope[\w-]*transcoders", str(folder.absolute())):
        raise refuse(folder, "a transcoder")
    with (
        explained(f"cannot read {folder / WEIGHTS}", OSError, ValueError, TypeError, BadZipFile),
        np.load(folder / WEIGHTS) as file,
    ):
        tensors = Tensors({name.replace("w_", "W_"): torch.from_numpy(file[name]) for name in file}, folder)
    activation = JumpRelu(tensors.take("threshold"))
    W_enc, b_enc, W_dec, b_dec = map(tensors.take, ("W_enc", "b_enc", "W_dec", "b_dec"))
    return tensors.sae(
        activation, W_enc, b_enc, W_dec, b_dec, _metadata(folder.absolute().as_posix()), centres_input=False
    )


def _metadata(path: str) -> dict[str, Any]:
    release = re.search(r"gemma-scope-(\d+b)-(pt|it)-(res|mlp|att)", path)
    layer = re.search(r"/layer_(\d+)/", path + "/")
    if not release:
        return {}
    return {
        "model_name": f"google/gemma-2-{release[1]}" + ("-it" if release[2] == "it" else ""),
        "hook_name": f"blocks.{layer[1]}.{_HOOKS[release[3]]}" if layer else None,
    }
