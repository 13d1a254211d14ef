"""The user's own task files."""

import hashlib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from isotrope.errors import InputError
from isotrope.evaluation.media_tasks import media_files_of, media_tasks_in
from isotrope.evaluation.sae_probes_tasks import is_sae_probes
from isotrope.evaluation.tasks import Keys, Pair, Task
from isotrope.media.item import COLUMNS, from_file, is_media
from isotrope.media.items import cell_item
from isotrope.paths import ABOUT_THE_DATA, find_files, note_left_out
from isotrope.text.documents import SAMPLE
from isotrope.text.folders import saved_splits, without_descriptions
from isotrope.text.tables import READERS, Row, kind_of, read_rows

MAX_CLASSES = 200
MAX_CELLS = 2000
# No context holds more, so more need not be kept.
CHARACTERS_PER_TOKEN = 32
FEWEST = 16, 4  # training and test texts in a class, or in a cell of an SCR pair

# As spreadsheets, R, pandas and databases write a missing value. "none" is too often a class.
_MISSING = "nan", "na", "n/a", "#n/a", "<na>", "null"
Cell = tuple[str, str, str]  # split, label and confound
Sample = dict[Cell, list[str]]
# (label, confound) to that cell's training and test texts.
Cells = dict[tuple[str, str], tuple[list[str], list[str]]]


def find_tasks(names: Sequence[str], of_media: bool = False) -> list[Path]:
    """Tables, folders that `datasets` wrote, and folders of a folder for each class. Each is one task."""
    names = [
        str(SAMPLE.with_name("tasks")) if name == "sample" and not Path(name).exists() else name
        for name in names
    ]
    found = find_files(
        [name for name in names if name != "saebench" and not is_sae_probes(name)],
        lambda path: path.is_dir() or (kind_of(path) in READERS and not ABOUT_THE_DATA.fullmatch(path.name)),
        "task files",
        lambda folder: [folder] if saved_splits(folder) else media_tasks_in(folder) if of_media else None,
    )
    return without_descriptions(found, COLUMNS if of_media else ["text"])


def _role(split: str) -> str | None:
    """Whether a split is trained or tested on."""
    match = re.fullmatch(
        r"|(train)(ing)?([_-].*)?|(test(ing)?|val|valid|validation|dev|eval)([_-].*)?", split
    )
    return match and ("train" if match[1] else "test" if split else "")


def files_of(task: Path) -> list[tuple[Path, str]]:
    """With the split that each stands for, if the task has several."""
    if (splits := saved_splits(task) if task.is_dir() else {"": [task]}) is None:
        return media_files_of(task)
    known = {name: files for name, files in splits.items() if _role(_label(name)) is not None} or splits
    note_left_out(
        [file for name in splits.keys() - known for file in splits[name]], "as neither train nor test"
    )
    return [(file, name if len(known) > 1 else "") for name, files in known.items() for file in files]


def read_task(path: Path, name: str, per_class: int, context: int, seed: int, of_media: bool = False) -> Task:
    rows = _Rows(path, context * CHARACTERS_PER_TOKEN, of_media)
    sample = rows.labelled(_sample(rows, per_class, seed))
    skipped = {"rows": f"{rows.unlabelled:,} have no label"} if rows.unlabelled else {}

    def remade(keys: Keys) -> Task:
        return task_from_cells(
            Task(name, skipped=skipped.copy(), remade=remade), _split(sample, keys), per_class
        )

    return remade(list)


def task_from_cells(task: Task, cells: Cells, per_class: int) -> Task:
    sizes = per_class - per_class // 5, per_class // 5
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
    """1, 1.0 and ' 1' are one label, as are Yes and yes. A missing one is empty."""
    text = "" if value is None else str(value).strip().lower()
    if text in _MISSING:
        return ""
    if (
        re.fullmatch(r"[-+]?\d{1,15}([.,]\d\d?)?(e\+?\d\d?)?", text)
        and (number := float(text.replace(",", "."))).is_integer()
    ):
        return str(int(number))
    return text


