"""The user's own task files."""

import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from isotrope.errors import InputError
from isotrope.evaluation.tasks import SPLITS, Pair, Task
from isotrope.text.tables import read_rows

MAX_CLASSES = 200
MAX_CELLS = 2000
# No context holds more, so more need not be kept.
CHARACTERS_PER_TOKEN = 32
FEWEST = 16, 4  # training and test texts in a class, or in a cell of an SCR pair

Cell = tuple[str, str, str]  # split, label and confound
# (label, confound) to that cell's training and test texts.
Cells = dict[tuple[str, str], tuple[list[str], list[str]]]


def read_task(path: Path, name: str, per_class: int, context: int, seed: int) -> Task:
    cells = _sample(_read_rows(path, context * CHARACTERS_PER_TOKEN), per_class, seed)
    sizes = per_class - per_class // 5, per_class // 5
    task = Task(name)
    small = []
    for label in sorted({label for label, _ in cells}):
        own = [splits for (other, _), splits in cells.items() if other == label]
        # Taking from each confound in turn balances them as far as the file allows.
        texts = [_in_turn([cell[i] for cell in own])[:size] for i, size in enumerate(sizes)]
        if all(len(part) >= fewest for part, fewest in zip(texts, FEWEST, strict=True)):
            task.classes[label] = task.add(texts)
        else:
            small.append(label)
    enough = f"at least {FEWEST[0]} training and {FEWEST[1]} test texts"
    if small:
        task.skipped["classes"] = (
            f"{', '.join(small[:10])}{' and more' * (len(small) > 10)}: a class needs {enough}"
        )
    # With two classes the two probes mirror each other, and TPP has nothing to tell apart.
    for metric, fewest in ("sparse_probing", 2), ("tpp", 3):
        if len(task.classes) < fewest:
            task.skipped[metric] = f"needs {fewest} classes with {enough} each, and has {len(task.classes)}"
    if reason := _add_pairs(task, cells, sizes):
        task.skipped["scr"] = reason
    task.metrics = {"sparse_probing", "tpp", "scr"} - task.skipped.keys()
    return task


def _add_pairs(task: Task, cells: Cells, sizes: tuple[int, int]) -> str | None:
    """Pairs up the classes in order. Returns why it could not."""
    values = sorted({confound for _, confound in cells} - {""})
    if len(values) != 2:
        return f"needs a confound column with two values, and has {len(values) or 'none'}"
    crossed = [
        label
        for label in task.classes
        if all(
            len(part) >= fewest
            for value in values
            for part, fewest in zip(cells.get((label, value), ([], [])), FEWEST, strict=True)
        )
    ]
    for p, q in zip(crossed[::2], crossed[1::2], strict=False):
        # The biased probe needs twice the texts, so it gets the larger diagonal.
        a, b = max(values, values[::-1], key=lambda v: min(len(cells[p, v[0]][0]), len(cells[q, v[1]][0])))
        corners = {(p, a): 1, (p, b): 2, (q, a): 2, (q, b): 1}
        counts = [
            min(size, *(len(cells[key][i]) * share for key, share in corners.items()))
            for i, size in enumerate(sizes)
        ]
        groups = (
            task.add(part[: count // share] for part, count in zip(cells[key], counts, strict=True))
            for key, share in corners.items()
        )
        task.pairs.append(Pair(f"{p} / {q}", *groups))
    return (
        None if task.pairs else f"needs two classes with {sum(FEWEST)} texts for each value of the confound"
    )


def _in_turn(lists: list[list[str]]) -> list[str]:
    return [text for row in itertools.zip_longest(*lists) for text in row if text is not None]


def _label(value: Any) -> str:
    """1, 1.0 and ' 1' are one label, as are Yes and yes."""
    text = "" if value is None else str(value).strip().lower()
    if (
        re.fullmatch(r"[-+]?\d{1,15}([.,]\d\d?)?(e\+?\d\d?)?", text)
        and (number := float(text.replace(",", "."))).is_integer()
    ):
        return str(int(number))
    return text


def _read_rows(path: Path, longest: int) -> Iterator[tuple[Cell, str]]:
    labels, cells = set(), set()
    for number, row in enumerate(read_rows(path, ["text"]), 1):
        if not isinstance(text := row["text"] or "", str):
            raise InputError(f"row {number} of {path} has a text that is not a string")
        if not text.strip():
            continue
        label, confound, split = (_label(row.get(column)) for column in ("label", "confound", "split"))
        if not label:
            raise InputError(f"row {number} of {path} has no label; its columns are: {', '.join(row)}")
        if split not in ("", *SPLITS):
            raise InputError(f"row {number} of {path} has the split '{split}'; use train or test")
        labels.add(label)
        cells.add((label, confound))
        if len(labels) > MAX_CLASSES or len(cells) > MAX_CELLS:
            limits = f"{MAX_CLASSES} labels, and {MAX_CELLS:,} pairs of label and confound"
            raise InputError(f"{path} is past the limits of a task: {limits}")
        yield (split, label, confound), text.replace("\r\n", "\n")[:longest]
    if not labels:
        raise InputError(f"{path} holds no labelled texts")


def _sample(rows: Iterable[tuple[Cell, str]], most: int, seed: int) -> Cells:
    """Each cell's texts with the lowest hashes: a sample in bounded memory that ignores the rows' order."""
    kept: dict[Cell, dict[bytes, str]] = defaultdict(dict)
    for cell, text in rows:
        kept[cell][hashlib.blake2b(text.encode(errors="replace"), salt=seed.to_bytes(8)).digest()] = text
        if len(kept[cell]) > 2 * most:
            kept[cell] = dict(sorted(kept[cell].items())[:most])
    cells: Cells = defaultdict(lambda: ([], []))
    seen: set[str] = set()
    for (split, label, confound), hashed in sorted(kept.items()):
        # A text counts once, so that none is both trained and tested on.
        texts = [text for _, text in sorted(hashed.items())[:most] if text not in seen]
        seen.update(texts)
        tested = {"train": 0, "test": len(texts), "": len(texts) // 5}[split]
        cells[label, confound][0].extend(texts[tested:])
        cells[label, confound][1].extend(texts[:tested])
    return dict(sorted(cells.items()))
