"""Which model, layer and token rule an SAE is to be scored with."""

from dataclasses import dataclass
from pathlib import Path

from isotrope.config import EvalConfig
from isotrope.errors import InputError
from isotrope.formats.common import hub_id
from isotrope.sae import SAE

DEFAULT_NORM_RATIO = 10.0


@dataclass(frozen=True)
class Subject:
    model: str
    revision: str | None
    layer: int | str
    # The limit that the SAE trained under, or else a multiple of the median to be measured.
    max_norm: float | None
    max_norm_ratio: float | None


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
    if own_model and not config.transfer and _short(model) != _short(own_model):
        raise InputError(f"{name} was trained on {own_model}, not {model}; add --transfer if that is meant")
    revision = config.revision or (ours.get("revision") if model == own_model else None)
    if config.max_norm_ratio is None and ours.get("model") and not config.transfer:
        return Subject(model, revision, layer, ours["max_norm"], None)
    return Subject(model, revision, layer, None, config.max_norm_ratio or DEFAULT_NORM_RATIO)


def _short(model: str) -> str:
    """A Hub id and a folder of the same name are taken for the same model."""
    path = Path(model).expanduser()
    return Path(hub_id((path.resolve() if path.is_dir() else path).name)).name.lower()
