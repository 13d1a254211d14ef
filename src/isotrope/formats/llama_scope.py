"""Llama Scope, and its SAEs for DeepSeek's distilled Llama. Both were trained on scaled activations."""

from pathlib import Path
from typing import Any

from torch import Tensor

from isotrope.formats.common import Tensors, for_unscaled_inputs, refuse
from isotrope.formats.releases import Listing
from isotrope.sae import SAE, JumpRelu
from isotrope.storage import read_json
from isotrope.tensor_files import read_tensors


def _sae(tensors: Tensors, threshold: Tensor, config: dict[str, Any], scale: float) -> SAE:
    if config.get("hook_point_out", hook := config["hook_point_in"]) != hook:
        raise refuse(tensors.source, "another hook point for its output")
    W_enc, b_enc, W_dec, b_dec = map(
        tensors.take, ("encoder.weight", "encoder.bias", "decoder.weight", "decoder.bias")
    )
    tensors.ignore_the_rest()
    metadata = {"hook_name": hook}
    sae = tensors.sae(JumpRelu(threshold), W_enc.T, b_enc, W_dec.T, b_dec, metadata, centres_input=False)
    return for_unscaled_inputs(sae, scale)


def read(weights: Path, listing: Listing) -> SAE:
    config, found = read_json(weights.parents[1] / "hyperparams.json"), read_tensors(weights)
    scale = config["d_model"] ** 0.5 / config["dataset_average_activation_norm"]["in"]
    # Its one threshold is for latents times their decoder rows' norms, on unscaled activations.
    threshold = config["jump_relu_threshold"] * scale / found["decoder.weight"].float().norm(dim=0)
    sae = _sae(Tensors(found, weights.parents[1]), threshold, config, listing.scale or scale)
    sae.metadata["model_name"] = "meta-llama/Llama-3.1-8B"
    return sae


def read_distilled(weights: Path, listing: Listing) -> SAE:
    if listing.scale is None:
        raise refuse(
            weights.parent,
            "a scale of its inputs that is known only by its repository's and its folders' names",
        )
    tensors = Tensors(read_tensors(weights), weights.parent)
    threshold = tensors.take("log_jumprelu_threshold").exp()
    return _sae(tensors, threshold, read_json(weights.with_name("config.json")), listing.scale)
