"""SAELens folders, which are also isotrope's own format."""

import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isotrope.activations.source import Provenance
from isotrope.architectures import Architecture, architecture_named
from isotrope.config.base import as_tuple
from isotrope.errors import InputError, explained
from isotrope.formats.common import Tensors, for_unscaled_inputs, refuse, without_paths
from isotrope.formats.processing import undo_processing
from isotrope.formats.releases import Listing
from isotrope.layout import Layout
from isotrope.recipe import Recipe
from isotrope.sae import SAE, Crosscoder, CrossLayerTranscoder, JumpRelu, Relu, TopK, Transcoder
from isotrope.sae.activations import Activation, gated_as_jumprelu
from isotrope.sae.normalisation import SCALING
from isotrope.storage import check_version, entries_of, read_json, stamped, write_json
from isotrope.tensor_files import read_tensors, write_tensors
from isotrope.whitening import whitener_from

WEIGHTS = "sae_weights.safetensors"
WHITENER = "whitener.safetensors"
_INPUT = "input."
# Before the name of a user's architecture, so that no other tool takes it for one that it knows.
_OWN = "isotrope:"
# SAELens has none. Ours holds a transcoder's config and tensors for each layer.
_CROSS_LAYER = "isotrope.cross_layer_transcoder"
# In the order in which they are written.
FILES = WHITENER, "cfg.json", WEIGHTS

# Without a version of 6 or more, SAELens discards the metadata.
SAELENS_VERSION = "6.0.0"
_OLD_METADATA = (
    "model_name",
    "hook_name",
    "hook_name_out",
    "hook_head_index",
    "context_size",
    "prepend_bos",
    "dataset_path",
    "model_from_pretrained_kwargs",
)


def describe(provenance: Provenance, exclusion: dict[str, Any]) -> dict[str, Any]:
    """The metadata of an SAE trained on these activations."""
    ours = {"isotrope": stamped({"version": version("isotrope"), **asdict(provenance), **exclusion})}
    if provenance.model is None:
        return ours
    hooks = {"hook_name": provenance.hook_name}
    has_hook_names = re.match(r"blocks\.\d+\.(\w+\.)?hook_", as_tuple(provenance.hook_name or "")[0])
    if provenance.input_hook_name:
        hooks = {"hook_name": provenance.input_hook_name, "hook_name_out": provenance.hook_name}
    class_name = "TransformerBridge" if has_hook_names else "AutoModelForCausalLM"
    return ours | {
        # TransformerLens knows GPT-2 by its short id only, which the Hub accepts too.
        "model_name": provenance.model.removeprefix("openai-community/"),
        "model_class_name": "AutoModel" if provenance.reads else class_name,
        **hooks,
        "hf_hook_name": provenance.input_module or provenance.module,
        **({"hf_hook_name_out": provenance.module} if provenance.input_module else {}),
        "model_from_pretrained_kwargs": {"revision": provenance.revision} if provenance.pins_revision else {},
        "context_size": provenance.context,
        "dataset_path": provenance.data,
        "prepend_bos": not provenance.reads,
        "exclude_special_tokens": True,
    }


def write(sae: SAE, folder: Path) -> None:
    config, tensors = _cross_layer_contents(sae) if isinstance(sae, CrossLayerTranscoder) else _contents(sae)
    whiteners = sae.whitener.tensors() if sae.whitener else {}
    if isinstance(sae, Transcoder | CrossLayerTranscoder) and sae.input_whitener:
        whiteners |= sae.input_whitener.tensors(_INPUT)
    if whiteners:
        write_tensors(folder / WHITENER, whiteners)
    metadata = {"sae_lens_version": SAELENS_VERSION} | without_paths(sae.metadata)
    write_json(folder / "cfg.json", config | {"metadata": metadata})
    # Last, because this file is what marks a folder as an SAE.
    write_tensors(folder / WEIGHTS, tensors)


