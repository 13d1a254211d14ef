"""dictionary_learning's folders: ae.pt and config.json."""

from pathlib import Path
from typing import Any

import torch

from isotrope.errors import InputError
from isotrope.formats.common import Tensors, after_block, block_of, read_pickled, refuse, without_paths
from isotrope.formats.releases import Listing
from isotrope.sae import SAE, JumpRelu, Relu, TopK, Transcoder
from isotrope.sae.activations import gated_as_jumprelu
from isotrope.storage import read_json, replacing, write_json

WEIGHTS = "ae.pt"


def read(path: Path, _listing: Listing) -> SAE:
    folder = path.parent
    config = read_json(folder / "config.json")
    trainer = config.get("trainer", {})
    tensors = Tensors(read_pickled(path), folder)
    take, kind = tensors.take, trainer.get("dict_class")
    metadata = config.get("metadata") or _metadata(trainer, config.get("buffer", {}), folder)
    if kind == "AutoEncoder":
        sae = tensors.sae(
            Relu(),
            take("encoder.weight").t(),
            take("encoder.bias"),
            take("decoder.weight").t(),
            take("bias"),
            metadata,
        )
        # Its own loader does the same.
        return sae.rescale_(sae.W_dec.norm(dim=1))
    if kind == "GatedAutoEncoder":
        encoder = gated_as_jumprelu(
            take("encoder.weight").t(), take("gate_bias"), take("mag_bias"), take("r_mag")
        )
        return tensors.sae(*encoder, take("decoder.weight").t(), take("decoder_bias"), metadata)
    if kind == "JumpReluAutoEncoder":
        activation = JumpRelu(take("threshold"))
        return tensors.sae(
            activation,
            take("W_enc"),
            take("b_enc"),
            take("W_dec"),
            take("b_dec"),
            metadata,
            centres_input=False,
        )
    if kind in ("AutoEncoderTopK", "BatchTopKSAE"):
        weights = take("encoder.weight").t(), take("encoder.bias"), take("decoder.weight").t(), take("b_dec")
    elif kind == "MatryoshkaBatchTopKSAE":
        weights = take("W_enc"), take("b_enc"), take("W_dec"), take("b_dec")
        tensors.left.pop("group_sizes", None)
    else:
        raise refuse(folder, f"the dict_class '{kind}'")
    k, threshold = tensors.left.pop("k", trainer.get("k", 0)), float(tensors.left.pop("threshold", -1))
    k = int(k) if isinstance(k, torch.Tensor) else k
    if kind == "AutoEncoderTopK":
        return tensors.sae(TopK(k), *weights, metadata)
    if threshold < 0:
        raise refuse(folder, "BatchTopK without a stored threshold")
    return tensors.sae(JumpRelu(torch.full_like(weights[1], threshold)), *weights, metadata)


def _metadata(trainer: dict[str, Any], buffer: dict[str, Any], folder: Path) -> dict[str, Any]:
    if buffer.get("io") == "in_and_out":
        raise refuse(folder, "a transcoder")
    layer, site = trainer.get("layer"), trainer.get("submodule_name") or "resid_post"
    # Only the residual stream has an agreed name in this format.
    known = isinstance(layer, int) and site.startswith("resid_post") and buffer.get("io", "out") == "out"
    return {
        "model_name": trainer.get("lm_name"),
        "hook_name": after_block(str(layer)) if known else None,
        "context_size": buffer.get("ctx_len"),
    }


def write(sae: SAE, folder: Path) -> None:
    if isinstance(sae, Transcoder):
        raise InputError("dictionary_learning cannot hold a transcoder")
    encoder = {"encoder.weight": sae.W_enc.T, "encoder.bias": sae.encoder_bias(centres_input=True)}
    weights = encoder | {"decoder.weight": sae.W_dec.T}
    trainer: dict[str, Any]
    if isinstance(sae.activation, TopK):
        trainer = {"dict_class": "AutoEncoderTopK", "trainer_class": "TopKTrainer", "k": sae.activation.k}
        weights |= {
            "b_dec": sae.b_dec,
            "k": torch.tensor(sae.activation.k, dtype=torch.int32),
            "threshold": torch.tensor(-1.0),
        }
    elif isinstance(sae.activation, Relu) and (sae.W_dec.norm(dim=1) - 1).abs().max() < 1e-5:
        trainer = {"dict_class": "AutoEncoder", "trainer_class": "StandardTrainerAprilUpdate"}
        weights |= {"bias": sae.b_dec}
    else:
        # AutoEncoder's loader would rescale a ReLU SAE's latents; this class with threshold 0 leaves them.
        trainer = {"dict_class": "JumpReluAutoEncoder", "trainer_class": "JumpReluTrainer"}
        threshold = (
            sae.activation.threshold if isinstance(sae.activation, JumpRelu) else torch.zeros_like(sae.b_enc)
        )
        weights = {"W_enc": sae.W_enc, "b_enc": sae.encoder_bias(centres_input=False), "threshold": threshold}
        weights |= {"W_dec": sae.W_dec, "b_dec": sae.b_dec}
    metadata = without_paths(sae.metadata)
    layer = block_of(metadata)
    trainer |= {
        "activation_dim": sae.d_in,
        "dict_size": sae.width,
        "lm_name": metadata.get("model_name"),
        "layer": layer,
        "submodule_name": metadata.get("hook_name") if layer is None else f"resid_post_layer_{layer}",
    }
    buffer = {"d_submodule": sae.d_in, "io": "out", "ctx_len": metadata.get("context_size")}
    write_json(folder / "config.json", {"trainer": trainer, "buffer": buffer, "metadata": metadata})
    with replacing(folder / WEIGHTS) as partial, partial.open("wb") as file:
        torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}, file)
