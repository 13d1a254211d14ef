"""Images or recordings from folders, tables or a streamed Hub data set."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from isotrope.errors import InputError, explained
from isotrope.fingerprints import fingerprint
from isotrope.media.item import COLUMNS, SUFFIXES, Item, from_file, is_media, item_of
from isotrope.paths import files_under, find_files, matching, note_left_out
from isotrope.storage import digest
from isotrope.text.documents import Documents
from isotrope.text.folders import data_files
from isotrope.text.tables import READERS, Row, kind_of, read_rows

SPLIT_FOLDERS = "train", "test", "val", "valid", "validation", "dev"
# Reading a million files, only to know them again, could take longer than the job.
HASHED_FILES = 1024


def _files(names: Sequence[str]) -> Iterator[Path]:
    for match in itertools.chain.from_iterable(map(matching, names)):
        yield from files_under(match) if match.is_dir() else [match]


def media_under(names: Sequence[str]) -> Iterator[Path]:
    return filter(is_media, _files(names))


def has_items(path: Path, columns: Sequence[str] = COLUMNS) -> bool:
    """Whether it is a table with a column of images or sounds, or of their paths."""
    with suppress(InputError):
        return kind_of(path) in READERS and any(read_rows(path, columns))
    return False


def cell_item(row: Row, columns: Sequence[str], name: str, folder: Path | None) -> Item | None:
    cells = (cell for column in columns if (cell := row.get(column)) is not None)
    cell = next((cell for cell in cells if not isinstance(cell, str) or cell.strip()), None)
    return None if cell is None else item_of(cell, name, folder)


class Items(Documents):
    """`reads` says which files of a folder are meant. Where there are none, its tables are."""

    def __init__(self, data: Sequence[str], column: str | None, split: str, reads: str) -> None:
        self.reads, self._has_splits = reads, False
        super().__init__(data, column, split, COLUMNS)

    def _is_item(self, path: Path) -> bool:
        return path.suffix.lower() in SUFFIXES[self.reads]

    def _find(self, names: list[str]) -> list[Path]:
        first = next(media_under(names), None)
        # Beside tables that can hold the items themselves, a picture is only a preview.
        packed = (file for file in _files(names) if kind_of(file) in (".parquet", ".arrow"))
        if first is None or any(has_items(file, self.columns) for file in packed):
            files = data_files(names, self.split, self.columns, f"{self.reads} or tables of them")
            if others := [file for file in files if kind_of(file) not in READERS]:
                raise InputError(f"the model reads {self.reads}, and {others[0]} holds none")
            return files
        files = find_files(names, self._is_item, self.reads, self._of_split)
        if not (own := list(filter(self._is_item, files))):
            raise InputError(f"the model reads {self.reads}, and {first} holds none")
        if self.split != "train" and not self._has_splits:
            raise InputError(f"{self.name} has no split '{self.split}'")
        note_left_out([file for file in files if not self._is_item(file)], f"as no {self.reads}")
        return own

    def _of_split(self, folder: Path) -> list[Path] | None:
        splits = {each.name.lower(): each for each in folder.iterdir() if each.name.lower() in SPLIT_FOLDERS}
        if self.split not in splits or len(splits) < 2:
            return None
        own, self._has_splits = splits.pop(self.split), True
        note_left_out(sorted(splits.values()), f"as not of the split {self.split}")
        return list(files_under(own))

    @property
    def short_name(self) -> str:
        if self.files and is_media(self.files[0]):
            return f"{len(self.files):,} {self.reads}"
        return super().short_name

    def identity(self) -> Any:
        if not self.files or not is_media(self.files[0]):
            return super().identity()
        files = [file for file in self.files if file.is_file()]
        sizes, sample = [file.stat().st_size for file in files], files[:: len(files) // HASHED_FILES + 1]
        return {"content": digest([sizes, fingerprint(sample, 2**30)])}

    @cached_property
    def _root(self) -> Path:
        """Names keep at least one folder, which is often a label."""
        folders = {file.absolute().parent for file in self.files}
        return Path(os.path.commonpath(folders)) if len(folders) > 1 else folders.pop().parent

    def _undecoded(self, stream: Any) -> Any:
        return stream.decode(False) if stream.features else stream

    def _read(self, path: Path, longest: int) -> Iterator[Any]:
        if is_media(path):
            yield from_file(path, self._root)
        else:
            yield from self._cells(read_rows(path, self.columns), path)

    def _cells(self, rows: Iterable[Row], source: object) -> Iterator[Any]:
        # A data set on the Hub has no say in which local files are read.
        folder = source.parent if isinstance(source, Path) else None
        for number, row in enumerate(rows if folder else map(self._fetched, rows), 1):
            if item := cell_item(row, self.columns, f"row {number} of {Path(str(source)).name}", folder):
                yield item

    def _fetched(self, row: Row) -> Row:
        """Data sets that are folders of files give the address of each."""
        from datasets.utils.file_utils import xopen

        for cell in (cell for column in self.columns if isinstance(cell := row.get(column), dict)):
            path = cell.get("path") or ""
            if cell.get("bytes") is None and path.split("::")[-1].startswith("hf://"):
                with explained(f"streaming {self.name} failed", Exception), xopen(path, "rb") as file:
                    cell["bytes"] = file.read()
        return row
