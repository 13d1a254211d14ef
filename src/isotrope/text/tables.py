"""Rows of JSON Lines, JSON, CSV, Parquet and Arrow files, streamed."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any

import pyarrow

from isotrope.errors import InputError, explained

Row = dict[str, Any]
# Characters in one row or cell. A long novel has 3 million.
MAX_ROW = 2**27
MAX_JSON_BYTES = 2**30
HEADER_WITHIN = 50
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_UNREADABLE = OSError, EOFError, ValueError, csv.Error
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}


def kind_of(path: Path) -> str:
    """The file's suffix, under any compression."""
    return (Path(path.stem) if path.suffix.lower() in _CODECS else path).suffix.lower()


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[IO[str]]:
    if path.suffix.lower() in (".zip", ".tar", ".tgz", ".xz", ".7z") or kind_of(path) == ".tar":
        raise InputError(f"{path} is an archive; unpack it first")
    # Arrow's streams notice a file that was cut short, which zstandard's do not.
    with (
        explained(f"cannot read {path}", *_UNREADABLE),
        pyarrow.input_stream(path, _CODECS.get(path.suffix.lower())) as raw,
    ):
        try:
            yield TextIOWrapper(raw, "utf-8-sig", newline=newline)
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    while line := file.readline(MAX_ROW):
        if len(line) == MAX_ROW:
            raise InputError(f"{path} has a line of over {MAX_ROW:,} characters, the limit")
        yield line


def _json_rows(path: Path, _wanted: Sequence[str]) -> Iterator[Any]:
    """JSON Lines, or one array. Both go by either suffix."""
    with open_text(path) as file:
        lines = ((number, line) for number, line in enumerate(_lines(file, path), 1) if line.strip())
        for number, line in lines:
            if line.lstrip().startswith("["):
                if path.stat().st_size > MAX_JSON_BYTES:
                    raise InputError(f"{path} is a JSON array of over 1 GB, the limit; save it as JSON Lines")
                yield from json.loads(line + file.read())
                return
            try:
                yield json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(f"{path}, line {number}, is not valid JSON: {error.msg}") from None


def _csv_rows(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    """The header is the first line that names a wanted column. That settles the separator too."""
    csv.field_size_limit(MAX_ROW)
    separators = "\t,;|" if kind_of(path) == ".tsv" else ",;\t|"
    with open_text(path, newline="") as file:
        lines = _lines(file, path)
        top: list[str] = []
        for line in itertools.islice(lines, HEADER_WITHIN):
            top.append(line.strip())
            splits = ((each, next(csv.reader([line], delimiter=each), [])) for each in separators)
            if found := next((split for split in splits if set(map(_plain, split[1])) & set(wanted)), None):
                break
        else:
            if any(top):
                raise _no_column(path, wanted, [next(filter(None, top))[:200]])
            return
        separator, header = found
        # People write "a, b" by hand, and then the header shows it.
        spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        if separator == "\t" and len(header) > 1:
            lines = _with_stray_quotes_escaped(lines, len(header))
        reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced)
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"more cells than the header has; quote text that holds '{separator}'")
                if any(cell.strip() for cell in cells) and cells != header:
                    yield dict(itertools.zip_longest(header, cells[: len(header)]))
        except csv.Error as error:
            raise InputError(f"{path}, line {len(top) + reader.line_num}: {error}") from None


def _with_stray_quotes_escaped(lines: Iterator[str], columns: int) -> Iterator[str]:
    """Many tab-separated files quote nothing, and there a text that opens with a quote would swallow rows.

    Such a file shows itself by having one row on every line.
    """
    head = list(itertools.islice(lines, 10_000))
    row_per_line = all(line.count("\t") == columns - 1 for line in head if line.strip())
    for line in itertools.chain(head, lines):
        cells = line.rstrip("\r\n").split("\t")
        if row_per_line and len(cells) == columns:
            line = "\t".join(
                cell if _QUOTED.fullmatch(cell) else '"' + cell.replace('"', '""') + '"' for cell in cells
            )
        yield line


def _parquet_rows(path: Path, _wanted: Sequence[str]) -> Iterator[Row]:
    from pyarrow import parquet

    with explained(f"cannot read {path}", *_UNREADABLE), parquet.ParquetFile(path, buffer_size=2**20) as file:
        for batch in file.iter_batches(batch_size=256):
            yield from batch.to_pylist()


def _arrow_rows(path: Path, _wanted: Sequence[str]) -> Iterator[Row]:
    from pyarrow import ipc

    with explained(f"cannot read {path}", *_UNREADABLE), path.open("rb") as file:
        for batch in ipc.open_stream(file):
            yield from batch.to_pylist()


READERS: dict[str, Callable[[Path, Sequence[str]], Iterator[Any]]] = {
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".json": _json_rows,
    ".csv": _csv_rows,
    ".tsv": _csv_rows,
    ".parquet": _parquet_rows,
    ".arrow": _arrow_rows,
}


def _plain(column: str) -> str:
    return column.strip().lower()


def _no_column(source: object, wanted: Sequence[str], columns: Iterable[str]) -> InputError:
    return InputError(f"{source} has no '{wanted[0]}' column; it has: {', '.join(columns)}")


def with_column(rows: Iterable[Any], wanted: Sequence[str], source: object) -> Iterator[Row]:
    """Rows with lower-case column names, each holding at least one of the `wanted` columns."""
    for row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{source} has a row that is not an object with named columns")
        plain = {_plain(column): value for column, value in row.items()}
        if any(column in plain for column in wanted):
            yield plain
        elif row:
            raise _no_column(source, wanted, row)


def read_rows(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    if kind_of(path) not in READERS:
        raise InputError(f"{path} is not a table; its name should end in one of {', '.join(READERS)}")
    return with_column(READERS[kind_of(path)](path, wanted), wanted, path)
