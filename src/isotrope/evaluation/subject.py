"""Which model, layer and token rule an SAE is to be scored with."""

from dataclasses import dataclass
from pathlib import Path

import torch

from isotrope.activations.models import ModelFiles
from isotrope.activations.tap import Tap
from isotrope.config import EvalConfig
from isotrope.errors import InputError
from isotrope.formats.common import hub_id
from isotrope.sae import SAE, Transcoder

DEFAULT_NORM_RATIO = 10.0


@dataclass(frozen=True)
class Subject:
    model: str
    revision: str | None
    layer: int | str
    # The limit that the SAE trained under, or else a multiple of the median to be measured.
    max_norm: float | None
    max_norm_ratio: float | None
    transcodes: bool = False

    def tap(self, device: torch.device) -> Tap:
        return Tap(self.model, self.layer, device, self.revision, self.transcodes)


def recorded_layer(sae: SAE) -> str | None:
    return sae.metadata.get("isotrope", {}).get("module") or sae.metadata.get("hook_name")


def subject_of(sae: SAE, name: str, config: EvalConfig) -> Subject:
    ours = sae.metadata.get("isotrope", {})
    own_model = hub_id(sae.metadata["model_name"]) if sae.metadata.get("model_name") else None
    model, layer = config.model or own_model, recorded_layer(sae) if config.layer is None else config.layer
    if model is None or layer is None:
        raise InputError(
            f"{name} does not name its {'layer' if model else 'model'}; give --model and --layer"
        )
    if sae.metadata.get("hook_head_index") is not None:
        raise InputError(f"{name} reads a single attention head, which isotrope cannot tap")
    # Folders are told apart later, by their content.
    on_hub = own_model and not any(
        Path(each).expanduser().is_absolute() or Path(each).exists() for each in (model, own_model)
    )
    if own_model and on_hub and not config.transfer and hub_id(model).lower() != own_model.lower():
        raise _other_model(name, own_model, model)
    revision = config.revision or (ours.get("revision") if own_model == hub_id(model) else None)
    if config.max_norm_ratio is None and ours.get("model") and not config.transfer:
        return Subject(model, revision, layer, ours["max_norm"], None, isinstance(sae, Transcoder))
    return Subject(
        model, revision, layer, None, config.max_norm_ratio or DEFAULT_NORM_RATIO, isinstance(sae, Transcoder)
    )


def check_model(sae: SAE, name: str, files: ModelFiles) -> bool:
    """Refuses a model that is known not to be the SAE's. Returns whether it is known to be."""
    ours, own = sae.metadata.get("isotrope", {}), sae.metadata.get("model_name")
    for recorded, found in (ours.get("model_content"), files.content), (ours.get("revision"), files.revision):
        if recorded and found:
            if recorded != found:
                raise _other_model(name, f"{own} ({recorded[:8]})", f"{files.name} ({found[:8]})")
            return True
    # All that is left to go by is the name. A folder may be called as its model is on the Hub.
    if own and Path(hub_id(own)).name.lower() != Path(hub_id(files.name)).name.lower():
        raise _other_model(name, own, files.name)
    return False


def _other_model(name: str, own: str, given: str) -> InputError:
    return InputError(f"{name} was trained on {own}, not {given}; add --transfer if that is meant")