class _Rows:
    """A task's labelled texts."""

    def __init__(self, path: Path, longest: int, of_media: bool) -> None:
        self.path, self.longest, self.of_media = path, longest, of_media
        self.counts = Counter[str]()  # of each label

    @property
    def unlabelled(self) -> int:
        return self.counts[""]

    def __iter__(self) -> Iterator[tuple[Cell, str]]:
        cells = set()
        for file, file_split in files_of(self.path):
            # For `datasets`, classes are numbered from 0.
            info = file.with_name("dataset_info.json")
            has_class_names = info.exists() and b'"ClassLabel"' in info.read_bytes()
            for number, row in enumerate(self._rows(file, file_split), 1):
                if (text := self._content(row, f"row {number} of {file}", file.parent)) is None:
                    continue
                if "label" not in row and not self.counts:
                    raise InputError(
                        f"row {number} of {file} has no label; its columns are: {', '.join(row)}"
                    )
                label, confound = _label(row.get("label")), _label(row.get("confound"))
                if (role := _role(split := _label(file_split or row.get("split")))) is None:
                    raise InputError(f"row {number} of {file} has the split '{split}'; use train or test")
                label = "" if label == "-1" and has_class_names else label
                self.counts[label] += 1
                cells.add((label, confound))
                if len(self.counts) - ("" in self.counts) > MAX_CLASSES or len(cells) > MAX_CELLS:
                    limits = f"{MAX_CLASSES} labels, and {MAX_CELLS:,} pairs of label and confound"
                    raise InputError(f"{self.path} is past the limits of a task: {limits}")
                if label:
                    yield (role, label, confound), text

    def _rows(self, file: Path, split: str) -> Iterable[Row]:
        if not is_media(file):
            return read_rows(file, COLUMNS if self.of_media else ["text"])
        folders = file.relative_to(self.path).parts[bool(split) : -1]
        return [{"image": from_file(file, self.path), "label": folders[0] if folders else None}]

    def _content(self, row: Row, name: str, folder: Path) -> Any:
        if self.of_media:
            return cell_item(row, COLUMNS, name, folder)
        if not isinstance(text := row["text"], str) and _label(text):
            raise InputError(f"{name} has a text that is not a string")
        return text.replace("\r\n", "\n")[: self.longest] if isinstance(text, str) and text.strip() else None

    def labelled(self, sample: Sample) -> Sample:
        """Without −1 where the other labels show that it marks a missing one, as it does on the Hub."""
        if not sample:
            raise InputError(f"{self.path} holds no labelled texts")
        if self._minus_one_is_missing({label for _, label, _ in sample}):
            self.counts[""] += self.counts.pop("-1")
            sample = {cell: texts for cell, texts in sample.items() if cell[1] != "-1"}
        if len(confounds := {confound for *_, confound in sample} - {""}) == 3 and "-1" in confounds:
            merged: Sample = defaultdict(list)
            for (split, label, confound), texts in sample.items():
                merged[split, label, "" if confound == "-1" else confound] += texts
            return merged
        return sample

    def _minus_one_is_missing(self, labels: set[str]) -> bool:
        if "-1" not in labels or len(labels) <= 2 or "-2" in labels:
            return False
        if labels == {"-1", "0", "1"}:
            raise InputError(
                f"{self.path} has the labels -1, 0 and 1, where -1 may be a class or a missing label; "
                "give that class another name, or delete its rows"
            )
        return True


def _sample(rows: Iterable[tuple[Cell, str]], most: int, seed: int) -> Sample:
    """Each cell's texts with the lowest hashes: a sample in bounded memory that ignores the rows' order."""
    kept: dict[Cell, dict[bytes, str]] = defaultdict(dict)
    for cell, text in rows:
        kept[cell][hashlib.blake2b(text.encode(errors="replace"), salt=seed.to_bytes(8)).digest()] = text
        if len(kept[cell]) > 2 * most:
            kept[cell] = dict(sorted(kept[cell].items())[:most])
    return {cell: [text for _, text in sorted(hashed.items())[:most]] for cell, hashed in kept.items()}


def _split(sample: Sample, keys: Keys) -> Cells:
    # A test split without labels, as many on the Hub are, leaves only the other to be split.
    all_train = all(split == "train" for split, _, _ in sample)
    cells: Cells = defaultdict(lambda: ([], []))
    seen: set[Hashable] = set()
    for (split, label, confound), sampled in sorted(sample.items()):
        # A text counts once, so that none is both trained and tested on.
        by_key = dict(zip(keys(sampled), sampled, strict=True))
        texts = [text for key, text in by_key.items() if key not in seen and key is not None]
        seen.update(by_key)
        tested = {"train": 0, "test": len(texts), "": len(texts) // 5}["" if all_train else split]
        cells[label, confound][0].extend(texts[tested:])
        cells[label, confound][1].extend(texts[:tested])
    return dict(sorted(cells.items()))
