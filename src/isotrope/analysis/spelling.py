"""Tokens as readable text. A byte-level token may be only a part of a character."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from isotrope.media.medium import Medium
from isotrope.text.vocabulary import Vocabulary

_BROKEN = "\ufffd"
# A character has at most four bytes, but a token can end one and begin the next.
LONGEST_RUN = 8


class Speller:
    def __init__(self, tokenizer: Any) -> None:
        """Without a tokenizer, a token is its number."""
        self._tokenizer = tokenizer
        # Some tokenizers drop the space from a text's first token, so another goes before it.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)[-1:] if tokenizer else []
        self._skipped = len(tokenizer.decode(self._anchor)) if tokenizer else 0
        self.spell = cache(self._spell)

    def _spell(self, *ids: int) -> str:
        if self._tokenizer is None:
            return "".join(f" {each}" for each in ids)
        return self._tokenizer.decode([*self._anchor, *ids], clean_up_tokenization_spaces=False)[
            self._skipped :
        ]

    def runs(self, ids: Sequence[int]) -> list[tuple[str, int]]:
        """Whole characters, each with the number of tokens that it takes. A cut one is empty."""
        runs, start = [], 0
        while start < len(ids):
            stop = start + 1
            if _BROKEN in (text := self.spell(ids[start])):
                stops = range(start + 1, min(start + LONGEST_RUN, len(ids)) + 1)
                stop = next(
                    (each for each in stops if not self.spell(*ids[start:each]).endswith(_BROKEN)), stop
                )
                # Bytes that complete nothing must not swallow the next whole token.
                stop = start + 1 if _BROKEN not in self.spell(ids[stop - 1]) else stop
                text = self.spell(*ids[start:stop]).replace(_BROKEN, "")
            runs.append((text, stop - start))
            start = stop
        return runs

    def tokens(self, ids: Sequence[int]) -> list[str]:
        """One for each id, which join to the text. A character stands at the token that completes it."""
        return [each for text, count in self.runs(ids) for each in (*[""] * (count - 1), text)]

    def joined(self, ids: Sequence[int], values: Sequence[float]) -> tuple[list[str], list[float]]:
        """Tokens that split a character become one, at their largest value."""
        texts = [self.spell(each) for each in ids]
        if _BROKEN not in "".join(texts):
            return texts, list(values)
        texts, largest, start = [], [], 0
        for text, count in self.runs(ids):
            texts.append(text)
            largest.append(max(values[start : (start := start + count)]))
        return texts, largest

    @cached_property
    def readable(self) -> np.ndarray | None:
        """The ids that are text by themselves. A model's unembedding also has rows for no token at all."""
        if self._tokenizer is None:
            return None
        texts = self._tokenizer.batch_decode([[each] for each in range(len(self._tokenizer))])
        return np.flatnonzero([bool(text) and _BROKEN not in text for text in texts])


class PositionSpeller(Speller):
    """For images and sounds, in which a token is known by its place."""

    def __init__(self, medium: Medium) -> None:
        super().__init__(None)
        self.medium = medium

    def tokens(self, ids: Sequence[int]) -> list[str]:
        return list(map(self.medium.label, range(len(ids))))


def speller_for(vocabulary: Vocabulary) -> Speller:
    return PositionSpeller(vocabulary) if isinstance(vocabulary, Medium) else Speller(vocabulary.tokenizer)
