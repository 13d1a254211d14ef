"""Fetching one SAE's files from the Hugging Face Hub, or finding them in its cache."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub.errors import CacheNotFound, EntryNotFoundError, LocalEntryNotFoundError

from isotrope.errors import InputError, explained
from isotrope.formats.circuit_tracer import CONFIG
from isotrope.formats.readers import local_weights, only_weights, reader_of
from isotrope.text.held_out import DOCUMENT_KEYS


def fetch(source: str, revision: str | None) -> Path:
    """The file of its weights. A repository may hold thousands of SAEs, so only its own folder is listed."""
    parts = source.strip("/").split("/")
    repository, inside = "/".join(parts[:2]), PurePosixPath(*parts[2:])
    with explained(f"'{source}' is no local folder, and cannot be fetched from the Hub", Exception):
        try:
            return _download(repository, inside, revision, source)
        except InputError:
            raise
        except Exception:
            if (snapshot := _cached_snapshot(repository, revision)) and (snapshot / inside).exists():
                return local_weights(snapshot / inside)
            raise


def _download(repository: str, inside: PurePosixPath, revision: str | None, source: str) -> Path:
    weights, listed = inside, None
    # Which layers go with a config has to be looked up.
    if inside.name == CONFIG:
        inside = inside.parent
    if not reader_of(inside.name):
        folder = str(inside) if inside.parts else None
        tree = huggingface_hub.list_repo_tree(repository, folder, recursive=True, revision=revision)
        listed = {PurePosixPath(entry.path) for entry in tree}
        weights = inside / only_weights((str(file.relative_to(inside)) for file in listed), source)
    reader = reader_of(weights.name)
    assert reader is not None
    for file in (*reader.companions(weights), weights.with_name(DOCUMENT_KEYS)):
        if listed is None or file in listed or not file.is_relative_to(inside):
            try:
                huggingface_hub.hf_hub_download(repository, str(file), revision=revision)
            except EntryNotFoundError as error:
                # A file that could not be asked for may well exist, and the SAE may be another without it.
                if isinstance(error, LocalEntryNotFoundError):
                    raise
    # Last, so that where the cache has these, it has the rest.
    return Path(huggingface_hub.hf_hub_download(repository, str(weights), revision=revision))


def _cached_snapshot(repository: str, revision: str | None) -> Path | None:
    with suppress(CacheNotFound):
        for each in huggingface_hub.scan_cache_dir().repos:
            for snapshot in each.revisions if (each.repo_id, each.repo_type) == (repository, "model") else ():
                if (revision or "main") in (*snapshot.refs, snapshot.commit_hash):
                    return snapshot.snapshot_path
    return None
