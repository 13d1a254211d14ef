"""safetensors files, with a checksum for each tensor."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from xxhash import xxh3_64_intdigest

from isotrope.errors import InputError, explained
from isotrope.storage import check_version, replacing, stamped


def checksum(tensor: Tensor) -> int:
    """Of a contiguous tensor on the CPU. It fits an int64."""
    return xxh3_64_intdigest(tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else b"") >> 1


def damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged: its content does not match its checksum")


def write_tensors(path: Path, tensors: dict[str, Tensor], **notes: Any) -> None:
    whole = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    notes["checksums"] = {name: checksum(tensor.cpu()) for name, tensor in whole.items()}
    with replacing(path) as partial, explained(f"cannot write {path}", SafetensorError):
        partial.touch()
        mode = partial.stat().st_mode
        save_file(whole, partial, {"isotrope": json.dumps(stamped(notes))})
        # safetensors makes its files private, which would lock colleagues out of a shared folder.
        partial.chmod(mode)


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    with explained(f"cannot read {path}", OSError, SafetensorError), safe_open(path, "pt") as file:
        yield file


def tensor_names(path: Path) -> list[str]:
    with open_tensors(path) as file:
        return list(file.keys())


def read_tensors(path: Path, names: Iterable[str] | None = None) -> dict[str, Tensor]:
    """All, or the named ones. Peers' files, and those of format version 1, have no checksums."""
    expected = read_notes(path).get("checksums", {})
    with open_tensors(path) as file:
        tensors = {name: file.get_tensor(name) for name in (file.keys() if names is None else names)}
    if any(checksum(tensor) != expected[name] for name, tensor in tensors.items() if name in expected):
        raise damaged(path)
    return tensors


def read_notes(path: Path) -> dict[str, Any]:
    with open_tensors(path) as file, explained(f"cannot read {path}", ValueError):
        return check_version(json.loads((file.metadata() or {}).get("isotrope", "{}")), path)
