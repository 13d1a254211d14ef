"""Rows of JSON Lines, JSON, CSV, Parquet, Arrow, spreadsheet and FASTA files."""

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
# Rows above the header that are as wide as it.
MOST_TITLE_ROWS = 3
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_UNREADABLE = OSError, EOFError, ValueError, RecursionError, csv.Error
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


def _json_rows(path: Path, wanted: Sequence[str]) -> Iterator[Any]:
    """JSON Lines, or one value. Both go by either suffix."""
    with open_text(path) as file:
        lines = ((number, line) for number, line in enumerate(_lines(file, path), 1) if line.strip())
        for number, line in lines:
            if line.lstrip().startswith("[") or line.strip() == "{":
                if path.stat().st_size > MAX_JSON_BYTES:
                    raise InputError(
                        f"{path} is one JSON value of over 1 GB, the limit; save it as JSON Lines"
                    )
                yield from _rows_of(json.loads(line + file.read()), wanted)
                return
            try:
                yield from _rows_of(json.loads(line), wanted)
            except json.JSONDecodeError as error:
                raise InputError(f"{path}, line {number}, is not valid JSON: {error.msg}") from None


def _rows_of(value: Any, wanted: Sequence[str]) -> Iterable[Any]:
    """An array holds rows. An object is one, unless it holds whole columns, as pandas saves them."""
    if isinstance(value, list):
        return value
    columns = isinstance(value, dict) and value and all(isinstance(each, dict) for each in value.values())
    if not columns or not any(_plain(name) in wanted for name in value):
        return [value]
    return ({name: cells.get(row) for name, cells in value.items()} for row in next(iter(value.values())))


def _names_one(cells: Iterable[str], wanted: Sequence[str]) -> bool:
    return not set(wanted).isdisjoint(map(_plain, cells))


def _csv_header(lines: Iterator[str], path: Path, wanted: Sequence[str]) -> tuple[list[str], str | None]:
    """The lines up to the first that names a wanted column, and that line's separator."""
    csv.field_size_limit(MAX_ROW)
    separators = ",;\t|" if kind_of(path) == ".csv" else "\t,;|"
    top = []
    for line in itertools.islice(lines, HEADER_WITHIN):
        top.append(line)
        for separator in separators:
            if _names_one(next(csv.reader([line], delimiter=separator), []), wanted):
                return top, separator
    return top, None


def is_table(path: Path, wanted: Sequence[str], asked_for: bool) -> bool:
    """Whether a text file opens as a table. Unless a column is `asked_for`, only tabs count."""
    with open_text(path) as file:
        top = [line for line in file.read(2**14).splitlines() if line.strip()][: MOST_TITLE_ROWS + 1]
    if asked_for and len(top) > 1 and all("\t" in line.strip() for line in top):
        return True
    rows = (line.split(separator) for line in top for separator in ("\t,;|" if asked_for else "\t"))
    return any(len(cells) > 1 and _names_one((cell.strip('"') for cell in cells), wanted) for cells in rows)


def _check_title(top: list[list[str]], path: Path, wanted: Sequence[str]) -> None:
    """The last row is taken for the header. If those above look like data, it may be data too."""
    *above, columns = (sum(bool(cell.strip()) for cell in cells) for cells in top)
    many = sum(cells >= max(columns - 1, min(columns, 2)) for cells in above) > MOST_TITLE_ROWS
    is_sure = {"text", "label"} <= set(map(_plain, top[-1]))
    if many or (above and above[-1] >= columns > 1 and not is_sure):
        name = next(cell for cell in top[-1] if _plain(cell) in wanted).strip()
        raise InputError(
            f"{path} seems to have no header: row {len(top)} has a cell '{name}', but the rows above it "
            "look like data; make the header the first row"
        )


def _named(header: list[str], rows: Iterable[list[str]]) -> Iterator[Row]:
    for cells in rows:
        if any(cell.strip() for cell in cells) and cells != header:
            yield dict(itertools.zip_longest(header, cells[: len(header)]))


