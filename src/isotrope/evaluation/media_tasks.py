"""Which files make up a task of images or sounds."""

from pathlib import Path

from isotrope.media.item import is_media
from isotrope.media.items import SPLIT_FOLDERS, has_items
from isotrope.paths import files_under


def media_files_of(task: Path) -> list[tuple[Path, str]]:
    """A folder's tables of labels, or else its items. Each comes with its split, if folders name those."""
    files = list(files_under(task))
    files = list(filter(has_items, files)) or list(filter(is_media, files))
    tops = [file.relative_to(task).parts[0].lower() for file in files]
    # Beside other folders, one called train is a class.
    has_splits = set(tops) <= set(SPLIT_FOLDERS)
    return [(file, top if has_splits else "") for file, top in zip(files, tops, strict=True)]


def media_tasks_in(folder: Path) -> list[Path] | None:
    """Each table is a task of its own, unless they are the splits of one."""
    if not (files := media_files_of(folder)):
        return None
    first, split = files[0]
    return [folder] if split or is_media(first) else [file for file, _ in files]
