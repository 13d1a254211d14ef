"""Labelled texts, arranged for the three probe metrics."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

SPLITS = "train", "test"
# What is skipped of a task that failed.
EVERYTHING = "all metrics"
# Texts of each split, as places in `Task.texts`.
Group = dict[str, np.ndarray]


# Gives texts keys that are equal where a model cannot tell the texts apart, and None to damaged items.
Keys = Callable[[list[Any]], Sequence[Hashable]]


class Problem(NamedTuple):
    """One split of a binary task."""

    positives: np.ndarray
    negatives: np.ndarray

    @property
    def texts(self) -> np.ndarray:
        return np.concatenate(self)

    @property
    def labels(self) -> np.ndarray:
        return np.arange(len(self.positives) + len(self.negatives)) < len(self.positives)


@dataclass(frozen=True)
class Pair:
    """Classes P and Q, crossed with an attribute that is a or b. Pa and Qb are twice as large."""

    name: str
    pa: Group
    pb: Group
    qa: Group
    qb: Group

    @property
    def cells(self) -> tuple[Group, ...]:
        return self.pa, self.pb, self.qa, self.qb

    def problems(self, split: str) -> dict[str, Problem]:
        pa, pb, qa, qb = self.pa[split], self.pb[split], self.qa[split], self.qb[split]
        q = min(len(pa) // 2, len(pb), len(qa), len(qb) // 2)
        return {
            "attribute": Problem(np.r_[pa[:q], qa[:q]], np.r_[pb[:q], qb[:q]]),
            "class": Problem(np.r_[pa[:q], pb[:q]], np.r_[qa[:q], qb[:q]]),
            "biased": Problem(pa[: 2 * q], qb[: 2 * q]),
        }


@dataclass
class Task:
    name: str
    texts: list[Any] = field(default_factory=list)  # or images or recordings
    classes: dict[str, Group] = field(default_factory=dict)
    pairs: list[Pair] = field(default_factory=list)
    metrics: set[str] = field(default_factory=set)  # that this task takes part in
    skipped: dict[str, str] = field(default_factory=dict)  # what it cannot support, and why
    remade: Callable[[Keys], "Task"] | None = None  # samples and splits it again, with each text once
    _places: dict[str, int] = field(default_factory=dict)

    def add(self, splits: Iterable[Sequence[str]]) -> Group:
        """Training texts, then test texts. A text that is used twice is stored, and read, once."""
        return {
            split: np.array([self._place(text) for text in texts], int)
            for split, texts in zip(SPLITS, splits, strict=True)
        }

    def _place(self, text: str) -> int:
        if text not in self._places:
            self._places[text] = len(self.texts)
            self.texts.append(text)
        return self._places[text]

    def as_json(self) -> dict[str, Any]:
        """Of a task whose splits are given."""

        def listed(group: Group) -> list[list[int]]:
            return [group[split].tolist() for split in SPLITS]

        return {
            "name": self.name,
            "texts": self.texts,
            "classes": {name: listed(group) for name, group in self.classes.items()},
            "pairs": {pair.name: list(map(listed, pair.cells)) for pair in self.pairs},
            "metrics": sorted(self.metrics),
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Task":
        def group(splits: list[list[int]]) -> Group:
            return {split: np.array(places, int) for split, places in zip(SPLITS, splits, strict=True)}

        classes = {name: group(splits) for name, splits in content["classes"].items()}
        pairs = [Pair(name, *map(group, cells)) for name, cells in content["pairs"].items()]
        return cls(content["name"], content["texts"], classes, pairs, set(content["metrics"]))

    def without_repeats(self, keys: Keys) -> "Task":
        """With splits that are given, all that can be done is not to test on what is trained on."""
        if self.remade:
            return self.remade(keys)
        task, key = copy.deepcopy(self), keys(self.texts)
        for groups in task.classes.values(), *(pair.cells for pair in task.pairs):
            trained = {key[i] for group in groups for i in group["train"]}
            for group in groups:
                group["test"] = np.array([i for i in group["test"] if key[i] not in trained], int)
        return task

    def one_versus_rest(self, name: str, split: str, rng: np.random.Generator) -> Problem:
        """As many negatives as positives, drawn evenly from the other classes."""
        positives = self.classes[name][split]
        others = [group[split] for other, group in self.classes.items() if other != name]
        each = math.ceil(len(positives) / len(others))
        pool = rng.permutation(np.concatenate([rng.permutation(texts)[:each] for texts in others]))
        return Problem(positives[: len(pool)], pool[: len(positives)])
