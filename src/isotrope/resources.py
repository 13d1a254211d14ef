"""Refuse at the start a job that cannot fit."""

import gc
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from isotrope.errors import InputError
from isotrope.paths import nearest_existing


def check_disk(folder: Path, needed: float, what: str = "this") -> None:
    existing = nearest_existing(folder)
    if needed > (free := shutil.disk_usage(existing).free):
        raise InputError(
            f"{what} needs {needed / 1e9:,.1f} GB on disk, and {existing} has {free / 1e9:,.1f} GB free"
        )


def memory_of(device: torch.device, shared: bool = True) -> int:
    """What a job may still take on a GPU, or in all on the host, which its processes there share."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if shared else 1
    total = min([psutil.virtual_memory().total, *_cgroup_limits()])
    return min([total // processes, *_process_limits()])


def _process_limits() -> Iterator[int]:
    """What `ulimit -v` leaves. psutil knows it on Linux, where it is enforced."""
    if hasattr(psutil, "RLIMIT_AS") and (limit := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        yield limit - psutil.Process().memory_info().vms


def _cgroup_limits() -> Iterator[int]:
    """Containers and cluster schedulers set these, on a process's group or on any above it."""
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        for level in Path(group), *Path(group).parents:
            for name in "memory.max", "memory.limit_in_bytes":
                path = Path("/sys/fs/cgroup", controller, level.relative_to("/"), name)
                if path.exists() and (limit := path.read_text().strip()).isdigit():
                    yield int(limit)


def check_memory(device: torch.device, needed: float, what: str = "this", shared: bool = True) -> None:
    if needed > (total := memory_of(device, shared)):
        raise InputError(
            f"{what} needs {needed / 1e9:,.1f} GB of memory, and {device} has {total / 1e9:,.1f} GB"
        )


def collect_garbage(dropped_bytes: float) -> None:
    """Cycles keep tensors and mapped files. For a few bytes it is not worth half a second."""
    if dropped_bytes > 2**26:
        gc.collect()
