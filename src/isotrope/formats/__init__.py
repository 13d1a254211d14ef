"""Reading and writing SAEs, one file per peer format."""

import os
import re
from pathlib import Path

import torch

from isotrope.devices import pick_device
from isotrope.errors import InputError, explained
from isotrope.formats import circuit_tracer, dictionary_learning, saelens, sparsify
from isotrope.formats.common import refuse
from isotrope.formats.hub import fetch
from isotrope.formats.layer_sets import as_one, check_all_begun, layer_folders
from isotrope.formats.local_models import find_model, remember_model
from isotrope.formats.readers import local_weights, reader_of
from isotrope.formats.releases import listing_of, on_the_hub
from isotrope.paths import expanded
from isotrope.sae import SAE, JumpRelu, Relu, TopK
from isotrope.sae.normalisation import SCALING
from isotrope.text.held_out import DOCUMENT_KEYS, read_document_keys, write_document_keys

_WRITERS = {
    "saelens": saelens,
    "sparsify": sparsify,
    "dictionary_learning": dictionary_learning,
    "circuit-tracer": circuit_tracer,
}


def load(
    source: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    revision: str | None = None,
    *,
    sae_id: str | None = None,
) -> SAE:
    """Open an SAE, ours or a published one.

    `source` is a folder or file, `owner/repository[/path]` on the Hub, or SAELens's `release/id`.
    The last part may be given as `sae_id` instead.
    Transcoders for several layers open as one `CrossLayerTranscoder`.
    """
    source = source if sae_id in (None, "", ".") else f"{os.fspath(source)}/{sae_id}"
    check_all_begun(path := expanded(source))
    if folders := layer_folders(path):
        return as_one([load(each, device) for each in folders], path)
    if path.exists():
        weights = Path(os.path.abspath(local_weights(path)))
    elif (
        isinstance(source, str)
        and not Path(path.parts[0]).exists()
        and _is_on_hub(named := on_the_hub(source))
    ):
        if unsupported := listing_of(Path(named)).unsupported:
            raise refuse(source, unsupported)
        weights = fetch(named, revision)
    else:
        raise InputError(f"no such folder: {source}")
    reader, listing = reader_of(weights.name), listing_of(weights)
    assert reader is not None
    with explained(
        f"{source} is not a valid SAE", TypeError, AttributeError, RuntimeError, ValueError, KeyError
    ):
        sae = reader.read(weights, listing)
        if listing.model and "isotrope" not in sae.metadata:
            sae.metadata["model_name"] = listing.model
        find_model(sae, weights.parent)
    if (weights.parent / DOCUMENT_KEYS).exists():
        sae.training_documents = read_document_keys(weights.parent)
    return sae.to(pick_device(str(device)))


def _is_on_hub(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[^/]+)+/?", source))


def check_writable(sae: SAE, format: str) -> None:
    if format == "circuit-tracer":
        circuit_tracer.checked(sae)
    elif format != "saelens":
        if sae.layout.is_joint:
            raise InputError(f"{format} cannot hold {sae.layout.kind}")
        if type(sae.activation) not in (JumpRelu, Relu, TopK):
            raise InputError(f"{format} cannot hold the activation function of {sae.activation.name}")
        if sae.normalisation in SCALING:
            raise InputError(f"{format} cannot hold an SAE that scales each token ({sae.normalisation})")


def write_sae(sae: SAE, folder: Path, format: str = "saelens") -> None:
    check_writable(sae, format)
    remember_model(sae)
    write_document_keys(folder, sae.training_documents)
    _WRITERS[format].write(sae, folder)
