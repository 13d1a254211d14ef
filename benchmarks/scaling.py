"""Time and peak Python memory of reading inputs of a usual size, and of ten times that."""

import json
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
from harness import print_table, timed

from isotrope.evaluation.task_files import read_task
from isotrope.study.plan import read_plan
from isotrope.text.documents import Documents


def read_text(path):
    return sum(map(len, Documents([str(path)]).read(np.random.default_rng(0), lambda text: [text])))


def rows(count, classes):
    return "".join(
        json.dumps({"text": f"{i} " + "word " * 40, "label": i % classes}) + "\n" for i in range(count)
    )


def task(path):
    return read_task(path, "task", 250, 128, seed=0)


# A name, the usual size, the file's content for a size, and how it is read.
CASES = [
    (
        "a.txt",
        "characters in one text file",
        10**7,
        lambda n: "some words on a line\n" * (n // 21),
        read_text,
    ),
    (
        "a.jsonl",
        "characters in one JSON row",
        10**6,
        lambda n: json.dumps({"text": "word " * (n // 5)}),
        read_text,
    ),
    ("b.jsonl", "rows in a corpus", 10**4, lambda n: rows(n, 1), read_text),
    ("c.jsonl", "rows in a task", 10**4, lambda n: rows(n, 5), task),
    ("d.jsonl", "classes in a task", 20, lambda n: rows(250 * n, n), task),
    (
        "a.toml",
        "runs in a grid",
        200,
        lambda n: f"source = {{ model = 'm', layer = 1 }}\ntrain.seed = {list(range(n // 2))}",
        lambda path: read_plan(path, path.parent, {}),
    ),
]


def measure(path, content, read):
    path.write_text(content)
    seconds = min(timed(lambda: read(path))[0] for _ in range(2))
    tracemalloc.start()
    read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


with tempfile.TemporaryDirectory() as scratch:
    table = [["Tenfold from", "Time", "Memory", "Peak, MB"]]
    for name, what, size, content, read in CASES:
        (a, b), (c, d) = (measure(Path(scratch, name), content(n), read) for n in (size, 10 * size))
        table.append([f"{size:,} {what}", f"{c / a:.1f}x", f"{d / b:.1f}x", f"{d / 1e6:.1f}"])
    print_table(*table)
