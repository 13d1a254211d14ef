"""SAEBench's own data sets, from the Hub, sampled as SAEBench samples them."""

import itertools
import json
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from isotrope.errors import InputError, explained
from isotrope.evaluation.tasks import EVERYTHING, SPLITS, Pair, Task
from isotrope.progress import note
from isotrope.storage import digest, entries_of, read_json, stamped, write_text

BIOS, AMAZON = "LabHC/bias_in_bios", "canrager/amazon_reviews_mcauley_1and5"
NEWS, EUROPARL, CODE = "fancyzhx/ag_news", "Helsinki-NLP/europarl", "codeparrot/github-code"
SEED = 42
# The text, the class, the attribute and the attribute's two values.
_COLUMNS = {
    BIOS: ("hard_text", "profession", "gender", (0, 1)),
    AMAZON: ("text", "category", "rating", (1.0, 5.0)),
}
_CROSSED_SETS = {
    f"{BIOS}_class_set1": (BIOS, (0, 1, 2, 6, 9)),
    f"{BIOS}_class_set2": (BIOS, (11, 13, 14, 18, 19)),
    f"{BIOS}_class_set3": (BIOS, (20, 21, 22, 25, 26)),
    AMAZON: (AMAZON, (1, 2, 3, 5, 6)),
}
_TPP_SETS = f"{BIOS}_class_set1", AMAZON
_SCR_PAIRS = {
    "professor / nurse": (BIOS, 21, 13),
    "architect / journalist": (BIOS, 1, 11),
    "surgeon / psychologist": (BIOS, 25, 22),
    "attorney / teacher": (BIOS, 2, 26),
    "Books / CDs_and_Vinyl": (AMAZON, 24, 26),
    "Software / Electronics": (AMAZON, 30, 6),
    "Pet_Supplies / Office_Products": (AMAZON, 18, 11),
    "Industrial_and_Scientific / Toys_and_Games": (AMAZON, 3, 1),
}
_LANGUAGES = {"en": "en-fr", "fr": "fr-it", "de": "de-en", "es": "es-fr", "nl": "nl-pt"}
# The data set's loading script, which current `datasets` will not run, derives languages from suffixes.
_SUFFIXES = {
    "C": (".c", ".h"),
    "Python": (".py",),
    "HTML": (".html",),
    "Java": (".java",),
    "PHP": (".php", ".php3", ".php4", ".php5", ".phps", ".phpt"),
}
_CODE_FILES = f"hf://datasets/{CODE}/data/train-*.parquet"


def _open(*name: str, **options: Any) -> Any:
    import datasets

    return datasets.load_dataset(*name, **options)


def saebench_tasks(metrics: set[str], per_class: int, root: Path, quiet: bool = True) -> list[Task]:
    """Each is fetched once and kept under `root`. One that cannot be fetched is empty, and says why."""
    tasks, failures = [], dict[str, str]()
    for name, dataset, make in _wanted(metrics, per_class):
        path = root / digest(stamped({"of": [name, per_class]})) / "task.json"
        # A missing or damaged file is made again.
        with suppress(InputError), entries_of(path):
            tasks.append(Task.from_json(read_json(path)))
            continue
        try:
            if dataset not in failures:
                note(f"Fetching {name}.", quiet)
                with explained(
                    f"cannot load {dataset} (give --tasks your own files, or 'sample')", Exception
                ):
                    task = make()
                # A task that cannot be kept can still be scored.
                with suppress(OSError, InputError):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_text(path, json.dumps(task.as_json()))
        except InputError as error:
            failures[dataset] = str(error)
        tasks.append(Task(name, skipped={EVERYTHING: failures[dataset]}) if dataset in failures else task)
    return tasks


