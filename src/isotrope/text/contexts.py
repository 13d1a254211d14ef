"""Documents shuffled, split into held-out and training text, and packed into contexts."""

import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from isotrope.errors import InputError
from isotrope.text.documents import Documents
from isotrope.text.held_out import TrainedOn, set_aside
from isotrope.text.pieces import (
    CHARACTERS_PER_TOKEN,
    Document,
    Piece,
    beginning_and_end,
    first,
    in_pieces,
    key_of,
    whole,
)
from isotrope.text.shuffling import shuffled
from isotrope.text.vocabulary import Vocabulary

BUFFERED_CHARACTERS = 2**26
BUFFERED_TOKENS = 2**18
TOKENISED_AT_ONCE = 2**18  # characters
# Held-out text is chosen from at least this many, so that a run that wants less takes a part of the same.
SAMPLED_CHARACTERS = 10 * 2**18


class Packed(NamedTuple):
    tokens: np.ndarray  # [rows, length]
    documents: np.ndarray  # [rows, length] the key of each token's document

    def rows(self, which: slice | np.ndarray) -> "Packed":
        return Packed(self.tokens[which], self.documents[which])


class Contexts:
    """Rows of token ids. Each opens with BOS, and BOS stands between documents."""

    def __init__(
        self,
        documents: Documents,
        vocabulary: Vocabulary,
        length: int,
        held_out_tokens: int | None,
        seed: int,
    ) -> None:
        self.documents, self.vocabulary, self.length, self.seed = documents, vocabulary, length, seed
        self.holds_out_ends = False  # of documents, where there are too few to hold out whole ones
        self._longest = max(2048, 8 * length) * CHARACTERS_PER_TOKEN
        self._read, self._has_read_all, self._has_checked_ids = array("q"), False, False
        self._held_out = self._set_aside(held_out_tokens * CHARACTERS_PER_TOKEN) if held_out_tokens else []
        # Documents are known by content, so no copy of one is trained on, nor a piece that another shares.
        self._held_out_documents = {piece.document for piece in self._held_out}
        self._held_out_pieces = {key_of(piece.content) for piece in self._held_out}

    def _set_aside(self, wanted: int) -> list[Piece]:
        """The same for every seed, so that all SAEs of one text can be scored together."""
        for self.holds_out_ends in False, True:
            pieces = self._shuffled(self._parts, seed=0, epoch=0)
            if not (sample := list(first(pieces, max(10 * wanted, SAMPLED_CHARACTERS)))):
                raise InputError(f"{self.documents.name} holds no text")
            if held_out := set_aside(sample, wanted):
                return held_out
        raise InputError(f"{self.documents.name} has too little text to set some aside for scoring")

    def _parts(self, document: Piece) -> list[Piece]:
        return beginning_and_end(document) if self.holds_out_ends else [document]

    def held_out(self, length: int) -> Packed:
        """In the order packed."""
        return self._stacked(self._packed(self._held_out, length))

    def unseen(self, rows: int, trained_on: TrainedOn) -> Packed:
        """Up to that many rows of the text that was not trained on."""
        pieces = filter(trained_on.is_new, self._shuffled(trained_on.unseen, self.seed, epoch=0))
        found = list(itertools.islice(self._packed(pieces, self.length), rows))
        if trained_on.met and not found:
            raise InputError(f"all of {self.documents.name} was trained on; give --data other text")
        return self._stacked(found)

    def _stacked(self, rows: Iterable[np.ndarray]) -> Packed:
        if not (rows := list(rows)):
            raise InputError(f"{self.documents.name} holds no text")
        return Packed(*np.stack(rows, 1))

    def training(self, epoch: int) -> Iterator[np.ndarray]:
        rows = (tokens for tokens, _ in self._packed(self._training_pieces(epoch), self.length))
        return shuffled(rows, BUFFERED_TOKENS, len, np.random.default_rng([self.seed, epoch, 2]))

    def _training_pieces(self, epoch: int) -> Iterator[Piece]:
        for piece in self._shuffled(self._parts, self.seed, epoch):
            own_key = key_of(piece.content)
            if piece.document not in self._held_out_documents and own_key not in self._held_out_pieces:
                if not self._has_read_all:
                    self._read.extend({piece.document, own_key})
                yield piece
        self._has_read_all = True

    def training_documents(self) -> np.ndarray | None:
        """Keys of the documents and pieces that `training` has read, which is a little more than it gave."""
        return np.unique(np.array(self._read[:], np.int64))

    def _shuffled(self, parts: Callable[[Piece], list[Piece]], seed: int, epoch: int) -> Iterator[Piece]:
        pieces = self._pieces(parts, np.random.default_rng([seed, epoch, 0]))
        rng = np.random.default_rng([seed, epoch, 1])
        return shuffled(pieces, BUFFERED_CHARACTERS, lambda piece: piece.size + 64, rng)

    def _pieces(self, parts: Callable[[Piece], list[Piece]], rng: np.random.Generator) -> Iterator[Piece]:
        def cut(document: Document) -> Iterator[Piece]:
            return (piece for part in parts(whole(document)) for piece in in_pieces(part, self._longest))

        return self.documents.read(rng, cut)

    def _packed(self, pieces: Iterable[Piece], length: int) -> Iterator[np.ndarray]:
        """Each is [2, length]: the fields of `Packed`."""
        opener, room = self.vocabulary.opener, length - 1

        def opened(rows: np.ndarray) -> Iterator[np.ndarray]:
            rows = rows.reshape(2, -1, room).swapaxes(0, 1)
            return (np.concatenate([[[opener], row[1, :1]], row], 1) for row in rows)

        pieces, rest = iter(pieces), np.empty((2, 0), np.int64)
        while group := list(first(pieces, TOKENISED_AT_ONCE)):
            ids = self._encode([piece.content for piece in group])
            tokens = np.concatenate([part for each in ids for part in (each, [opener])])
            documents = np.repeat([piece.document for piece in group], [len(each) + 1 for each in ids])
            rest = np.concatenate([rest, [tokens, documents]], 1)
            filled = rest.shape[1] - rest.shape[1] % room
            yield from opened(rest[:, :filled])
            rest = rest[:, filled:]
        if rest.shape[1] > 1:
            # The last token is BOS, so this pads with it.
            yield from opened(np.pad(rest, ((0, 0), (0, room - rest.shape[1])), "edge"))

    def _encode(self, documents: list[Document]) -> list[np.ndarray]:
        if not self._has_checked_ids and any(isinstance(each, np.ndarray) for each in documents):
            for name in self.documents.tokenizers():
                self.vocabulary.check_same(name, self.documents.name)
            self._has_checked_ids = True
        return self.vocabulary.encode(documents)
