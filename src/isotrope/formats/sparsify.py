"""sparsify's folders: <run>/<module>/cfg.json and sae.safetensors."""

import re
from pathlib import Path
from typing import Any

from isotrope.errors import InputError
from isotrope.formats.common import Tensors, after_block, refuse
from isotrope.sae import SAE, JumpRelu, Relu, TopK
from isotrope.storage import read_json, read_tensors, write_json, write_tensors

WEIGHTS = "sae.safetensors"
# sparsify has no place for the model and layer, and warns of unknown keys.
METADATA = "isotrope.json"
FILES = "cfg.json", WEIGHTS, METADATA


def read(folder: Path) -> SAE:
    config, tensors = read_json(folder / "cfg.json"), Tensors(read_tensors(folder / WEIGHTS), folder)
    if config.get("activation", "topk") != "topk":
        raise refuse(folder, f"the activation '{config['activation']}'")
    for option in "transcode", "skip_connection", "signed":
        if config.get(option):
            raise refuse(folder, option)
    b_enc, k = tensors.take("encoder.bias"), config.get("k", 32)
    rule = Relu() if k == len(b_enc) else TopK(k)
    metadata = (
        read_json(path) if (path := folder / METADATA).exists() else _from_surroundings(folder.absolute())
    )
    return tensors.sae(
        rule,
        tensors.take("encoder.weight").t(),
        b_enc,
        tensors.take("W_dec"),
        tensors.take("b_dec"),
        metadata,
    )


def _from_surroundings(folder: Path) -> dict[str, Any]:
    """The folder's name is the module's, and the run's config names the model."""
    folder = folder.parent if re.fullmatch(r"seed\d+", folder.name) else folder
    run = read_json(path) if (path := folder.parent / "config.json").exists() else {}
    block = re.fullmatch(r"(?:layers|h)\.(\d+)", folder.name)
    module = folder.name if re.fullmatch(r"(layers|h)\.\d+\..*|embed_\w+", folder.name) else None
    return {"model_name": run.get("model"), "hook_name": after_block(block[1]) if block else module}


def write(sae: SAE, folder: Path) -> None:
    if isinstance(sae.rule, JumpRelu) and sae.rule.threshold.any():
        raise InputError("sparsify has no thresholds, so it cannot hold a JumpReLU or Gated SAE")
    config = {
        "d_in": sae.d_in,
        "num_latents": sae.width,
        "activation": "topk",
        # Keeping every latent is a ReLU.
        "k": sae.rule.k if isinstance(sae.rule, TopK) else sae.width,
        "normalize_decoder": False,
    }
    write_json(folder / "cfg.json", config)
    write_json(folder / METADATA, sae.metadata)
    encoder = {"encoder.weight": sae.W_enc.T, "encoder.bias": sae.encoder_bias(centres_input=True)}
    write_tensors(folder / WEIGHTS, encoder | {"W_dec": sae.W_dec, "b_dec": sae.b_dec})
