"""Which files hold the data, in folders that say so themselves and in those that do not."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from isotrope.errors import InputError, explained
from isotrope.paths import ABOUT_THE_DATA, find_files, note_left_out
from isotrope.storage import read_json
from isotrope.text.tables import READERS, kind_of

PLAIN_TEXT = ".txt", ".text", ".md", ".rst"
# A JSON file that describes data is smaller than this.
_DESCRIPTION_BYTES = 2**22


def is_data(path: Path) -> bool:
    return kind_of(path) in (*READERS, *PLAIN_TEXT, ".npy") and not ABOUT_THE_DATA.fullmatch(path.name)


def saved_splits(folder: Path) -> dict[str, list[Path]] | None:
    """Each split's files, if `datasets` wrote the folder or its card lists them. A lone one has no name."""
    saved = (folder / "dataset_dict.json").exists() or (
        (folder / "state.json").exists() and (folder / "dataset_info.json").exists()
    )
    if not saved and not _has_card(folder):
        return _cached_splits(folder)
    import datasets

    with explained(f"cannot read the data set in {folder}", Exception):
        if not saved:
            listed = datasets.load_dataset_builder(str(folder.resolve())).config.data_files
            return {str(split): list(map(Path, files)) for split, files in listed.items()}
        loaded = datasets.load_from_disk(str(folder), keep_in_memory=False)
    splits = loaded if isinstance(loaded, dict) else {"": loaded}
    return {name: [Path(file["filename"]) for file in each.cache_files] for name, each in splits.items()}


def _has_card(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and bool(re.match(rb"---\s((?!\n---).)*^configs:", card.read_bytes(), re.S | re.M))


def _cached_splits(folder: Path) -> dict[str, list[Path]] | None:
    """Of a folder in the cache of `datasets`."""
    if not (info := folder / "dataset_info.json").exists():
        return None
    files = sorted(folder.glob("*.arrow"))
    splits = {
        name: [file for file in files if re.search(rf"-{re.escape(name)}(-\d+-of-\d+)?$", file.stem)]
        for name in read_json(info).get("splits") or ()
    }
    return splits if any(splits.values()) else None


def data_files(names: Sequence[str], split: str, columns: Sequence[str]) -> list[Path]:
    with_splits = []

    def listed(folder: Path) -> list[Path] | None:
        if (splits := saved_splits(folder)) is None:
            return None
        with_splits.append(folder)
        if split not in splits and not ("" in splits and split in ("train", folder.name)):
            has = "it is a single one" if "" in splits else f"it has: {', '.join(splits)}"
            raise InputError(f"{folder} has no split '{split}'; {has}")
        return splits.get(split) or splits.get("", [])

    files = find_files(names, is_data, "text or token files", listed)
    if split != "train" and not with_splits:
        raise InputError(f"--split needs a data set with splits, and {', '.join(names)} names none")
    return without_descriptions(files, columns)


def without_descriptions(files: list[Path], columns: Sequence[str]) -> list[Path]:
    """A glob, ours or the shell's, also names the files that describe the data."""
    data = [file for file in files if not ABOUT_THE_DATA.fullmatch(file.name)]
    described = {file for file in data if _describes(file, columns)}
    # Where nothing else is left, reading them gives the data or the right error.
    if len(described) == len(data):
        return data or files
    note_left_out(sorted(described), f"with no '{columns[0]}' column")
    return [file for file in data if file not in described]


def _describes(path: Path, columns: Sequence[str]) -> bool:
    if path.suffix.lower() != ".json" or path.stat().st_size > _DESCRIPTION_BYTES:
        return False
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and not any(key.strip().lower() in columns for key in content)
