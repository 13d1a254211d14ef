"""Files that a crash cannot leave half written, and their format version."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from isotrope.errors import InputError, explained

FORMAT_VERSION = 2
PARTIAL = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write. It takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        with explained(f"cannot write {path}", OSError):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    with explained(f"cannot read {path}", OSError, ValueError, RecursionError):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return content


@contextmanager
def entries_of(path: Path) -> Iterator[None]:
    """Within this, an entry of the file that is missing or of the wrong kind is an `InputError`."""
    with explained(f"{path} is damaged", TypeError, AttributeError, IndexError):
        try:
            yield
        except KeyError as error:
            raise InputError(f"{path} is damaged: it has no {error}") from None


def stamped(content: dict[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **content}


def check_version(content: dict[str, Any], path: Path) -> dict[str, Any]:
    if not isinstance(version := content.get("format_version", FORMAT_VERSION), int):
        raise InputError(f"{path} is damaged: its format_version is not a number")
    if version > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer isotrope; upgrade to open it")
    return content


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]
