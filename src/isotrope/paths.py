"""Files, folders and globs as users name them."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from isotrope.errors import InputError, explained

# Files that lie beside data and describe it, and what `datasets` caches there.
ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e)(\.(md|txt|rst))?|(dataset_(dict|infos?)|sae_lens)\.json|cache-[0-9a-f]{16}\w*\.arrow",
    re.IGNORECASE,
)


def expanded(name: str | os.PathLike[str]) -> Path:
    with explained(f"cannot find {name}", RuntimeError):
        return Path(name).expanduser()


def matching(name: str, start: Path = Path()) -> list[Path]:
    """What a path or a glob names. Folders that exist are never read as patterns, whatever their names."""
    path = start / expanded(name)
    root = next(each for each in (path, *path.parents) if os.path.exists(each))
    if root == path:
        return [path]
    return sorted(
        root / each for each in glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    )


def files_under(
    folder: Path, listed: Callable[[Path], list[Path] | None] = lambda _: None, above: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """Visible files in a fixed order, through links too. `listed` may say which files a folder stands for."""
    if folder.resolve() in above:
        return
    if (files := listed(folder)) is not None:
        yield from files
        return
    with explained(f"cannot read {folder}", OSError):
        children = sorted(child for child in folder.iterdir() if not child.name.startswith("."))
    for child in children:
        yield from files_under(child, listed, (*above, folder.resolve())) if child.is_dir() else [child]


def find_files(
    names: Iterable[str],
    readable: Callable[[Path], bool],
    kind: str,
    listed: Callable[[Path], list[Path] | None] = lambda _: None,
) -> list[Path]:
    """The named files, each once. From a folder, only those that are `readable`; the others are named."""
    files: list[Path] = []
    for name in names:
        if not (matches := matching(name)):
            raise InputError(f"no such file or folder: {name}")
        left_out: list[Path] = []
        for match in matches:
            for file in files_under(match, listed) if match.is_dir() else [match]:
                (files if file == match or readable(file) else left_out).append(file)
        if not files:
            others = f", only {some_of(left_out)}" if left_out else ""
            raise InputError(f"{name} holds no {kind}{others}")
        note_left_out([file for file in left_out if not ABOUT_THE_DATA.fullmatch(file.name)], f"as no {kind}")
    # A link leads to a file that may also be there under its own name.
    distinct = {file.parent.resolve() / file.name: file for file in files}
    return list(distinct.values())


def note_left_out(files: Sequence[Path], why: str) -> None:
    if files:
        _note_once(f"Left out of {files[0].parent}, {why}: {some_of(files)}.")


@cache
def _note_once(message: str) -> None:
    """A job looks its files up more than once."""
    from isotrope.progress import note

    note(message)


def some_of(files: Sequence[Path]) -> str:
    return ", ".join(file.name for file in files[:5]) + f" and {len(files) - 5:,} more" * (len(files) > 5)


def whereabouts(folder: str | None, start: Path) -> list[str]:
    """A local folder's absolute path, and the way there from `start`, which holds if both are moved."""
    if not folder or not Path(folder).is_absolute():
        return []
    try:
        return [folder, os.path.relpath(folder, start.resolve())]
    except ValueError:  # another drive
        return [folder]


def found_again(whereabouts: Iterable[str], start: Path) -> str | None:
    return next((str((start / each).resolve()) for each in whereabouts if matching(each, start)), None)


def is_hub_id(name: str) -> bool:
    """Whether a name that is no local path could be an `owner/name` on the Hub."""
    shaped = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w./-]+)?", name)
    return bool(shaped) and not Path(name).exists()


def short_names(names: list[str]) -> list[str]:
    """Without the folders above them, which whoever is sent the result need not see."""
    short = [Path(name).name or name for name in names]
    return short if len(set(short)) == len(short) else [f"{name} ({i})" for i, name in enumerate(short, 1)]


def cache_folder() -> Path:
    """Where the home is read-only, one that lasts as long as the process."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "isotrope"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(_temporary_folder().name)


@cache
def _temporary_folder() -> TemporaryDirectory:
    return TemporaryDirectory(prefix="isotrope-")


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())