def _wanted(metrics: set[str], per_class: int) -> Iterator[tuple[str, str, Callable[[], Task]]]:
    """Each task's name, its data set, and what makes it."""
    sizes = dict(zip(SPLITS, (per_class - per_class // 5, per_class // 5), strict=True))
    table = cache(lambda name, split: _open(name, split=split).to_pandas())
    for name, (dataset, _) in _CROSSED_SETS.items():
        if "sparse_probing" in metrics or ("tpp" in metrics and name in _TPP_SETS):
            yield name, dataset, partial(_crossed, name, table, sizes)
    if "sparse_probing" in metrics:
        for name, dataset, column, labels in (
            (f"{AMAZON}_sentiment", AMAZON, "rating", (1.0, 5.0)),
            (NEWS, NEWS, "label", (0, 1, 2, 3)),
        ):
            yield name, dataset, partial(_sampled, name, partial(table, dataset), column, labels, sizes)
        yield CODE, CODE, lambda: _shuffled(CODE, _code(per_class), sizes)
        yield EUROPARL, EUROPARL, lambda: _shuffled(EUROPARL, _europarl(per_class), sizes)
    if "scr" in metrics:
        for name, (dataset, *_) in _SCR_PAIRS.items():
            yield f"{dataset} {name}", dataset, partial(_pair, name, table, sizes)


def _sample(texts: Any, count: int) -> list[str]:
    return texts.sample(min(count, len(texts)), random_state=SEED).tolist()


def _cell(rows: Any, dataset: str, label: int, value: float) -> Any:
    text, label_column, attribute, _ = _COLUMNS[dataset]
    texts = rows[text][(rows[label_column] == label) & (rows[attribute] == value)]
    if texts.empty:
        raise InputError(f"{dataset} has no rows with {label_column} {label} and {attribute} {value}")
    return texts


def _crossed(name: str, table: Callable[[str, str], Any], sizes: dict[str, int]) -> Task:
    dataset, labels = _CROSSED_SETS[name]
    task = Task(name, metrics={"sparse_probing", "tpp"} if name in _TPP_SETS else {"sparse_probing"})
    for label in labels:
        task.classes[str(label)] = task.add(
            [
                text
                for value in _COLUMNS[dataset][3]
                for text in _sample(_cell(table(dataset, split), dataset, label, value), size // 2)
            ]
            for split, size in sizes.items()
        )
    return task


def _sampled(
    name: str, table: Callable[[str], Any], column: str, labels: tuple[float, ...], sizes: dict[str, int]
) -> Task:
    task = Task(name, metrics={"sparse_probing"})
    for label in labels:
        task.classes[str(label)] = task.add(
            _sample(table(split)["text"][table(split)[column] == label], size)
            for split, size in sizes.items()
        )
    return task


def _pair(name: str, table: Callable[[str, str], Any], sizes: dict[str, int]) -> Task:
    dataset, p, q = _SCR_PAIRS[name]
    (a, b), task = _COLUMNS[dataset][3], Task(f"{dataset} {name}", metrics={"scr"})
    groups = (
        task.add(
            _cell(table(dataset, split), dataset, label, value).iloc[: size // share].tolist()
            for split, size in sizes.items()
        )
        for label, value, share in ((p, a, 1), (p, b, 2), (q, a, 2), (q, b, 1))
    )
    task.pairs.append(Pair(name, *groups))
    return task


def _shuffled(name: str, classes: dict[str, list[str]], sizes: dict[str, int]) -> Task:
    task, rng = Task(name, metrics={"sparse_probing"}), random.Random(SEED)
    for label, texts in classes.items():
        rng.shuffle(texts)
        task.classes[label] = task.add([texts[: sizes["train"]], texts[sizes["train"] :][: sizes["test"]]])
    return task


def _europarl(per_class: int) -> dict[str, list[str]]:
    def rows(subset: str) -> Iterator[Any]:
        return itertools.islice(_open(EUROPARL, subset, split="train", streaming=True), per_class + 1)

    return {
        language: [row["translation"][language] for row in rows(subset)]
        for language, subset in _LANGUAGES.items()
    }


def _code(per_class: int) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {language: [] for language in _SUFFIXES}
    for row in _open("parquet", data_files=_CODE_FILES, split="train", streaming=True):
        language = next(
            (name for name, suffixes in _SUFFIXES.items() if row["path"].endswith(suffixes)), None
        )
        # The first 150 characters are often a licence.
        if language and len(row["content"]) > 534:
            found[language].append(row["content"][150:50_000])
            if all(len(texts) > per_class for texts in found.values()):
                break
    return found
