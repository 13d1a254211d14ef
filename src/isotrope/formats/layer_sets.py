"""Transcoders for several layers of a model, each in a folder or file of its own, as one."""

from collections.abc import Sequence
from pathlib import Path

from isotrope.config import TrainConfig
from isotrope.errors import InputError
from isotrope.formats.common import block_in, recorded_layer
from isotrope.sae import SAE, CrossLayerTranscoder, Transcoder
from isotrope.text.held_out import TrainedOn

_PLACES = "hook_name", "hook_name_out", "module", "input_module", "input_hook_name"
_OF_THE_MODEL = "model_name", "model_content", "revision"


def layer_folders(folder: Path) -> list[Path]:
    """Those that `train` wrote for several layers, in the model's order."""
    found = [path.parent for path in folder.glob("layer-*/run.json")]
    in_order = sorted(found, key=lambda path: (block_in(path.name.replace("-", ".")) or 0, path.name))
    return in_order if len(found) > 1 else []


def check_all_begun(folder: Path) -> None:
    """Layers that memory could not hold with the others are trained after them."""
    if (folder / "run.json").exists() or not isinstance(
        layers := TrainConfig.recorded(folder).get("layer"), list
    ):
        return
    if missing := [each for each in layers if not (folder / f"layer-{each}/run.json").exists()]:
        raise InputError(f"{folder} lacks layer {missing[0]}; run the same train command again to finish it")


def as_one(layers: Sequence[SAE], source: Path) -> CrossLayerTranscoder:
    transcoders = [each for each in layers if isinstance(each, Transcoder)]
    if len(transcoders) < len(layers):
        raise InputError(f"{source} holds {len(layers)} SAEs; name the folder of one of them")
    known = [each.metadata.get("isotrope", {}) | each.metadata for each in layers]
    if any(own.get(key) != known[0].get(key) for own in known for key in _OF_THE_MODEL):
        raise InputError(f"the layers in {source} are from different models; name one of them")
    if len(set(map(recorded_layer, layers))) < len(layers):
        raise InputError(f"{source} holds several transcoders for one layer; name one of them")
    metadata = _merged([each.metadata for each in layers])
    if all("isotrope" in each.metadata for each in layers):
        # Each layer has had a limit on norms of its own, so the set's is measured anew.
        ours = _merged([each.metadata["isotrope"] for each in layers])
        metadata["isotrope"] = {key: value for key, value in ours.items() if key != "max_norm"}
    whole = CrossLayerTranscoder(transcoders, metadata)
    if any(each.training_documents is not None for each in layers):
        whole.training_documents = TrainedOn(each.training_documents for each in layers).keys
    return whole


def _merged(metadata: Sequence[dict]) -> dict:
    places = {key: [each.get(key) for each in metadata] for key in _PLACES if key in metadata[0]}
    return metadata[0] | places
