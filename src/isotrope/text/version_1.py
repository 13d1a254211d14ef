"""Text as format version 1 read it, so that a job begun then goes on with the same data."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from isotrope.errors import InputError
from isotrope.paths import matching
from isotrope.text.contexts import Contexts
from isotrope.text.documents import Documents
from isotrope.text.folders import PLAIN_TEXT
from isotrope.text.pieces import Document, Piece, first, in_pieces, total_size, whole
from isotrope.text.tables import Row, csv_rows, kind_of, with_column
from isotrope.text.vocabulary import Vocabulary

_KINDS = ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".npy", *PLAIN_TEXT


class DocumentsV1(Documents):
    """A folder is all the files in it, whatever its metadata says, and a text file is never a table."""

    def _find(self, names: list[str]) -> list[Path]:
        files: list[Path] = []
        for name in names:
            if not (matches := matching(name)):
                raise InputError(f"no such file or folder: {name}")
            for match in matches:
                inside = (file for file in sorted(match.rglob("*")) if _is_data(file, match))
                files += inside if match.is_dir() else [match]
        return list(dict.fromkeys(files))

    def _rows(self, path: Path) -> Iterator[Row]:
        if kind_of(path) in (".csv", ".tsv"):
            return with_column(csv_rows(path, self.columns, trusts_header=True), self.columns, path)
        return super()._rows(path)

    def _is_table(self, path: Path) -> bool:
        return kind_of(path) not in PLAIN_TEXT and kind_of(path) in _KINDS


def _is_data(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
    described = re.fullmatch(
        r"(readme|licen[sc]e)(\..*)?|(dataset_\w+|state|sae_lens)\.json", file.name.lower()
    )
    return file.is_file() and kind_of(file) in _KINDS and not hidden and not described


class ContextsV1(Contexts):
    """Each piece counts as a document, and the first ones in the job's own order are held out."""

    buffered_tokens = 2**18

    def _set_aside(self, wanted: int) -> list[Piece]:
        sample = list(first(self._shuffled(self._parts, self.seed, epoch=0), 10 * wanted))
        return list(first(sample, total_size(sample) // 10))

    def training_documents(self) -> None:
        return None

    def _pieces(self, parts: Callable[[Piece], list[Piece]], rng: np.random.Generator) -> Iterator[Piece]:
        def cut(document: Document) -> Iterator[Piece]:
            return (whole(piece.content) for piece in in_pieces(Piece(document, 0, 0), self._longest))

        return self.documents.read(rng, cut, self._longest)


class VocabularyV1(Vocabulary):
    """BOS and EOS are left out even where they mark turns, and conversations are packed like any text."""

    def _special_tokens(self, config: Any) -> tuple[int, list[int]]:
        named = (getattr(self.tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad"))
        special = [each for each in named if each is not None]
        return special[0], special

    def stands_alone(self, document: Document) -> bool:
        return False
