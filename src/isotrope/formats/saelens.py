"""SAELens folders, which are also isotrope's own format."""

import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import Tensor

from isotrope.activations.exclusion import Exclusion
from isotrope.activations.source import Provenance
from isotrope.errors import InputError, explained
from isotrope.formats.common import Tensors, refuse, without_paths
from isotrope.sae import SAE, JumpRelu, Relu, TopK, Transcoder
from isotrope.sae.gated import as_jumprelu
from isotrope.sae.objective import Rule
from isotrope.storage import check_version, read_json, stamped, write_json
from isotrope.tensor_files import read_tensors, write_tensors
from isotrope.whitening import Whitener

WEIGHTS = "sae_weights.safetensors"
WHITENER = "whitener.safetensors"
_INPUT = "input."
FILES = "cfg.json", WEIGHTS, WHITENER
# Without a version of 6 or more, SAELens discards the metadata.
SAELENS_VERSION = "6.0.0"
_OLD_METADATA = (
    "model_name",
    "hook_name",
    "hook_head_index",
    "context_size",
    "prepend_bos",
    "dataset_path",
    "model_from_pretrained_kwargs",
)


def describe(provenance: Provenance, exclusion: Exclusion) -> dict[str, Any]:
    """The metadata of an SAE trained on these activations."""
    ours = {"isotrope": stamped({"version": version("isotrope"), **asdict(provenance), **asdict(exclusion)})}
    if provenance.model is None:
        return ours
    hooks = {"hook_name": provenance.hook_name}
    if provenance.input_hook_name:
        hooks = {"hook_name": provenance.input_hook_name, "hook_name_out": provenance.hook_name}
    return ours | {
        # TransformerLens knows GPT-2 by its short id only, which the Hub accepts too.
        "model_name": provenance.model.removeprefix("openai-community/"),
        "model_class_name": "HookedTransformer"
        if provenance.hook_name != provenance.module
        else "AutoModelForCausalLM",
        **hooks,
        "hf_hook_name": provenance.module,
        "context_size": provenance.context,
        "dataset_path": provenance.data,
        "prepend_bos": True,
        "exclude_special_tokens": True,
    }


def write(sae: SAE, folder: Path) -> None:
    tensors: dict[str, Tensor] = {
        "W_enc": sae.W_enc,
        "b_enc": sae.b_enc,
        "W_dec": sae.W_dec,
        "b_dec": sae.b_dec,
    }
    config = {
        "architecture": "standard" if isinstance(sae.rule, Relu) else sae.rule.name,
        "d_in": sae.d_in,
        "d_sae": sae.width,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": sae.centres_input,
        "normalize_activations": "none",
        "reshape_activations": "none",
        "metadata": {"sae_lens_version": SAELENS_VERSION} | without_paths(sae.metadata),
    }
    if isinstance(sae.rule, TopK):
        config |= {"k": sae.rule.k, "rescale_acts_by_decoder_norm": False}
    if isinstance(sae.rule, JumpRelu):
        tensors |= {"threshold": sae.rule.threshold}
    whiteners = sae.whitener.tensors() if sae.whitener else {}
    if isinstance(sae, Transcoder):
        kind = "" if isinstance(sae.rule, Relu) else f"{sae.rule.name}_"
        config |= {
            "architecture": kind + "skip_" * (sae.W_skip is not None) + "transcoder",
            "d_out": sae.d_out,
        }
        tensors |= {} if sae.W_skip is None else {"W_skip": sae.W_skip}
        whiteners |= sae.input_whitener.tensors(_INPUT) if sae.input_whitener else {}
    if whiteners:
        write_tensors(folder / WHITENER, whiteners)
    write_json(folder / "cfg.json", config)
    # Last, because this file is what marks a folder as an SAE.
    write_tensors(folder / WEIGHTS, tensors)


def read(folder: Path) -> SAE:
    config, tensors = read_json(folder / "cfg.json"), Tensors(read_tensors(folder / WEIGHTS), folder)
    metadata: dict[str, Any] = config.get("metadata") or {"hook_name": config.get("hook_point")} | {
        key: config[key] for key in _OLD_METADATA if key in config
    }
    check_version(metadata.get("isotrope", {}), folder)
    _check_supported(config, metadata, folder)
    # Files from before SAELens 6 name TopK as an activation function.
    function = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    if function not in ("relu", "topk"):
        raise refuse(folder, f"the activation function '{function}'")
    architecture = config.get("architecture", "standard")
    if function == "topk" and architecture == "standard":
        architecture = "topk"
    if transcoder := re.fullmatch(r"(?:(topk|jumprelu)_)?(skip_)?transcoder", architecture):
        architecture = transcoder[1] or "standard"

    rule: Rule
    if architecture not in ("standard", "topk", "jumprelu", "gated"):
        raise refuse(folder, f"the architecture '{architecture}'")
    if architecture == "gated":
        rule, W_enc, b_enc = as_jumprelu(*map(tensors.take, ("W_enc", "b_gate", "b_mag", "r_mag")))
    else:
        W_enc, b_enc, rule = tensors.take("W_enc"), tensors.take("b_enc"), Relu()
    if architecture == "topk":
        rule = TopK(config.get("k") or (config.get("activation_fn_kwargs") or {}).get("k", 100))
    elif architecture == "standard" and "k" in config:
        raise InputError(f"{folder} is marked as a ReLU SAE, yet has a k")
    elif architecture == "jumprelu":
        logarithmic = "log_threshold" in tensors.left
        rule = JumpRelu(tensors.take("log_threshold").exp() if logarithmic else tensors.take("threshold"))
    if "scaling_factor" in tensors.left and not (tensors.take("scaling_factor") == 1).all():
        raise refuse(folder, "a fine-tuned scaling_factor")

    centres = config.get("apply_b_dec_to_input", True)
    W_skip = tensors.take("W_skip") if transcoder and transcoder[2] else None
    weights = W_enc, b_enc, tensors.take("W_dec"), tensors.take("b_dec")
    sae = tensors.sae(rule, *weights, metadata, centres, bool(transcoder), W_skip)
    if (config.get("d_in", sae.d_in), config.get("d_sae") or sae.width) != (sae.d_in, sae.width):
        raise InputError(f"the sizes in {folder / 'cfg.json'} are not those of its tensors")
    if architecture == "topk" and config.get("rescale_acts_by_decoder_norm"):
        sae.rescale_(sae.W_dec.norm(dim=1))
    if (folder / WHITENER).exists():
        with explained(f"{folder / WHITENER} is not a whitener", KeyError):
            sae.whitener = Whitener.from_tensors(saved := read_tensors(folder / WHITENER))
            if isinstance(sae, Transcoder) and f"{_INPUT}mean" in saved:
                sae.input_whitener = Whitener.from_tensors(saved, _INPUT)
    return sae


def _check_supported(config: dict[str, Any], metadata: dict[str, Any], folder: Path) -> None:
    for key in "normalize_activations", "reshape_activations":
        if config.get(key) not in (None, False, "none"):
            raise refuse(folder, f"{key} = {config[key]}")
    if (metadata.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights"):
        raise refuse(folder, "activations changed by TransformerLens's center_writing_weights")
