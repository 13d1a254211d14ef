"""Files, folders and globs as users name them."""

import glob
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from isotrope.errors import InputError


def find_files(names: Iterable[str], readable: Callable[[Path], bool], kind: str) -> list[Path]:
    """The named files, in a fixed order. From a folder, only visible files that are `readable`."""
    files: list[Path] = []
    for name in names:
        path = Path(name).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            raise InputError(f"no such file or folder: {name}")
        for match in matches:
            if match.is_dir():
                inside = (file for file in sorted(match.rglob("*")) if file.is_file() and readable(file))
                files += (
                    file for file in inside if not any(p[0] == "." for p in file.relative_to(match).parts)
                )
            else:
                files.append(match)
        if not files:
            raise InputError(f"{name} holds no {kind}")
    return list(dict.fromkeys(files))


def is_hub_id(name: str) -> bool:
    """Whether a name that is no local path could be an `owner/name` on the Hub."""
    shaped = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w./-]+)?", name)
    return bool(shaped) and not Path(name).exists()


def short_names(names: list[str]) -> list[str]:
    """Without the folders above them, which whoever is sent the result need not see."""
    short = [Path(name).name or name for name in names]
    return short if len(set(short)) == len(short) else [f"{name} ({i})" for i, name in enumerate(short, 1)]