def csv_rows(path: Path, wanted: Sequence[str], trusts_header: bool = False) -> Iterator[Row]:
    with open_text(path, newline="") as file:
        lines = _lines(file, path)
        top, separator = _csv_header(lines, path, wanted)
        if separator is None:
            if first := next(filter(str.strip, top), None):
                raise _no_column(path, wanted, [first.strip()[:200]])
            return
        rows = [next(csv.reader([line], delimiter=separator), []) for line in top]
        if not trusts_header:
            _check_title(rows, path, wanted)
        header = rows[-1]
        # People write "a, b" by hand, and then the header shows it.
        spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        if separator == "\t" and len(header) > 1:
            lines = _with_stray_quotes_escaped(lines, len(header))
        reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced)
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"more cells than the header has; quote text that holds '{separator}'")
                yield from _named(header, [cells])
        except csv.Error as error:
            raise InputError(f"{path}, line {len(top) + reader.line_num}: {error}") from None


def _spreadsheet_rows(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    """Of the one sheet that has a wanted column."""
    from python_calamine import CalamineError, CalamineWorkbook

    def text(cell: Any) -> str:
        return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)

    with explained(f"cannot read {path}", OSError, CalamineError):
        book = CalamineWorkbook.from_path(path)
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python()
            for name in book.sheet_names
        }
    headers = {
        name: next(
            (i for i, row in enumerate(rows[:HEADER_WITHIN]) if _names_one(map(text, row), wanted)), None
        )
        for name, rows in sheets.items()
    }
    if not (found := {name: row for name, row in headers.items() if row is not None}):
        raise _no_column(
            path, wanted, (text(cell) for rows in sheets.values() for row in rows[:1] for cell in row)
        )
    if len(found) > 1:
        raise InputError(
            f"{path} has a '{wanted[0]}' column on several sheets ({', '.join(found)}); keep one"
        )
    ((name, header),) = found.items()
    rows = [list(map(text, row)) for row in sheets[name]]
    _check_title(rows[: header + 1], path, wanted)
    return _named(rows[header], rows[header + 1 :])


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
        # Arrow has two formats under one suffix.
        if not file.read(8).startswith(b"ARROW1"):
            file.seek(0)
            batches = ipc.open_stream(file)
        else:
            table = ipc.open_file(file)
            batches = map(table.get_batch, range(table.num_record_batches))
        for batch in batches:
            yield from batch.to_pylist()


def _fasta_rows(path: Path, _wanted: Sequence[str]) -> Iterator[Row]:
    """Without the gaps of an alignment or a closing asterisk."""
    with open_text(path) as file:
        lines = (line for line in _lines(file, path) if line.strip() and not line.startswith((";", "#")))
        groups = itertools.groupby(lines, lambda line: line.lstrip().startswith(">"))
        for number, (is_header, group) in enumerate(groups):
            if not number and not is_header:
                raise InputError(f"{path} is no FASTA file: its first line should begin with >")
            if not is_header:
                yield {"text": re.sub(r"[^A-Z]", "", "".join(group).upper())}


READERS: dict[str, Callable[[Path, Sequence[str]], Iterator[Any]]] = {
    ".jsonl": _json_rows,
    ".jsonlines": _json_rows,
    ".ndjson": _json_rows,
    ".json": _json_rows,
    ".csv": csv_rows,
    ".tsv": csv_rows,
    ".parquet": _parquet_rows,
    ".pq": _parquet_rows,
    ".arrow": _arrow_rows,
    ".feather": _arrow_rows,
    ".ipc": _arrow_rows,
    ".xlsx": _spreadsheet_rows,
    ".xls": _spreadsheet_rows,
    ".ods": _spreadsheet_rows,
    ".fasta": _fasta_rows,
    ".fa": _fasta_rows,
    ".faa": _fasta_rows,
    ".fas": _fasta_rows,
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
    """A file of any other kind is read as text with separators."""
    return with_column(READERS.get(kind_of(path), csv_rows)(path, wanted), wanted, path)
