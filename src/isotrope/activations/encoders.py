"""Telling causal language models from encoders of text, images and sound, and calling each kind."""

import copy
from typing import Any

import torch
from torch import Tensor

from isotrope.media.item import IMAGES, SOUNDS
from isotrope.text.padding import probe_tokens

CAUSAL, MASKED = "causal", "masked"
_BY_INPUT = {"pixel_values": IMAGES, "input_features": SOUNDS, "input_values": SOUNDS}


def kind_of_model(config: Any) -> str:
    """A model of no known kind counts as causal."""
    import transformers

    kind, names = type(config), config.architectures or ()
    is_masked = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
    decodes = getattr(config, "is_decoder", False) or any(
        name.endswith(("ForCausalLM", "LMHeadModel")) for name in names
    )
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder:
        return MASKED if is_masked and not decodes else CAUSAL
    if kind in transformers.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING:
        return IMAGES
    base = transformers.MODEL_MAPPING.get(kind, None)
    if getattr(config, "model_type", "") == "whisper":
        return SOUNDS
    return _BY_INPUT.get(getattr(base, "main_input_name", ""), MASKED if is_masked else CAUSAL)


def encoder_of(model: Any) -> Any:
    """The part that is read: without a head, a decoder or a tower for text. A causal model is read whole."""
    if kind_of_model(model.config) == CAUSAL:
        return model
    model = model if type(model).__name__.endswith("Model") else model.base_model
    return model.get_encoder() if model.config.is_encoder_decoder else getattr(model, "vision_model", model)


def run(model: Any, inputs: dict[str, Any]) -> Tensor:
    """A causal model's logits, or an encoder's last hidden state."""
    if kind_of_model(model.config) == CAUSAL:
        return getattr(model(**inputs, use_cache=False), "logits", None)  # type: ignore[return-value]
    encoder = encoder_of(model)
    return encoder(
        **{name: x.to(encoder.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    )[0]


def input_device(model: Any) -> torch.device:
    is_causal = kind_of_model(model.config) == CAUSAL
    return next((model.get_input_embeddings() if is_causal else encoder_of(model)).parameters()).device


def probe_inputs(model: Any) -> dict[str, Tensor]:
    """For any kind, from the model alone."""
    kind, encoder = kind_of_model(model.config), encoder_of(model)
    if kind in (CAUSAL, MASKED):
        return {"input_ids": probe_tokens(model)}
    config, name = encoder.config, "pixel_values" if kind == IMAGES else encoder.main_input_name
    if kind == IMAGES:
        size = config.image_size
        shape = config.num_channels, *(size if isinstance(size, list | tuple) else (size, size))
    else:
        shape = (4000,) if name == "input_values" else (config.num_mel_bins, 2 * config.max_source_positions)
    noise = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    return {name: noise.to(input_device(model))}


@torch.no_grad()
def positions_of(encoder: Any, shape: tuple[int, ...]) -> int:
    """For pixels of this shape, from a copy without weights."""
    with torch.device("meta"):
        weightless = type(encoder)(copy.deepcopy(encoder.config)).eval()
    # Not on that default device, since some models keep what they make for later passes.
    output = weightless(pixel_values=torch.empty(shape, device="meta"))[0]
    return output.shape[1] if output.ndim == 3 else 0
