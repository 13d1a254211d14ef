import gzip
import json

import datasets
import numpy as np
import pyarrow
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from tiny import write_rows

from isotrope import InputError
from isotrope.text import tables
from isotrope.text.documents import Documents
from isotrope.text.pieces import in_pieces, whole
from isotrope.text.shuffling import shuffled

TEXTS = ["one, two", 'say "hi"; go', "naïve"]
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
SAVED = {
    "a.jsonl": LINES,
    "a.JSONL.gz": gzip.compress(LINES),
    "a.jsonl.zst": zstandard.compress(LINES),
    "windows.jsonl": b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n").replace(b'"text"', b'"Text"'),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=1).encode(),
    "a.csv": 'text\n"one, two"\n"say ""hi""; go"\nnaïve\n'.encode(),
    "excel.csv": '\ufeffTitle;\r\nId;Text \r\n1;one, two\r\n;\r\n2;"say ""hi""; go"\r\n3;naïve'.encode(),
    "a.tsv": 'id\ttext\n1\tone, two\n2\tsay "hi"; go\n3\tnaïve\n'.encode(),
}


def read(*names, **options):
    documents = Documents([str(name) for name in names], **options)
    return list(documents.read(np.random.default_rng(0), lambda document: [document], longest=1000))


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path / name) == TEXTS


def test_folders_globs_and_columns(tmp_path):
    parquet.write_table(pyarrow.table({"body": TEXTS}), tmp_path / "a.parquet")
    datasets.Dataset.from_dict({"body": ["saved"]}).save_to_disk(tmp_path / "saved")
    (tmp_path / "b.txt").write_text("plain")
    (tmp_path / "README.md").write_text("about")
    assert sorted(read(tmp_path, column="Body")) == sorted([*TEXTS, "plain", "saved"])
    assert read(tmp_path / "*.txt") == ["plain"]


def test_token_files(tmp_path):
    np.save(tmp_path / "flat.npy", np.arange(600, dtype=np.uint16))
    assert np.concatenate(read(tmp_path / "flat.npy")).tolist() == list(range(600))
    assert read(write_rows(tmp_path / "a.jsonl", [{"input_ids": [4, 5]}]))[0].tolist() == [4, 5]


def test_hub_stream(tmp_path, monkeypatch):
    write_rows(tmp_path / "test.jsonl", [{"text": text} for text in TEXTS])
    real, calls = datasets.load_dataset, []

    def stand_in(name, subset, **options):
        calls.append((name, subset, options["streaming"]))
        return real(str(tmp_path), **options)

    monkeypatch.setattr(datasets, "load_dataset", stand_in)
    assert sorted(read("owner/set:en", split="test")) == sorted(TEXTS)
    assert calls == [("owner/set", "en", True)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"body": "x"}\n', "no 'text' column; it has: body"),
        ("a.csv", b"id,body\n1,x\n", "no 'text' column"),
        ("a.jsonl", b'{"text": "x"}\n{oops\n', "line 2"),
        ("a.csv", b"text\none, two\n", "more cells than the header"),
        ("a.txt", "naïve".encode("utf-16"), "not UTF-8"),
        # The content is part of the test's id, which must be the same in every worker.
        ("a.jsonl.gz", gzip.compress(LINES, mtime=0)[:-12], "cannot read"),
        ("a.txt.zst", zstandard.compress(LINES)[:-12], "cannot read"),
        ("a.zip", b"PK", "unpack it"),
        ("a.jsonl", b'{"input_ids": [1, null]}', "neither text"),
        ("a.parquet", b"PAR1", "cannot read"),
        ("a.jsonl", b'{"text": 3}\n', "neither text"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_line_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROW", 100)
    with pytest.raises(InputError, match="the limit"):
        read(write_rows(tmp_path / "a.jsonl", [{"text": "x" * 200}]))


def test_long_documents_come_whole_in_pieces():
    text = " ".join(map(str, range(3000)))
    pieces = [piece.content for piece in in_pieces(whole(text), 1000)]
    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= 1000


@given(st.integers(0, 300), st.integers(1, 50))
def test_shuffling_loses_nothing_and_holds_little(count, capacity):
    taken = []
    out = []
    for item in shuffled(
        (taken.append(i) or i for i in range(count)), capacity, lambda _: 1, np.random.default_rng(0)
    ):
        out.append(item)
        assert len(taken) - len(out) <= capacity
    assert sorted(out) == list(range(count))


def test_stray_quotes_in_an_unquoted_tsv_stay_text(tmp_path):
    texts = ['"Open', '"Jaws" is great', 'closed"']
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert read(tmp_path / "a.tsv") == texts
    (tmp_path / "b.tsv").write_text('id\ttext\n1\t"two\nlines"\n')
    assert read(tmp_path / "b.tsv") == ["two\nlines"]
