"""sparsify's folders: <run>/<module>/cfg.json and sae.safetensors."""

import re
from pathlib import Path
from typing import Any

from isotrope.errors import InputError
from isotrope.formats.common import Tensors, after_block, refuse, without_paths
from isotrope.sae import SAE, JumpRelu, Relu, TopK, Transcoder
from isotrope.storage import read_json, write_json
from isotrope.tensor_files import read_tensors, write_tensors

WEIGHTS = "sae.safetensors"
# sparsify has no place for the model and layer, and warns of unknown keys.
METADATA = "isotrope.json"
FILES = "cfg.json", WEIGHTS, METADATA


def read(folder: Path) -> SAE:
    config, tensors = read_json(folder / "cfg.json"), Tensors(read_tensors(folder / WEIGHTS), folder)
    if config.get("activation", "topk") != "topk":
        raise refuse(folder, f"the activation '{config['activation']}'")
    transcodes, skips = bool(config.get("transcode")), config.get("skip_connection")
    if config.get("signed"):
        raise refuse(folder, "signed")
    if skips and not transcodes:
        raise refuse(folder, "skip_connection without transcode")
    b_enc, k = tensors.take("encoder.bias"), config.get("k", 32)
    activation = Relu() if k == len(b_enc) else TopK(k)
    metadata = (
        read_json(path) if (path := folder / METADATA).exists() else _from_surroundings(folder.absolute())
    )
    return tensors.sae(
        activation,
        tensors.take("encoder.weight").t(),
        b_enc,
        tensors.take("W_dec"),
        tensors.take("b_dec"),
        metadata,
        transcodes=transcodes,
        W_skip=tensors.take("W_skip") if skips else None,
    )


def _from_surroundings(folder: Path) -> dict[str, Any]:
    """The folder's name is the module's, and the run's config names the model."""
    folder = folder.parent if re.fullmatch(r"seed\d+", folder.name) else folder
    run = read_json(path) if (path := folder.parent / "config.json").exists() else {}
    block = re.fullmatch(r"(?:layers|h)\.(\d+)", folder.name)
    module = folder.name if re.fullmatch(r"(layers|h)\.\d+\..*|embed_\w+", folder.name) else None
    return {"model_name": run.get("model"), "hook_name": after_block(block[1]) if block else module}


def write(sae: SAE, folder: Path) -> None:
    if isinstance(sae.activation, JumpRelu) and sae.activation.threshold.any():
        raise InputError("sparsify has no thresholds, so it cannot hold a JumpReLU, Gated or BatchTopK SAE")
    if sae.d_in != sae.d_out:
        raise InputError("sparsify cannot hold a transcoder whose input and output differ in size")
    config = {
        "d_in": sae.d_in,
        "num_latents": sae.width,
        "activation": "topk",
        # Keeping every latent is a ReLU.
        "k": sae.activation.k if isinstance(sae.activation, TopK) else sae.width,
        "normalize_decoder": False,
    }
    weights = {"encoder.weight": sae.W_enc.T, "W_dec": sae.W_dec, "b_dec": sae.b_dec}
    weights["encoder.bias"] = sae.encoder_bias(centres_input=not isinstance(sae, Transcoder))
    if isinstance(sae, Transcoder):
        config |= {"transcode": True, "skip_connection": sae.W_skip is not None}
        weights |= {} if sae.W_skip is None else {"W_skip": sae.W_skip}
    write_json(folder / "cfg.json", config)
    write_json(folder / METADATA, without_paths(sae.metadata))
    write_tensors(folder / WEIGHTS, weights)
