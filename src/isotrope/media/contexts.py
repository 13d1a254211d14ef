"""Images or recordings, shuffled and split as documents are, with a row for each."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from isotrope.errors import InputError
from isotrope.media.item import SOUNDS
from isotrope.media.medium import Medium
from isotrope.text.contexts import BUFFERED_CHARACTERS, Contexts, Packed
from isotrope.text.pieces import Piece, key_of, whole

# The shuffle buffer holds no more items than this, and no more of their bytes than this.
BUFFERED_ITEMS, BUFFERED_BYTES = 4096, 2**30


class ItemContexts(Contexts):
    vocabulary: Medium
    # Each piece is one row, so shuffling the pieces is enough.
    buffered_tokens = 0

    def _parts(self, document: Piece) -> list[Piece]:
        return super()._parts(document) if self.vocabulary.reads == SOUNDS else [document]

    def _room_for(self, piece: Piece) -> int:
        share = max(1 / BUFFERED_ITEMS, piece.content.held_bytes / BUFFERED_BYTES)  # type: ignore[union-attr]
        return int(min(share, 1 / 64) * BUFFERED_CHARACTERS)

    def _pieces(self, parts: Callable[[Piece], list[Piece]], rng: np.random.Generator) -> Iterator[Piece]:
        def cut(item: Any) -> Iterator[Piece]:
            # Its key must not depend on how one model measures it.
            for part in parts(whole(self.vocabulary.measured(item))._replace(document=key_of(item))):
                windows = self.vocabulary.windows(part.content, self.length)  # type: ignore[arg-type]
                yield from (part._replace(content=window) for window in windows)

        return self.documents.read(rng, cut)

    def _packed(self, pieces: Iterable[Piece]) -> Iterator[np.ndarray]:
        return (self._filled(piece, self.vocabulary.row(piece.content)) for piece in pieces)  # type: ignore[arg-type]

    def _to_score(self, pieces: Iterable[Piece]) -> Iterator[np.ndarray]:
        for piece in pieces:
            self.vocabulary.keep([piece.content])  # type: ignore[list-item]
            yield from self._packed([piece])

    def _stacked(self, rows: Iterable[np.ndarray]) -> Packed:
        medium, given = self.vocabulary, list(rows)
        rows = list(itertools.compress(given, medium.usable(given)))
        self.damaged = len(given) - len(rows)
        if not rows and medium.causes:
            name, cause = next(iter(medium.causes.items()))
            raise InputError(f"cannot read the {medium.reads}, such as {name}: {cause}")
        packed = super()._stacked(rows)
        return packed._replace(items=tuple(medium.items(packed.tokens)))
