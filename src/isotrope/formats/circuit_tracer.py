"""The folders of decoderesearch/circuit-tracer: a transcoder for each layer, or a cross-layer one."""

import itertools
import re
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor
from torch.nn.functional import pad

from isotrope.activations.hook_points import MLP_IN, MLP_OUT, NORMALISED, RESID_MID
from isotrope.errors import InputError, explained
from isotrope.formats.common import Tensors, mlp_hooks, refuse, without_paths
from isotrope.formats.layer_sets import as_one
from isotrope.formats.releases import Listing
from isotrope.sae import SAE, CrossLayerTranscoder, JumpRelu, Relu
from isotrope.storage import check_version, read_json, stamped, write_json, write_text
from isotrope.tensor_files import read_tensors, write_tensors

CONFIG, METADATA = "config.yaml", "isotrope.json"
# Either marks a folder as all of a model's layers.
SECOND_LAYER = "layer_1.safetensors", "W_enc_1.safetensors"
FILES = METADATA, *(f"{name}_{i}.safetensors" for i in range(256) for name in ("layer", "W_enc", "W_dec"))
_SET, _CROSS_LAYER = "transcoder_set", "cross_layer_transcoder"
_THRESHOLD = "activation_function.threshold"


def checked(sae: SAE) -> tuple[CrossLayerTranscoder, str]:
    """With the hook that it reads. Refuses what circuit-tracer would misread."""
    if not isinstance(sae, CrossLayerTranscoder):
        raise InputError(
            "circuit-tracer needs transcoders for all layers; give the folder that "
            "train --transcode wrote with --layer all or --cross-layer"
        )
    if odd := [each.activation.name for each in sae.layers if type(each.activation) not in (JumpRelu, Relu)]:
        raise InputError(
            f"circuit-tracer would load {odd[0]} latents as ReLU ones; train with --arch batchtopk"
        )
    if len({(each.width, type(each.activation), each.W_skip is None) for each in sae.layers}) > 1:
        raise InputError("circuit-tracer needs one width, activation function and skip for all layers")
    ours = sae.metadata.get("isotrope", {})
    blocks, found = ours.get("blocks") or len(sae.layers), sae.metadata.get("hook_name_out") or ()
    if missing := [i for i in range(blocks) if f"blocks.{i}.{MLP_OUT}" not in found]:
        raise InputError(f"circuit-tracer needs a transcoder for every MLP, and layer {missing[0]} has none")
    # Whether the norm's gain comes before that hook depends on the norm, and on TransformerLens's version.
    allowed = (MLP_IN, RESID_MID) if ours else (MLP_IN, RESID_MID, NORMALISED)
    for hook in allowed:
        if list(sae.metadata["hook_name"]) == [f"blocks.{i}.{hook}" for i in range(blocks)]:
            return sae, hook
    raise InputError(
        f"circuit-tracer can feed all layers only from {' or '.join(allowed)} of their own block"
    )


def write(given: SAE, folder: Path) -> None:
    sae, hook = checked(given)
    for i, layer in enumerate(sae.layers):
        tensors: dict[str, Tensor] = {
            "W_enc": layer.W_enc.T,
            "b_enc": layer.b_enc,
            "b_dec": layer.b_dec[: sae.d],
        }
        if isinstance(layer.activation, JumpRelu):
            tensors[_THRESHOLD if sae.is_set else "threshold"] = layer.activation.threshold
        if sae.is_set:
            skip = {} if layer.W_skip is None else {"W_skip": layer.W_skip}
            write_tensors(folder / f"layer_{i}.safetensors", tensors | {"W_dec": layer.W_dec, **skip})
        else:
            write_tensors(
                folder / f"W_enc_{i}.safetensors", {f"{name}_{i}": each for name, each in tensors.items()}
            )
            write_tensors(
                folder / f"W_dec_{i}.safetensors", {f"W_dec_{i}": layer.W_dec.unflatten(1, (-1, sae.d))}
            )
    metadata = without_paths(sae.metadata)
    write_json(folder / METADATA, stamped({"metadata": metadata}))
    config = {
        "model_name": metadata.get("model_name"),
        "model_kind": _SET if sae.is_set else _CROSS_LAYER,
        "feature_input_hook": hook,
        "feature_output_hook": MLP_OUT,
    }
    write_text(folder / CONFIG, yaml.safe_dump(config, sort_keys=False))


