"""sparsify's folders: <run>/<module>/cfg.json and sae.safetensors."""

import re
from pathlib import Path
from typing import Any

from isotrope.errors import InputError
from isotrope.formats.common import Tensors, after_block, refuse, without_paths
from isotrope.formats.releases import Listing
from isotrope.sae import SAE, JumpRelu, Relu, TopK, Transcoder
from isotrope.storage import read_json, write_json
from isotrope.tensor_files import read_tensors, write_tensors

WEIGHTS = "sae.safetensors"
# sparsify has no place for the model and layer, and warns of unknown keys.
METADATA = "isotrope.json"


def read(weights: Path, _listing: Listing) -> SAE:
    folder = weights.parent
    config, tensors = read_json(folder / "cfg.json"), Tensors(read_tensors(weights), folder)
    if config.get("activation", "topk") != "topk":
        raise refuse(folder, f"the activation '{config['activation']}'")
    if config.get("signed"):
        raise refuse(folder, "signed")
    place = folder.parent if re.fullmatch(r"seed\d+", folder.name) else folder
    run = read_json(path) if (path := place.parent / "config.json").exists() else {}
    skips = config.get("skip_connection")
    # Until February 2025 only the run's config said so, and a transcoder took b_dec from its input too.
    is_older_transcoder = "transcode" not in config and bool(run.get("transcode", skips))
    transcodes = bool(config.get("transcode")) or is_older_transcoder
    if skips and not transcodes:
        raise refuse(folder, "skip_connection without transcode")
    W_enc, b_enc, W_dec, b_dec = map(tensors.take, ("encoder.weight", "encoder.bias", "W_dec", "b_dec"))
    if is_older_transcoder:
        b_enc -= (W_enc.double() @ b_dec.double()).float()
    activation = Relu() if (k := config.get("k", 32)) == len(b_enc) else TopK(k)
    metadata = read_json(path) if (path := folder / METADATA).exists() else _from_surroundings(place, run)
    W_skip = tensors.take("W_skip") if skips else None
    return tensors.sae(
        activation, W_enc.t(), b_enc, W_dec, b_dec, metadata, transcodes=transcodes, W_skip=W_skip
    )


def _from_surroundings(folder: Path, run: dict[str, Any]) -> dict[str, Any]:
    """The folder's name is the module's, and the run's config names the model."""
    block = re.fullmatch(r"(?:layers|h)\.(\d+)", folder.name)
    module = folder.name if re.fullmatch(r"(layers|h)\.\d+\..*|embed_\w+", folder.name) else None
    revision = {"model_from_pretrained_kwargs": {"revision": run["revision"]}} if run.get("revision") else {}
    return {
        "model_name": run.get("model"),
        "hook_name": after_block(block[1]) if block else module,
    } | revision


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
