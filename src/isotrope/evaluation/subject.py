"""Which model, layer and token rule an SAE is to be scored with."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from isotrope.activations.models import ModelFiles
from isotrope.activations.tap import Tap
from isotrope.config import EvalConfig
from isotrope.errors import InputError
from isotrope.fingerprints import same_content
from isotrope.formats.common import hub_id, recorded_layer, recorded_model
from isotrope.paths import expanded
from isotrope.sae import SAE, Transcoder


@dataclass(frozen=True)
class Subject:
    model: str
    revision: str | None
    layer: int | str
    # The lower of two limits on norms holds: the SAE's own, and one to be measured as --max-norm-ratio says.
    max_norm: float
    max_norm_ratio: float | None
    transcodes: bool = False

    def tap(self, device: torch.device) -> Tap:
        return Tap(self.model, self.layer, device, self.revision, self.transcodes)


def subject_of(sae: SAE, name: str, config: EvalConfig) -> Subject:
    ours = sae.metadata.get("isotrope", {})
    own_model = hub_id(sae.metadata["model_name"]) if sae.metadata.get("model_name") else None
    model = config.model or recorded_model(sae, name)
    layer = recorded_layer(sae) if config.layer is None else config.layer
    if model is None or layer is None:
        raise InputError(
            f"{name} does not name its {'layer' if model else 'model'}; give --model and --layer"
        )
    if sae.metadata.get("hook_head_index") is not None:
        raise InputError(f"{name} reads a single attention head, which isotrope cannot tap")
    # Folders are told apart later, by their content.
    on_hub = own_model and not any(
        expanded(each).is_absolute() or Path(each).exists() for each in (model, own_model)
    )
    if own_model and on_hub and not config.transfer and hub_id(model).lower() != own_model.lower():
        raise _other_model(name, own_model, model)
    revision = config.revision or (ours.get("revision") if own_model == hub_id(model) else None)
    max_norm, ratio = math.inf, config.max_norm_ratio
    if ratio is None and "max_norm" in ours and not config.transfer:
        max_norm = ours["max_norm"] or math.inf
        # The limit of format version 1 lets attention sinks in.
        ratio = None if ours.get("data_version", 1) == 1 and ours["max_norm"] else math.inf
    return Subject(model, revision, layer, max_norm, ratio, isinstance(sae, Transcoder))


def check_model(sae: SAE, name: str, files: ModelFiles) -> bool:
    """Refuses a model that is known not to be the SAE's. Returns whether it is known to be."""
    ours, own = sae.metadata.get("isotrope", {}), sae.metadata.get("model_name")
    for recorded, found in (ours.get("model_content"), files.content), (ours.get("revision"), files.revision):
        if recorded and found:
            if not same_content(recorded, found):
                raise _other_model(name, f"{own} ({recorded[:8]})", f"{files.name} ({found[:8]})")
            return True
    # All that is left to go by is the name. A folder may be called as its model is on the Hub.
    if own and Path(hub_id(own)).name.lower() != Path(hub_id(files.name)).name.lower():
        raise _other_model(name, own, files.name)
    return False


def _other_model(name: str, own: str, given: str) -> InputError:
    return InputError(f"{name} was trained on {own}, not {given}; add --transfer if that is meant")
