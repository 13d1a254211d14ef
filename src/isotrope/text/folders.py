"""Which files hold the data, in folders that say so themselves and in those that do not."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import DatasetCard

from isotrope.errors import InputError, explained
from isotrope.paths import ABOUT_THE_DATA, files_under, find_files, matching, note_left_out
from isotrope.storage import read_json
from isotrope.text.tables import READERS, kind_of

PLAIN_TEXT = ".txt", ".text", ".md", ".rst"
# A JSON file that describes data is smaller than this.
_DESCRIPTION_BYTES = 2**22
Splits = dict[str, list[Path]]


def is_data(path: Path) -> bool:
    return kind_of(path) in (*READERS, *PLAIN_TEXT, ".npy") and not ABOUT_THE_DATA.fullmatch(path.name)


def saved_splits(folder: Path) -> Splits | None:
    """Each split's files, if `datasets` wrote the folder or its card lists them. A lone one has no name."""
    is_one = (folder / "state.json").exists() and (folder / "dataset_info.json").exists()
    if not is_one and not (folder / "dataset_dict.json").exists():
        return _card_splits(folder) or _cached_splits(folder)
    import datasets

    with explained(f"cannot read the data set in {folder}", Exception):
        loaded = datasets.load_from_disk(str(folder), keep_in_memory=False)
    splits = loaded if isinstance(loaded, dict) else {"": loaded}
    return {name: [Path(file["filename"]) for file in each.cache_files] for name, each in splits.items()}


def _card_splits(folder: Path) -> Splits | None:
    card = folder / "README.md"
    if not card.is_file() or not re.match(rb"---\s((?!\n---).)*^configs:", card.read_bytes(), re.S | re.M):
        return None
    with explained(f"cannot read {card}", Exception):
        configs = DatasetCard.load(card).data["configs"]
        chosen = [
            each for each in configs if each.get("default") or each["config_name"] == "default"
        ] or configs
        if len(chosen) > 1:
            names = ", ".join(each["config_name"] for each in configs)
            raise InputError(f"{folder} holds several configurations ({names}); name the files of one")
        entries = _listed(chosen[0].get("data_files") or [])
        entries = [each if isinstance(each, dict) else {"split": "train", "path": each} for each in entries]
        splits: Splits = {}
        for entry in entries:
            for pattern in _listed(entry["path"]):
                for match in matching(pattern, folder / chosen[0].get("data_dir", "")):
                    splits.setdefault(entry["split"], []).extend(
                        files_under(match) if match.is_dir() else [match]
                    )
    return splits or None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _cached_splits(folder: Path) -> Splits | None:
    """Of a folder in the cache of `datasets`."""
    if not (info := folder / "dataset_info.json").exists():
        return None
    files = sorted(folder.glob("*.arrow"))
    splits = {
        name: [file for file in files if re.search(rf"-{re.escape(name)}(-\d+-of-\d+)?$", file.stem)]
        for name in read_json(info).get("splits") or ()
    }
    return splits if any(splits.values()) else None


def _split_by_name(file: Path) -> str | None:
    """As the Hub and `save_to_disk` name their shards."""
    if (file.parent.parent / "dataset_dict.json").exists():
        return file.parent.name
    match = re.match(r"(train|test|validation)-\d+-of-\d+", file.name)
    return match and match[1]


def data_files(
    names: Sequence[str], split: str, columns: Sequence[str], kind: str = "text or token files"
) -> list[Path]:
    with_splits = []

    def listed(folder: Path) -> list[Path] | None:
        if (splits := saved_splits(folder)) is None or "" in splits:
            return splits and splits[""]  # type: ignore[return-value]
        if split not in splits:
            raise InputError(f"{folder} has no split '{split}'; it has: {', '.join(splits)}")
        with_splits.append(folder)
        return splits[split]

    files = find_files(names, is_data, kind, listed)
    # A glob, ours or the shell's, that takes in a card stands for that card's folder.
    if len(files) > 1 and (card := next((file for file in files if file.name == "README.md"), None)):
        files = listed(card.parent) or files
    files = without_descriptions(files, columns)
    named = {file: _split_by_name(file) for file in files}
    if split in named.values() and not with_splits:
        note_left_out(
            [file for file in files if named[file] not in (split, None)], f"as not of the split {split}"
        )
        return [file for file in files if named[file] in (split, None)]
    if split != "train" and not with_splits:
        raise InputError(f"{', '.join(names)} has no split '{split}'")
    return files


def without_descriptions(files: list[Path], columns: Sequence[str]) -> list[Path]:
    data = [file for file in files if not ABOUT_THE_DATA.fullmatch(file.name)]
    described = {file for file in data if _describes(file, columns)}
    # Where nothing else is left, reading them gives the data or the right error.
    if len(described) == len(data):
        return data or files
    note_left_out(sorted(file for file in described if file.name != "state.json"), "as describing the data")
    return [file for file in data if file not in described]


def _describes(path: Path, columns: Sequence[str]) -> bool:
    if path.is_file() and path.stem.lower() == "metadata":
        return True
    if path.suffix.lower() != ".json" or path.stat().st_size > _DESCRIPTION_BYTES:
        return False
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and not any(key.strip().lower() in columns for key in content)
