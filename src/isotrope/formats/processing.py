"""SAEs of a model whose weights TransformerLens had rewritten, made to take the stock model's activations."""

import re
from pathlib import Path

import torch

from isotrope.formats.common import hub_id, refuse
from isotrope.sae import SAE

# TransformerLens centres only where the model's own norms would subtract the mean anyway.
_LAYER_NORM = r"gpt2|gpt-neo|gpt-j|pythia|opt-|bloom|phi-[12]|tinystories|tiny-stories|[gs][eo]lu-\d"
_RMS_NORM = r"gemma|llama|mistral|mixtral|qwen|phi-[34]"


@torch.no_grad()
def undo_processing(sae: SAE, source: Path) -> SAE:
    """In place."""
    processing = sae.metadata.get("model_from_pretrained_kwargs") or {}
    hook, model = str(sae.metadata.get("hook_name")), sae.metadata.get("model_name") or ""
    has_rms_norm = re.search(_RMS_NORM, model, re.IGNORECASE)
    if processing.get("fold_ln") and hook.endswith(".hook_in"):
        raise refuse(source, "inputs changed by TransformerLens's fold_ln")
    if hook.endswith("hook_z"):
        if processing.get("fold_value_biases"):
            _add_value_bias(sae, source, bool(processing.get("fold_ln")))
    elif processing.get("center_writing_weights") and not has_rms_norm and sae.normalisation != "layer_norm":
        is_stream = re.search(
            r"hook_(resid_\w+|attn_out|mlp_out)$", sae.metadata.get("hook_name_out") or hook
        )
        if not re.search(_LAYER_NORM, model, re.IGNORECASE) or (
            is_stream and (sae.normalisation or sae.layout.transcodes)
        ):
            raise refuse(source, f"TransformerLens's center_writing_weights on '{model}' at {hook}")
        if is_stream:
            _ignore_the_mean(sae)
    return sae


def _ignore_the_mean(sae: SAE) -> None:
    """With C the centring matrix: (x·C − b_dec)·W = (x − b_dec)·C·W − mean(b_dec)·1ᵀ·W."""
    sums = sae.W_enc.double().sum(0)
    sae.b_enc.sub_((sae.centres_input * sae.b_dec.double().mean() * sums).float())
    sae.W_enc.sub_((sums / sae.d_in).float())
    sae.normalisation = "centre"


def _add_value_bias(sae: SAE, source: Path, folds_norm: bool) -> None:
    """Attention weights sum to 1, so a value bias that was moved out shifts every z alike."""
    from isotrope.activations.models import ModelFiles

    if "gpt2" not in (name := hub_id(sae.metadata["model_name"])):
        raise refuse(source, f"TransformerLens's fold_value_biases on '{name}'")
    index = int(sae.metadata["hook_name"].split(".")[1])
    block = ModelFiles(name).load([index]).transformer.h[index]
    bias = block.attn.c_attn.bias + folds_norm * block.ln_1.bias @ block.attn.c_attn.weight.float()
    shift = bias.chunk(3)[2]
    sae.b_dec.add_(shift)
    if not sae.centres_input:
        sae.b_enc.sub_(shift @ sae.W_enc)
    sae.metadata["model_from_pretrained_kwargs"] = {}
