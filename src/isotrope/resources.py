"""Refuse at the start a job that cannot fit."""

import shutil
from pathlib import Path

import psutil
import torch

from isotrope.errors import InputError


def check_disk(folder: Path, needed: float) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise InputError(
            f"this needs {needed / 1e9:,.1f} GB on disk, and {existing} has {free / 1e9:,.1f} GB free"
        )


def memory_of(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def check_memory(device: torch.device, needed: float) -> None:
    if needed > (total := memory_of(device)):
        raise InputError(
            f"this needs {needed / 1e9:,.1f} GB of memory, and {device} has {total / 1e9:,.1f} GB"
        )
