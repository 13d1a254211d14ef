"""Labels for latents, written by a model and tested as SAEBench's autointerp tests them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from isotrope.analysis.display import SHOWN_ROWS, Shown, visible
from isotrope.analysis.judges import Judge
from isotrope.analysis.observations import Wanted
from isotrope.analysis.passages import Passages
from isotrope.analysis.profiles import Context, Profiles
from isotrope.migrations import read_record
from isotrope.storage import entries_of

RECORD = "labels.json"
# A label is written from 10 top and 5 sampled contexts, and tested on the other 2 and 2 among 10 random ones.
TOP, SAMPLED, TESTED_OF_EACH, RANDOM = 12, 7, 2, 10
WANTED = Wanted(top=TOP, sampled=TOP + SAMPLED, before=10, after=10, power=2)
BASELINE = RANDOM / (RANDOM + 2 * TESTED_OF_EACH)
MARKED_ABOVE = 0.01  # of the latent's largest activation


class Label(NamedTuple):
    text: str
    score: float | None  # the share of test contexts judged rightly; None if the answer could not be read


class Labels(Shown, Mapping[int, Label]):
    """A `Label` for each latent, by its number. All are model-written."""

    def __init__(self, labels: dict[int, Label], judge: str, sae_checksum: int) -> None:
        self._labels, self.judge, self.sae_checksum, self.baseline = labels, judge, sae_checksum, BASELINE

    @classmethod
    def read(cls, folder: Path) -> "Labels":
        record = read_record(path := folder if folder.is_file() else folder / RECORD)
        with entries_of(path):
            labels = {
                int(latent): Label(str(each["text"]), each["score"])
                for latent, each in record["labels"].items()
            }
            return cls(labels, str(record["written_by_model"]), record["settings"]["sae"]["content"])

    def __len__(self) -> int:
        return len(self._labels)

    def __iter__(self) -> Iterator[int]:
        return iter(self._labels)

    def __getitem__(self, latent: int) -> Label:
        return self._labels[latent]

    @property
    def score(self) -> float | None:
        scores = [each.score for each in self.values() if each.score is not None]
        return float(np.mean(scores)) if scores else None

    def _parts(self) -> Iterable[Any]:
        unread = sum(each.score is None for each in self.values())
        score = "none" if self.score is None else f"{self.score:.3f}"
        yield f"{len(self):,} labels, written by the model {self.judge}."
        yield (
            f'Detection score: {score}; always answering "none" scores {BASELINE:.3f}.'
            + f" {unread} answers could not be read." * bool(unread)
        )
        rows = (
            [latent, "–" if each.score is None else each.score, each.text]
            for latent, each in list(self.items())[:SHOWN_ROWS]
        )
        yield [["Latent", "Score", "Model-written label"], *rows]


class RandomWindows:
    """A uniform sample of the text, taken while it passes."""

    SIZE = 1000

    def __init__(self, seed: int) -> None:
        self._rng, self._kept = np.random.default_rng(seed), list[tuple[float, list[int]]]()

    def passing(self, source: Iterable[Passages]) -> Iterator[Passages]:
        for passages in source:
            tokens, positions, _, places = (each.numpy() for each in passages.origins)
            luck = self._rng.random(len(places))
            for i in np.argsort(luck)[: self.SIZE]:
                window = np.arange(
                    max(places[i] - WANTED.before, 0), min(places[i] + WANTED.after + 1, len(tokens))
                )
                inside = positions[window] - positions[places[i]] == window - places[i]
                self._kept.append((luck[i], tokens[window[inside]].tolist()))
            self._kept = sorted(self._kept)[: self.SIZE]
            yield passages

    def drawn(self, rng: np.random.Generator) -> list[list[int]]:
        return [
            self._kept[i][1] for i in rng.choice(len(self._kept), RANDOM, replace=len(self._kept) < RANDOM)
        ]


def labellable(profiles: Profiles) -> list[int]:
    """Those that fired in enough contexts."""
    enough = (profiles.seen.sampled.priority > 0).all(1).tolist()
    return [latent for latent, has_enough in zip(profiles, enough, strict=True) if has_enough]


def _numbered(texts: Iterable[str]) -> str:
    return "\n".join(f"{number}. {visible(text)}" for number, text in enumerate(texts, 1))


def _writing_prompt(contexts: Sequence[Context]) -> str:
    floor = MARKED_ABOVE * max(max(each.values) for each in contexts)
    marked = (
        "".join(
            f"<<{text}>>" if value > floor else text
            for text, value in zip(each.tokens, each.values, strict=True)
        )
        for each in sorted(contexts, key=lambda each: -max(each.values))
    )
    return (
        "A unit in a language model responds to the tokens marked <<like this>> in these excerpts.\n\n"
        f"{_numbered(marked)}\n\n"
        "Say in one short phrase what it responds to, and nothing else. Be as general as the excerpts allow. "
        'Good answers look like "names of rivers", "the word but at the start of a sentence", '
        '"closing brackets in code" or "talk of illness".'
    )


def _testing_prompt(label: str, texts: Sequence[str]) -> str:
    return (
        f"A unit in a language model responds to: {label}\n\n{_numbered(texts)}\n\n"
        "In which of these excerpts does it respond to at least one token? "
        'Answer only with their numbers, separated by commas, or with "none".'
    )


def detection_score(answer: str, fires: Sequence[bool]) -> float | None:
    answer = answer.strip().strip('."').lower()
    if not re.fullmatch(r"none|\d{1,2}((,| |and)+\d{1,2})*", answer):
        return None
    named = set(map(int, re.findall(r"\d+", answer)))
    if not named <= set(range(1, len(fires) + 1)):
        return None
    return float(np.mean([(number in named) == fired for number, fired in enumerate(fires, 1)]))


def write_labels(
    latents: Sequence[int], profiles: Profiles, windows: RandomWindows, judge: Judge, seed: int
) -> dict[int, Label]:
    shown, tests = [], []
    for latent in latents:
        rng, top = np.random.default_rng([seed, latent]), profiles.contexts(profiles.seen.top, latent)
        sampled = [each for each in profiles.contexts(profiles.seen.sampled, latent) if each not in top][
            :SAMPLED
        ]
        top, sampled = ([group[i] for i in rng.permutation(len(group))] for group in (top, sampled))
        shown.append(top[TESTED_OF_EACH:] + sampled[TESTED_OF_EACH:])
        cases = [(each.text, True) for each in top[:TESTED_OF_EACH] + sampled[:TESTED_OF_EACH]]
        cases += [("".join(profiles.speller.tokens(ids)), False) for ids in windows.drawn(rng)]
        tests.append(list(zip(*(cases[i] for i in rng.permutation(len(cases))), strict=True)))
    texts = [" ".join(each.split()).strip('"')[:300] for each in judge(list(map(_writing_prompt, shown)), 30)]
    answers = judge(
        [_testing_prompt(text, excerpts) for text, (excerpts, _) in zip(texts, tests, strict=True)], 33
    )
    scores = (detection_score(answer, fires) for answer, (_, fires) in zip(answers, tests, strict=True))
    return dict(zip(latents, map(Label, texts, scores), strict=True))