def _cross_layer_contents(sae: CrossLayerTranscoder) -> tuple[dict[str, Any], dict[str, Tensor]]:
    configs, layers = zip(*map(_contents, sae.layers), strict=True)
    tensors = {f"layers.{i}.{name}": each for i, own in enumerate(layers) for name, each in own.items()}
    return stamped({"architecture": _CROSS_LAYER, "layers": configs}), tensors


def _contents(sae: SAE) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {
        "W_enc": sae.W_enc,
        "b_enc": sae.b_enc,
        "W_dec": sae.W_dec,
        "b_dec": sae.b_dec,
    }
    config = {
        "architecture": "standard" if isinstance(sae.activation, Relu) else sae.activation.name,
        "d_in": sae.d_in,
        "d_sae": sae.width,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": sae.centres_input,
        "normalize_activations": sae.normalisation if sae.normalisation in SCALING else "none",
        "reshape_activations": "hook_z" if str(sae.metadata.get("hook_name")).endswith("hook_z") else "none",
    }
    if isinstance(sae.activation, TopK):
        # With unit rows it changes nothing, and SAEDashboard stops without it.
        config |= {"k": sae.activation.k, "rescale_acts_by_decoder_norm": _has_unit_rows(sae)}
    if isinstance(sae.activation, JumpRelu):
        tensors |= {"threshold": sae.activation.threshold}
    if isinstance(sae, Transcoder):
        kind = "" if isinstance(sae.activation, Relu) else f"{sae.activation.name}_"
        config |= {
            "architecture": kind + "skip_" * (sae.W_skip is not None) + "transcoder",
            "d_out": sae.d_out,
        }
        tensors |= {} if sae.W_skip is None else {"W_skip": sae.W_skip}
    if isinstance(sae.activation, Architecture):
        config |= {"architecture": _OWN + sae.activation.name, "recipe": asdict(sae.activation.recipe)}
        tensors |= {f"activation.{name}": each.clone() for name, each in sae.activation.state_dict().items()}
    return config, tensors


def _has_unit_rows(sae: SAE) -> bool:
    return bool(((sae.W_dec.norm(dim=1) - 1).abs() < 2e-6).all())


def read(path: Path, listing: Listing) -> SAE:
    folder = path.parent
    config, tensors = read_json(folder / "cfg.json"), Tensors(read_tensors(path), folder)
    metadata: dict[str, Any] = config.get("metadata") or {"hook_name": config.get("hook_point")} | {
        key: config[key] for key in _OLD_METADATA if key in config
    }
    check_version(metadata.get("isotrope", {}), folder)
    listing = Listing() if "isotrope" in metadata else listing
    if listing.processing:
        metadata["model_from_pretrained_kwargs"] = listing.processing
    if config.get("architecture") == _CROSS_LAYER:
        sae = _cross_layer(check_version(config, folder), tensors, metadata)
    else:
        sae = _sae(config, tensors, metadata)
        _normalise(sae, config, listing, folder)
        undo_processing(sae, folder)
    if (
        not sae.layout.transcodes
        and (layout := Layout.from_stored(sae.d_in, metadata.get("isotrope", {}))).is_joint
    ):
        sae = Crosscoder(sae, layout)
    if (folder / WHITENER).exists():
        with explained(f"{folder / WHITENER} is not a whitener", KeyError):
            sae.whitener = whitener_from(saved := read_tensors(folder / WHITENER))
            if isinstance(sae, Transcoder | CrossLayerTranscoder) and any(
                name.startswith(_INPUT) for name in saved
            ):
                sae.input_whitener = whitener_from(saved, _INPUT)
    return sae


def _cross_layer(config: dict[str, Any], tensors: Tensors, metadata: dict[str, Any]) -> SAE:
    layers: list[Any] = []
    for i, own in enumerate(config["layers"]):
        names = [name for name in tensors.left if name.startswith(f"layers.{i}.")]
        taken = {name.split(".", 2)[2]: tensors.left.pop(name) for name in names}
        layers.append(_sae(own, Tensors(taken, tensors.source), {}))
    if tensors.left or not layers:
        raise InputError(f"the layers in {tensors.source / 'cfg.json'} are not those of its tensors")
    return CrossLayerTranscoder(layers, metadata)


