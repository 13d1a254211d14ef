"""The tasks of sae-probes (Kantamneni et al., 2025), read from its package's files without importing it."""

import itertools
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from isotrope.errors import InputError
from isotrope.evaluation.tasks import Task
from isotrope.paths import expanded
from isotrope.text.tables import read_rows

ALL, QUICK = "sae-probes", "sae-probes-quick"
INDEX = "probing_datasets_MASTER.csv.zst"
MOST_ROWS, MOST_TRAINING, FEWEST_TEST, SEED = 5000, 1024, 100, 42
# The quick tasks are those whose texts have no more characters than this in all.
QUICK_CHARACTERS = 250_000


@dataclass
class LastTokenTask(Task):
    """Two classes, told apart by each text's last token. `texts` has those for training first."""

    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    training: int = 0


def is_sae_probes(name: str) -> bool:
    return name in (ALL, QUICK) or _data_in(expanded(name)) is not None


def _data_in(folder: Path) -> Path | None:
    """Of a clone, an unpacked wheel, the package, or its data alone."""
    places = folder, folder / "data", folder / "sae_probes/data"
    return next((place for place in places if (place / INDEX).is_file()), None)


def task_files(name: str) -> list[Path]:
    package = find_spec("sae_probes") if name in (ALL, QUICK) else None
    if not (
        folder := _data_in(Path(package.origin).parent if package and package.origin else expanded(name))
    ):
        raise InputError(f"--tasks {name} reads that package's data; run pip install --no-deps sae-probes")
    rows = read_rows(folder / INDEX, ["dataset save name"])
    return [
        folder / f"{row['dataset save name']}.zst"
        for row in rows
        if row["data type"] == "Binary Classification"
    ]


def sae_probes_tasks(name: str) -> list[Task]:
    tasks = (_read(path, QUICK_CHARACTERS if name == QUICK else np.inf) for path in task_files(name))
    return [task for task in tasks if task]


def _read(path: Path, most_characters: float) -> LastTokenTask | None:
    texts, targets = [], []
    for row in itertools.islice(read_rows(path, ["prompt"]), MOST_ROWS):
        texts.append(row["prompt"])
        targets.append(str(row.get("target")))
        if (most_characters := most_characters - len(texts[-1])) < 0:
            return None
    if len(set(targets)) != 2 or len(texts) < 2 * FEWEST_TEST:
        raise InputError(f"{path} should have two targets and at least {2 * FEWEST_TEST} rows")
    labels = np.isin(targets, max(targets))
    order = np.concatenate(splits := split(labels))
    name, ordered = path.name.split(".")[0], [texts[i] for i in order]
    return LastTokenTask(
        name, ordered, metrics={"sparse_probing"}, labels=labels[order], training=len(splits[0])
    )


def split(labels: np.ndarray) -> list[np.ndarray]:
    """Balanced training and test rows. They are drawn in sae-probes's order, and so are its own rows."""
    rng, left = np.random.RandomState(SEED), [np.flatnonzero(labels), np.flatnonzero(~labels)]
    training, splits = min(len(labels) - FEWEST_TEST, MOST_TRAINING), []
    for size in training, len(labels) - training - 1:
        sizes = -(-size // 2), size // 2
        drawn = [
            rng.choice(rows, min(own, len(rows)), replace=False)
            for rows, own in zip(left, sizes, strict=True)
        ]
        left = list(map(np.setdiff1d, left, drawn))
        splits.append(np.concatenate(drawn))
    return list(map(rng.permutation, splits))
