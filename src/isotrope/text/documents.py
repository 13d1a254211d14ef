"""Documents from local files or a streamed Hub data set."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from isotrope.errors import InputError, explained
from isotrope.fingerprints import fingerprint
from isotrope.paths import is_hub_id
from isotrope.storage import read_json
from isotrope.text.folders import data_files, is_data
from isotrope.text.pieces import CHARACTERS_PER_TOKEN, Document
from isotrope.text.shuffling import interleaved
from isotrope.text.tables import READERS, Row, is_table, kind_of, open_text, read_rows, with_column

SAMPLE = Path(__file__).parents[1] / "sample" / "text.jsonl.gz"
COLUMNS = ("text", "input_ids", "tokens", "messages")
# A file of plain text or of flat token ids is one document, or several of up to this many characters.
LONGEST_DOCUMENT = 2**22
# Reading a larger corpus whole, only to know it again, could take longer than the job.
HASHED_BYTES = 2**34
_OPEN_FILES = 32
RETRY_SECONDS = 5, 60


class Documents:
    def __init__(
        self,
        data: Sequence[str],
        column: str | None = None,
        split: str = "train",
        columns: Sequence[str] = COLUMNS,
    ) -> None:
        self.name = ", ".join(data)
        self.columns = (column.strip().lower(),) if column else tuple(columns)
        self.split = split
        self.on_hub = len(data) == 1 and is_hub_id(data[0]) and not is_data(Path(data[0]))
        names = [str(SAMPLE) if name == "sample" and not Path(name).exists() else name for name in data]
        self.files = [] if self.on_hub else self._find(names)
        self._all_tables = bool(column) and not any(kind_of(file) in READERS for file in self.files)

    def _find(self, names: list[str]) -> list[Path]:
        return data_files(names, self.split, self.columns)

    @property
    def short_name(self) -> str:
        """Without folder names, which can be private."""
        return self.name if self.on_hub else ", ".join(file.name for file in self.files[:5])

    def identity(self) -> Any:
        return self.name if self.on_hub else {"content": fingerprint(self.files, HASHED_BYTES)}

    def tokenizers(self) -> set[str]:
        """Those that made the data's token ids, where SAELens has recorded them."""
        folders = {folder for file in self.files for folder in file.absolute().parents[:2]}
        records = [path for folder in folders if (path := folder / "sae_lens.json").exists()]
        if self.on_hub:
            # Most data sets have no such file.
            with explained(f"cannot read {self.name}", Exception), suppress(EntryNotFoundError):
                repository = self.name.partition(":")[0]
                records = [Path(hf_hub_download(repository, "sae_lens.json", repo_type="dataset"))]
        return {str(name) for path in records if (name := read_json(path).get("tokenizer_name"))}

    def read[Part](
        self,
        rng: np.random.Generator,
        cut: Callable[[Document], Iterable[Part]],
        longest: int = LONGEST_DOCUMENT,
    ) -> Iterator[Part]:
        """One pass, with files in random order: what `cut` makes of each document."""

        def pieces(documents: Iterable[Document]) -> Iterator[Part]:
            return itertools.chain.from_iterable(map(cut, documents))

        if self.on_hub:
            return pieces(self._from_hub(int(rng.integers(2**31))))
        files = [self.files[i] for i in rng.permutation(len(self.files))]
        return interleaved((pieces(self._read(file, longest)) for file in files), _OPEN_FILES, rng)

    def in_order(self) -> Iterator[Document]:
        """Of a Hub data set. This opens one of its files at a time, where shuffling opens ten."""
        return self._from_hub(None)

    def _from_hub(self, seed: int | None) -> Iterator[Document]:
        return self._cells(with_column(self._stream(seed), self.columns, self.name), self.name)

    def _stream(self, seed: int | None) -> Iterator[Row]:
        import datasets

        name, _, subset = self.name.partition(":")
        with explained(f"'{self.name}' is no local file, and cannot be streamed from the Hub", Exception):
            stream = datasets.load_dataset(name, subset or None, split=self.split, streaming=True)
            stream = self._undecoded(stream)
        done, waits = 0, iter(RETRY_SECONDS)
        with explained(f"streaming {self.name} failed", Exception):
            while True:
                try:
                    # Reading again from the start is slow, but gives the same rows. `datasets` retries first.
                    rows = stream if seed is None else stream.shuffle(seed=seed, buffer_size=1)
                    for row in itertools.islice(rows, done, None):
                        done, waits = done + 1, iter(RETRY_SECONDS)
                        yield row
                    return
                except Exception:
                    # A stream that never gave a row is more likely wrong than cut off.
                    if not done or (wait := next(waits, None)) is None:
                        raise
                    time.sleep(wait)

    def _undecoded(self, stream: Any) -> Any:
        return stream

    def _read(self, path: Path, longest: int) -> Iterator[Document]:
        if kind_of(path) == ".npy":
            return _token_file(path, longest)
        if self._is_table(path):
            return self._cells(self._rows(path), path)
        return _text_file(path, longest)

    def _rows(self, path: Path) -> Iterator[Row]:
        return read_rows(path, self.columns)

    def _is_table(self, path: Path) -> bool:
        """A spreadsheet saved as text is one too, and its other columns are not to be trained on."""
        return (
            kind_of(path) in READERS
            or self._all_tables
            or is_table(path, self.columns, self.columns != COLUMNS)
        )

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
            return np.lib.format.open_memmap(path, mode="r")

    ids = mapped()
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
        raise InputError(f"{path} holds no token ids; give activations to --activations, not --data")
    step = longest // CHARACTERS_PER_TOKEN if ids.ndim == 1 else 64
    for start in range(0, len(ids), step):
        # Mapped anew each time, so that pages already read leave the process.
        yield from np.atleast_2d(np.array(mapped()[start : start + step]))
