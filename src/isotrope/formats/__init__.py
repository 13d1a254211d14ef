"""Reading and writing SAEs, one file per peer format."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import huggingface_hub.constants
import torch

from isotrope.devices import pick_device
from isotrope.errors import InputError, explained
from isotrope.formats import dictionary_learning, gemma_scope, saelens, sparsify
from isotrope.formats.local_models import find_model, remember_model
from isotrope.paths import expanded
from isotrope.sae import SAE, JumpRelu, Relu, TopK
from isotrope.text.held_out import DOCUMENT_KEYS, read_document_keys, write_document_keys

_BY_WEIGHTS = {each.WEIGHTS: each for each in (saelens, sparsify, dictionary_learning, gemma_scope)}


_WRITERS = {"saelens": saelens, "sparsify": sparsify, "dictionary_learning": dictionary_learning}


def load(
    source: str | os.PathLike[str], device: str | torch.device = "cpu", revision: str | None = None
) -> SAE:
    """Open an isotrope, SAELens, sparsify, dictionary_learning or Gemma Scope SAE.

    `source` is a folder, or `owner/repository[/folder]` on the Hugging Face Hub.
    """
    path = expanded(source)
    if path.exists():
        weights = _local(path)
    elif (
        isinstance(source, str)
        and re.fullmatch(r"\w[\w.-]*(/[^/]+)+/?", source)
        and not Path(path.parts[0]).exists()
    ):
        weights = _download(source, revision)
    else:
        raise InputError(f"no such folder: {source}")
    with explained(f"{source} is not a valid SAE", TypeError, AttributeError, RuntimeError, ValueError):
        sae = _BY_WEIGHTS[weights.name].read(weights.parent)
        find_model(sae, weights.parent)
    if (weights.parent / DOCUMENT_KEYS).exists():
        sae.training_documents = read_document_keys(weights.parent)
    return sae.to(pick_device(str(device)))


def write_sae(sae: SAE, folder: Path, format: str = "saelens") -> None:
    if format != "saelens" and type(sae.activation) not in (JumpRelu, Relu, TopK):
        raise InputError(f"{format} cannot hold the activation function of {sae.activation.name}")
    remember_model(sae)
    write_document_keys(folder, sae.training_documents)
    _WRITERS[format].write(sae, folder)


def _local(path: Path) -> Path:
    if path.is_file():
        return path if path.name in _BY_WEIGHTS else path.parent / _only_sae([], path)
    if here := next((path / name for name in _BY_WEIGHTS if (path / name).exists()), None):
        return here
    if (path / "run.json").exists():
        raise InputError(f"{path} is unfinished; run the same train command again to finish it")
    return path / _only_sae((file.relative_to(path).as_posix() for file in path.rglob("*")), path)


def _only_sae(files: Iterable[str], source: object) -> str:
    found = sorted(file for file in files if PurePosixPath(file).name in _BY_WEIGHTS)
    if not found:
        raise InputError(f"{source} holds no SAE: none of {', '.join(_BY_WEIGHTS)} is there")
    if len(found := [file for file in found if "/" not in file][:1] or found) > 1:
        examples = ", ".join(str(PurePosixPath(file).parent) for file in found[:3])
        raise InputError(f"{source} holds {len(found)} SAEs; name one of its folders, such as {examples}")
    return found[0]


def _download(source: str, revision: str | None) -> Path:
    """Fetch one SAE's files; a repository may hold hundreds."""
    parts = source.strip("/").split("/")
    repository, inside = "/".join(parts[:2]), PurePosixPath(*parts[2:])
    inside = inside.parent if inside.name in _BY_WEIGHTS else inside
    with explained(f"'{source}' is no local folder, and cannot be fetched from the Hub", Exception):
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            return _local(Path(huggingface_hub.snapshot_download(repository, revision=revision), inside))
        files = list(map(PurePosixPath, huggingface_hub.list_repo_files(repository, revision=revision)))
        weights = inside / _only_sae(
            (str(f.relative_to(inside)) for f in files if f.is_relative_to(inside)), source
        )
        # sparsify keeps the run's config.json one or two folders up.
        wanted = {weights.with_name(name) for name in _BY_WEIGHTS[weights.name].FILES}
        wanted |= {
            weights.with_name(DOCUMENT_KEYS),
            *(folder / "config.json" for folder in weights.parents[:3]),
        }
        fetched = {
            f: huggingface_hub.hf_hub_download(repository, str(f), revision=revision)
            for f in files
            if f in wanted
        }
    return Path(fetched[weights])
