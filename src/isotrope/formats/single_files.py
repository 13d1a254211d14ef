"""Published SAEs that are one file each, whose name gives the layer."""

import re
from pathlib import Path

from isotrope.errors import InputError
from isotrope.formats.common import Tensors, after_block, read_pickled
from isotrope.formats.processing import undo_processing
from isotrope.formats.releases import Listing
from isotrope.sae import SAE, Relu, TopK
from isotrope.storage import read_json


def _layer(weights: Path) -> str:
    return re.findall(r"\d+", weights.name)[-1]


def read_qwen_scope(weights: Path, _listing: Listing) -> SAE:
    if not (named := re.search(r"SAE-Res-([\w.-]+)-W\d+K-L0_(\d+)", weights.as_posix())):
        raise InputError(
            f"only its repository's name gives the k of {weights}; keep it in a folder of that name"
        )
    tensors = Tensors(read_pickled(weights), weights)
    W_enc, b_enc, W_dec, b_dec = map(tensors.take, ("W_enc", "b_enc", "W_dec", "b_dec"))
    tensors.ignore_the_rest()
    metadata = {
        "model_name": f"Qwen/{named[1]}",
        "hook_name": after_block(_layer(weights)),
    }
    return tensors.sae(TopK(int(named[2])), W_enc.T, b_enc, W_dec.T, b_dec, metadata, centres_input=False)


def read_linear_layers(weights: Path, _listing: Listing) -> SAE:
    """Goodfire's SAEs, and qresearch's: ReLU between two of PyTorch's linear layers."""
    found = {name.replace("_linear.", "."): each for name, each in read_pickled(weights).items()}
    tensors = Tensors(found, weights)
    W_enc, b_enc, W_dec, b_dec = map(
        tensors.take, ("encoder.weight", "encoder.bias", "decoder.weight", "decoder.bias")
    )
    tensors.ignore_the_rest()
    metadata = {"hook_name": after_block(_layer(weights))}
    return tensors.sae(Relu(), W_enc.T, b_enc, W_dec.T, b_dec, metadata, centres_input=False)


def read_gpt2_heads(weights: Path, _listing: Listing) -> SAE:
    """Kissane and Krzyzanowski's attention SAEs, trained with TransformerLens's default processing."""
    config, tensors = (
        read_json(weights.with_name(f"{weights.stem}_cfg.json")),
        Tensors(read_pickled(weights), weights),
    )
    processing = {"fold_ln": True, "fold_value_biases": True}
    metadata = {
        "model_name": "gpt2-small",
        "hook_name": config["act_name"],
        "model_from_pretrained_kwargs": processing,
    }
    W_enc, b_enc, W_dec, b_dec = map(tensors.take, ("W_enc", "b_enc", "W_dec", "b_dec"))
    return undo_processing(tensors.sae(Relu(), W_enc, b_enc, W_dec, b_dec, metadata), weights)