def _config(folder: Path) -> dict[str, Any]:
    config = {}
    if (path := folder / CONFIG).exists():
        with explained(f"cannot read {path}", OSError, yaml.YAMLError):
            config = yaml.safe_load(path.read_bytes())
    if (output := config.get("feature_output_hook", MLP_OUT)) not in (MLP_OUT, "mlp.hook_out"):
        raise refuse(folder, f"the output hook '{output}'")
    if "k" in config or config.get("activation", "relu") not in ("relu", "jump_relu"):
        raise refuse(folder, "another activation than ReLU or JumpReLU")
    return config


def _metadata(config: dict[str, Any], layer: int) -> dict[str, Any]:
    return mlp_hooks(layer, config.get("feature_input_hook", MLP_IN)) | {
        "model_name": config.get("model_name")
    }


def read_layer(weights: Path, _listing: Listing) -> Any:
    """One of a set, such as mwhanna's for Qwen3."""
    config, tensors = _config(weights.parent), Tensors(read_tensors(weights), weights)
    W_enc, b_enc, W_dec, b_dec = map(tensors.take, ("W_enc", "b_enc", "W_dec", "b_dec"))
    activation = JumpRelu(tensors.take(_THRESHOLD).expand_as(b_enc)) if _THRESHOLD in tensors.left else Relu()
    W_skip = tensors.take("W_skip") if "W_skip" in tensors.left else None
    metadata = _metadata(config, int(re.findall(r"\d+", weights.name)[-1]))
    return tensors.sae(activation, W_enc.T, b_enc, W_dec, b_dec, metadata, transcodes=True, W_skip=W_skip)


def _read_cross_layer(encoder: Path, layer: int, config: dict[str, Any]) -> Any:
    files = encoder, encoder.with_name(f"W_dec_{layer}.safetensors")
    found = {
        name.removesuffix(f"_{layer}"): each for file in files for name, each in read_tensors(file).items()
    }
    tensors = Tensors(found, encoder)
    W_enc, b_enc, W_dec, b_dec = map(tensors.take, ("W_enc", "b_enc", "W_dec", "b_dec"))
    activation = JumpRelu(tensors.take("threshold")) if "threshold" in tensors.left else Relu()
    rows = torch.flatten(W_dec, 1)
    b_dec = pad(b_dec, (0, rows.shape[1] - len(b_dec)))
    return tensors.sae(activation, W_enc.T, b_enc, rows, b_dec, _metadata(config, layer), transcodes=True)


def read(path: Path, listing: Listing) -> SAE:
    """All layers. `path` is the config."""
    folder, config = path.parent, _config(path.parent)
    is_set = (folder / SECOND_LAYER[0]).exists()
    names = (folder / f"{'layer' if is_set else 'W_enc'}_{i}.safetensors" for i in itertools.count())
    files = list(itertools.takewhile(Path.exists, names))
    if not files or len(files) < len(
        list(folder.glob("layer_*.safetensors" if is_set else "W_enc_*.safetensors"))
    ):
        raise InputError(f"{folder} lacks layer {len(files)}")
    layers = [
        read_layer(file, listing) if is_set else _read_cross_layer(file, i, config)
        for i, file in enumerate(files)
    ]
    sae = as_one(layers, folder)
    if (folder / METADATA).exists():
        sae.metadata = check_version(read_json(folder / METADATA), folder / METADATA)["metadata"]
        if len(sae.metadata["hook_name"]) != len(layers):
            raise InputError(f"{folder} lacks layer {len(layers)}")
    return sae