def _sae(config: dict[str, Any], tensors: Tensors, metadata: dict[str, Any]) -> SAE:
    architecture = _architecture(config, folder := tensors.source)
    transcoder = re.fullmatch(r"(?:(topk|jumprelu)_)?(skip_)?transcoder", architecture)
    transcodes, skips = bool(transcoder), bool(transcoder and transcoder[2])
    architecture = transcoder[1] or "standard" if transcoder else architecture
    activation, W_enc, b_enc = _encoder(architecture, config, tensors)
    if isinstance(activation, Architecture):
        transcodes, skips = activation.recipe.transcode, activation.recipe.skip
    if "scaling_factor" in tensors.left and not (tensors.take("scaling_factor") == 1).all():
        raise refuse(folder, "a fine-tuned scaling_factor")

    centres = config.get("apply_b_dec_to_input", True)
    W_skip = tensors.take("W_skip") if skips else None
    weights = W_enc, b_enc, tensors.take("W_dec"), tensors.take("b_dec")
    sae = tensors.sae(activation, *weights, metadata, centres, transcodes, W_skip)
    if (config.get("d_in", sae.d_in), config.get("d_sae") or sae.width) != (sae.d_in, sae.width):
        raise InputError(f"the sizes in {folder / 'cfg.json'} are not those of its tensors")
    if architecture == "topk" and config.get("rescale_acts_by_decoder_norm") and not _has_unit_rows(sae):
        sae.rescale_(sae.W_dec.norm(dim=1))
    return sae


def _architecture(config: dict[str, Any], folder: Path) -> str:
    """Files from before SAELens 6 name TopK as an activation function."""
    function = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    if (config.get("activation_fn_kwargs") or {}).get("signed"):
        raise refuse(folder, "a signed TopK")
    if function not in ("relu", "topk"):
        raise refuse(folder, f"the activation function '{function}'")
    architecture = config.get("architecture", "standard")
    return "topk" if function == "topk" and architecture == "standard" else architecture


def _encoder(
    architecture: str, config: dict[str, Any], tensors: Tensors
) -> tuple[Activation, Tensor, Tensor]:
    activation: Activation
    if architecture == "gated":
        return gated_as_jumprelu(*map(tensors.take, ("W_enc", "b_gate", "b_mag", "r_mag")))
    if architecture == "topk":
        activation = TopK(config.get("k") or (config.get("activation_fn_kwargs") or {}).get("k", 100))
    elif architecture == "standard":
        if "k" in config:
            raise InputError(f"{tensors.source} is marked as a ReLU SAE, yet has a k")
        activation = Relu()
    elif architecture == "jumprelu":
        logarithmic = "log_threshold" in tensors.left
        activation = JumpRelu(
            tensors.take("log_threshold").exp() if logarithmic else tensors.take("threshold")
        )
    elif architecture.startswith(_OWN):
        with torch.random.fork_rng([]), entries_of(tensors.source / "cfg.json"):
            activation = architecture_named(architecture.removeprefix(_OWN))(
                Recipe.from_dict(config["recipe"])
            )
            activation.load_state_dict(
                {name: tensors.left.pop(f"activation.{name}") for name in activation.state_dict()}
            )
        activation.eval().requires_grad_(False)
    else:
        raise refuse(tensors.source, f"the architecture '{architecture}'")
    return activation, tensors.take("W_enc"), tensors.take("b_enc")


def _normalise(sae: SAE, config: dict[str, Any], listing: Listing, folder: Path) -> None:
    if config.get("reshape_activations") not in (None, "none", "hook_z"):
        raise refuse(folder, f"reshape_activations = {config['reshape_activations']}")
    kind = listing.normalisation or config.get("normalize_activations") or "none"
    kind = "expected_average_only_in" if kind is True else kind
    if kind in SCALING and not sae.layout.transcodes:
        sae.normalisation = kind
    elif kind == "expected_average_only_in" and listing.scale and not sae.layout.transcodes:
        for_unscaled_inputs(sae, listing.scale)
    elif kind != "none":
        raise refuse(folder, f"normalize_activations = {kind}")
