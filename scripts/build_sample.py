"""Rebuild the bundled text and tasks from Debian 12 packages.

    pip install rdata && python scripts/build_sample.py

Needs apt-get and dpkg-deb. It installs nothing.
"""

import gzip
import json
import random
import re
import subprocess
import tempfile
import zlib
from pathlib import Path

import rdata

PACKAGES = (
    "r-cran-janeaustenr jargon-text dict-devil python3.11-doc libpython3.11-stdlib golang-1.19-src rust-src"
)
OUT = Path(__file__).parents[1] / "src/isotrope/sample"
NOVELS = {
    "emma": "Emma",
    "prideprejudice": "Pride and Prejudice",
    "sensesensibility": "Sense and Sensibility",
}
random.seed(0)


def novels(root):
    """R keeps a package's data as zlib blocks, with an index beside them."""
    folder = root / "usr/lib/R/site-library/janeaustenr/data"
    blocks = (folder / "Rdata.rdb").read_bytes()
    for name, (start, size) in rdata.read_rds(folder / "Rdata.rdx")["variables"].items():
        parsed = rdata.parser.parse_data(zlib.decompress(blocks[start + 4 : start + size]), extension=".rds")
        yield str(name), unwrapped("\n".join(rdata.conversion.convert(parsed, default_encoding="utf-8")))


def unwrapped(text):
    return [" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text) if paragraph.strip()]


def files(folder, *patterns):
    """Files with a copyright line of their own may be under another licence."""
    for path in sorted(
        path
        for pattern in patterns
        for path in folder.glob(pattern)
        if path.is_file() and not path.is_symlink()
    ):
        text = re.sub(r"\A// Copyright \d+ The Go Authors.*?\n\n", "", path.read_text(), flags=re.DOTALL)
        if (
            not re.search(r"copyright|licen[sc]e|do not edit", text, re.IGNORECASE)
            and "_test" not in path.name
        ):
            yield from text.split("\n\n")


def passages(paragraphs):
    """Runs of paragraphs of about 2,000 characters, shuffled."""
    runs = [""]
    for paragraph in paragraphs:
        runs[-1] += paragraph + "\n\n"
        if len(runs[-1]) > 1500:
            runs.append("")
    runs = [run.strip("\n") for run in runs if 1500 < len(run) < 4000 and not re.search(r"\w@\w+\.\w", run)]
    return random.sample(runs, len(runs))


def take(runs, characters):
    while characters > 0 and runs:
        characters -= len(runs[-1].encode())
        yield runs.pop()


def excerpt(text):
    return text[:220].rsplit(" ", 1)[0].strip()


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in random.sample(rows, len(rows)))
    path.write_bytes(gzip.compress(lines.encode(), mtime=0))


def build(root):
    books = dict(novels(root))
    go, rust = root / "usr/share/go-1.19/src", root / "usr/src/rustc-1.63.0"
    python_docs = root / "usr/share/doc/python3.11/html/_sources"
    jargon, devil = (
        unwrapped(gzip.decompress((root / path).read_bytes()).decode())[400:]
        for path in ("usr/share/doc/jargon-text/jargon.txt.gz", "usr/share/dictd/devil.dict.dz")
    )
    sources = {
        "austen": (passages(each for name in books if name not in NOVELS for each in books[name]), 550_000),
        "jargon": (passages(jargon), 350_000),
        "devil": (passages(devil), 200_000),
        "python_docs": (
            passages(files(python_docs, "tutorial/*", "howto/*", "faq/*", "reference/*")),
            300_000,
        ),
        "rust_book": (passages(files(rust, "src/doc/book/src/ch*.md")), 250_000),
        "python": (passages(files(root / "usr/lib/python3.11", "[a-z]*.py", "asyncio/*.py")), 250_000),
        "go": (passages(files(go, "net/**/*.go", "encoding/**/*.go", "go/**/*.go")), 220_000),
        "rust": (passages(files(rust, "library/alloc/src/**/*.rs", "library/std/src/sys/**/*.rs")), 180_000),
    }
    corpus = [
        {"text": text, "source": name} for name, (runs, size) in sources.items() for text in take(runs, size)
    ]
    write(OUT / "text.jsonl.gz", corpus)

    # Tasks use passages that the corpus left, and novels that it lacks.
    kinds = "python", "go", "rust", "jargon", "rust_book"
    write(
        OUT / "tasks/source.jsonl.gz",
        [{"text": excerpt(text), "label": kind} for kind in kinds for text in sources[kind][0][:150]],
    )
    crossed = []
    for name, title in NOVELS.items():
        long = [paragraph for paragraph in books[name] if len(paragraph) > 120]
        dialogue = [each for each in long if each[0] in '"“']
        narration = [each for each in long if not re.search('["“”]', each)]
        for voice, paragraphs in ("dialogue", dialogue), ("narration", narration):
            crossed += (
                {"text": excerpt(text), "label": title, "confound": voice}
                for text in random.sample(paragraphs, 300)
            )
    write(OUT / "tasks/novel_and_voice.jsonl.gz", crossed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["apt-get", "download", *PACKAGES.split()], cwd=scratch, check=True)
        for package in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg-deb", "-x", package, scratch], check=True)
        build(Path(scratch))
