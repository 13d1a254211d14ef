"""Tells data apart by content, not by path or date."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from isotrope.errors import explained
from isotrope.storage import digest

_SAMPLES, _SAMPLE_BYTES = 256, 2**16


def fingerprint(files: Iterable[Path], read_up_to: float = float("inf")) -> str:
    """Of every byte. Files that add up to more than `read_up_to` are known by samples and by their dates."""
    files = list(files)
    sampled = sampled_fingerprint(files)
    large = {path: stat for path in files if (stat := path.stat()).st_size > _SAMPLES * _SAMPLE_BYTES}
    if not large:
        return sampled
    if sum(stat.st_size for stat in large.values()) > read_up_to:
        return f"{sampled}-{digest([int(stat.st_mtime) for stat in large.values()])}"
    states = ((path.resolve(), (stat.st_mtime_ns, stat.st_ctime_ns)) for path, stat in large.items())
    return f"{sampled}-{digest([_whole(*state) for state in states])}"


def same_content(recorded: str, found: Any) -> bool:
    """Format version 1 recorded only the sampled fingerprint, with which the whole one begins."""
    return isinstance(found, str) and recorded in (found, found.partition("-")[0])


def sampled_fingerprint(files: Iterable[Path]) -> str:
    """Files of up to 16 MB are read whole."""
    total = hashlib.sha256()
    for path in files:
        with explained(f"cannot read {path}", OSError), path.open("rb") as file:
            size = path.stat().st_size
            total.update(str(size).encode())
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                total.update(file.read(_SAMPLE_BYTES))
    return total.hexdigest()[:20]


@cache
def _whole(path: Path, _last_changed: tuple[int, int]) -> str:
    with explained(f"cannot read {path}", OSError), path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest()  # type: ignore[arg-type]
