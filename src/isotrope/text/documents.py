"""Documents from local files or a streamed Hub data set."""

import itertools
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from isotrope.errors import InputError, explained
from isotrope.paths import find_files, is_hub_id
from isotrope.storage import fingerprint
from isotrope.text.shuffling import interleaved
from isotrope.text.tables import READERS, Row, kind_of, open_text, read_rows, with_column

# Text, token ids, or a chat's messages.
Document = str | np.ndarray | list[dict[str, Any]]

SAMPLE = Path(__file__).parents[1] / "sample" / "text.jsonl.gz"
COLUMNS = ("text", "input_ids", "tokens", "messages")
_PLAIN_TEXT = (".txt", ".text", ".md", ".rst")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)(\..*)?|(dataset_\w+|state|sae_lens)\.json", re.IGNORECASE)
_OPEN_FILES = 32
RETRY_SECONDS = 5, 60


def _is_data(path: Path) -> bool:
    return kind_of(path) in (*READERS, *_PLAIN_TEXT, ".npy") and not _ABOUT_THE_DATA.fullmatch(path.name)


class Documents:
    def __init__(self, data: Sequence[str], column: str | None = None, split: str = "train") -> None:
        self.name = ", ".join(data)
        self.columns = (column.strip().lower(),) if column else COLUMNS
        self.split = split
        self.on_hub = len(data) == 1 and is_hub_id(data[0]) and not _is_data(Path(data[0]))
        self.files: list[Path] = []
        if not self.on_hub:
            if split != "train":
                raise InputError(f"--split applies to Hub data sets, and {self.name} is local")
            names = (str(SAMPLE) if name == "sample" and not Path(name).exists() else name for name in data)
            self.files = find_files(names, _is_data, "text or token files")

    def identity(self) -> Any:
        return self.name if self.on_hub else {"content": fingerprint(self.files)}

    def read(self, rng: np.random.Generator, longest: int) -> Iterator[Document]:
        """One pass, with files in random order. Documents over `longest` characters come in pieces."""
        if self.on_hub:
            documents = self._cells(with_column(self._stream(rng), self.columns, self.name), self.name)
            return _in_pieces(documents, longest)
        files = [self.files[i] for i in rng.permutation(len(self.files))]
        return interleaved(
            (_in_pieces(self._read(file, longest), longest) for file in files), _OPEN_FILES, rng
        )

    def _stream(self, rng: np.random.Generator) -> Iterator[Row]:
        import datasets

        name, _, subset = self.name.partition(":")
        with explained(f"'{self.name}' is no local file, and cannot be streamed from the Hub", Exception):
            stream = datasets.load_dataset(name, subset or None, split=self.split, streaming=True)
        seed, done, waits = int(rng.integers(2**31)), 0, iter(RETRY_SECONDS)
        with explained(f"streaming {self.name} failed", Exception):
            while True:
                try:
                    # Reading again from the start is slow, but gives the same rows. `datasets` retries first.
                    for row in itertools.islice(stream.shuffle(seed=seed, buffer_size=1), done, None):
                        done, waits = done + 1, iter(RETRY_SECONDS)
                        yield row
                    return
                except Exception:
                    # A stream that never gave a row is more likely wrong than cut off.
                    if not done or (wait := next(waits, None)) is None:
                        raise
                    time.sleep(wait)

    def _read(self, path: Path, longest: int) -> Iterator[Document]:
        if kind_of(path) in READERS:
            return self._cells(read_rows(path, self.columns), path)
        return _token_file(path, longest) if kind_of(path) == ".npy" else _text_file(path, longest)

    def _cells(self, rows: Iterable[Row], source: object) -> Iterator[Document]:
        for row in rows:
            column = next((each for each in self.columns if row.get(each) is not None), "")
            match row.get(column):
                case None | []:
                    pass
                case str(text) if column not in COLUMNS[1:]:
                    yield text
                case [int(), *_] as ids if set(map(type, ids)) == {int}:
                    yield np.array(ids)
                case [{"role": _}, *_] as messages:
                    yield list(messages)
                case _:
                    raise InputError(
                        f"column '{column}' of {source} holds neither text, token ids nor messages"
                    )


def _text_file(path: Path, longest: int) -> Iterator[str]:
    with open_text(path) as file:
        while text := file.read(longest * 3 // 4):
            if "\0" in text:
                raise InputError(f"{path} is not UTF-8 text, and no other known format")
            yield text + file.readline(longest // 4)


def _token_file(path: Path, longest: int) -> Iterator[np.ndarray]:
    def mapped() -> np.ndarray:
        with explained(f"cannot read {path}", OSError, ValueError, EOFError):
            return np.load(path, mmap_mode="r")

    ids = mapped()
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
        raise InputError(f"{path} holds no token ids; give activations to --activations, not --data")
    step = longest // 4 if ids.ndim == 1 else 64
    for start in range(0, len(ids), step):
        # Mapped anew each time, so that pages already read leave the process.
        yield from np.atleast_2d(np.array(mapped()[start : start + step]))


def _in_pieces(documents: Iterable[Document], longest: int) -> Iterator[Document]:
    """One book must not fill the shuffle buffer."""
    for document in documents:
        if isinstance(document, list):
            yield document
            continue
        start, most = 0, longest if isinstance(document, str) else longest // 4
        while start < len(document):
            stop = start + most
            if isinstance(document, str) and stop < len(document):
                gap = document.rfind(" ", start + most // 2, stop)
                stop = gap if gap > 0 else stop
            piece = document[start:stop]
            if not (isinstance(piece, str) and piece.isspace()):
                yield piece
            start = stop
