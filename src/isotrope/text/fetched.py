"""The start of a Hub data set, fetched once and then read from disk."""

import json
from pathlib import Path

import numpy as np

from isotrope.errors import explained
from isotrope.progress import note
from isotrope.storage import digest, replacing, stamped, write_json
from isotrope.text.documents import Documents
from isotrope.text.pieces import Document, characters

_COLUMNS = {str: "text", np.ndarray: "input_ids", list: "messages"}


def fetched_start(documents: Documents, wanted: int, root: Path, quiet: bool) -> tuple[Documents, bool]:
    """Its first documents, up to `wanted` characters, and whether those are all that it has."""
    folder = root / digest(stamped({"of": [documents.name, documents.split, documents.columns, wanted]}))
    start, whole = folder / "start.jsonl", folder / "whole.jsonl"
    if not start.exists() and not whole.exists():
        note(f"Fetching about {wanted / 1e6:,.0f} MB of text from {documents.name}.", quiet)
        lines, size = [], 0
        for document in documents.in_order():
            lines.append(_line(document))
            if (size := size + characters(document)) >= wanted:
                break
        with explained(f"cannot create {folder}", OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if lines and isinstance(document, np.ndarray):
            for tokenizer in documents.tokenizers():
                write_json(folder / "sae_lens.json", {"tokenizer_name": tokenizer})
        with replacing(start if size >= wanted else whole) as partial:
            partial.write_text("".join(lines), encoding="utf-8")
    local = Documents([str(whole if whole.exists() else start)])
    local.name = documents.name
    return local, whole.exists()


def _line(document: Document) -> str:
    content = document.tolist() if isinstance(document, np.ndarray) else document
    return json.dumps({_COLUMNS[type(document)]: content}, default=str) + "\n"
