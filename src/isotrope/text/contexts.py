"""Documents shuffled, split into held-out and training text, and packed into contexts."""

import copy
import itertools
import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from isotrope.errors import InputError
from isotrope.media.item import Item
from isotrope.progress import note
from isotrope.text.chats import RejectedChat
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
TOKENISED_AT_ONCE = 2**18  # characters
# Held-out text is chosen from at least this many, so that a run that wants less takes a part of the same.
SAMPLED_CHARACTERS = 10 * 2**18


class Packed(NamedTuple):
    tokens: np.ndarray  # [rows, length]
    documents: np.ndarray  # [rows, length] the key of each token's document
    items: tuple[Item, ...] = ()  # the images or sounds that the ids stand for

    def rows(self, which: slice | np.ndarray) -> "Packed":
        return Packed(self.tokens[which], self.documents[which], self.items)


def least_count(length: int) -> int:
    """A row takes its whole length in memory, however few of its tokens count."""
    return max(length // 64, 1)


class Contexts:
    """Rows of token ids. Each opens with BOS, and BOS stands between documents.

    A conversation has a row to itself, with padding after it.
    """

    # Tokenising is far cheaper than the model, so even a short run can draw its contexts from many documents.
    buffered_tokens = 2**21
    damaged = 0  # items that the last rows for scoring had to leave out

    def __init__(
        self,
        documents: Documents,
        vocabulary: Vocabulary,
        length: int,
        held_out_tokens: int | None,
        seed: int,
        chat_length: int | None = None,
    ) -> None:
        """`chat_length` takes the place of `length` if the data turns out to hold conversations."""
        self._chat_length, self.holds_chats, self._is_settled = chat_length, False, False
        self.roles = set[str]()  # of the conversations read so far
        self._chats = Counter[str]()  # how many were packed, and what became of some
        self._said = set[str]()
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
                raise InputError(f"{self.documents.name} holds no {self.vocabulary.reads}")
            if held_out := set_aside(sample, wanted):
                return held_out
        too_little = (
            "too little text" if self.vocabulary.reads == "text" else f"too few {self.vocabulary.reads}"
        )
        raise InputError(f"{self.documents.name} has {too_little} to set some aside for scoring")

    def _parts(self, document: Piece) -> list[Piece]:
        return beginning_and_end(document) if self.holds_out_ends else [document]

    def held_out(self, length: int | None = None, tokens: float = math.inf) -> Packed:
        """In the order packed. Text can be packed anew at another length; rows of their own keep theirs."""
        other = copy.copy(self)
        other.length = (
            self.length if self.holds_chats or not self.vocabulary.is_causal else length or self.length
        )
        text = self if other.length == self.length else other
        return self._stacked(self.first_rows(text._to_score(self._held_out), tokens))

    def unseen(self, tokens: int, trained_on: TrainedOn, must_fill: bool = False) -> Packed | None:
        """About that many tokens that were not trained on. If there are fewer: all of them, or None."""
        pieces = filter(trained_on.is_new, self._shuffled(trained_on.unseen, self.seed, epoch=0))
        found = self.first_rows(rows := self._to_score(pieces), tokens)
        if must_fill and next(rows, None) is None:
            return None
        if trained_on.met and not found:
            raise InputError(f"all of {self.documents.name} was trained on; give --data other text")
        return self._stacked(found)

    def first_rows(self, rows: Iterator[np.ndarray], tokens: float) -> list[np.ndarray]:
        """The next ones, until they hold that many tokens. Only packed rows count whole."""
        taken = []
        while tokens > 0 and (row := next(rows, None)) is not None:
            taken.append(row)
            ids = np.atleast_2d(row)[0]
            counted = ((ids >= 0) & (ids != self.vocabulary.padding)).sum()
            tokens -= (
                max(counted, least_count(len(ids)))
                if self.holds_chats or self.vocabulary.opener is None
                else len(ids)
            )
        return taken

    def _stacked(self, rows: Iterable[np.ndarray]) -> Packed:
        if not (rows := list(rows)):
            roles = " or ".join(self.vocabulary.chats.options.roles) if self.roles else ""
            raise InputError(
                f"{self.documents.name} holds no "
                + (f"turn of the role {roles}" if roles else self.vocabulary.reads)
            )
        tokens, documents = np.stack(rows, 1)
        return Packed(tokens, documents)

    def training(self, epoch: int) -> Iterator[np.ndarray]:
        return (tokens for tokens, _ in self.training_with_documents(epoch))

    def training_with_documents(self, epoch: int) -> Iterator[np.ndarray]:
        """Each is [2, length]: ids, and the keys of their documents."""
        rows, rng = self._packed(self._training_pieces(epoch)), np.random.default_rng([self.seed, epoch, 2])
        return shuffled(rows, self.buffered_tokens, lambda row: row.shape[1], rng)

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
        pieces = shuffled(pieces, BUFFERED_CHARACTERS, self._room_for, rng)
        # By the first piece, a whole buffer has been read.
        head = list(itertools.islice(pieces, 1))
        if not self._is_settled:
            self._is_settled, self.holds_chats = True, bool(self.roles) and self.vocabulary.stands_alone([])
            self.length = self._chat_length if self.holds_chats and self._chat_length else self.length
        return itertools.chain(head, pieces)

    def _room_for(self, piece: Piece) -> int:
        return piece.size + 64

    def _to_score(self, pieces: Iterable[Piece]) -> Iterator[np.ndarray]:
        return self._packed(pieces)

    def _pieces(self, parts: Callable[[Piece], list[Piece]], rng: np.random.Generator) -> Iterator[Piece]:
        def cut(document: Document) -> Iterator[Piece]:
            if isinstance(document, list):
                self.roles.update(str(message.get("role")).lower() for message in document)
            return (piece for part in parts(whole(document)) for piece in in_pieces(part, self._longest))

        return self.documents.read(rng, cut)

    def _packed(self, pieces: Iterable[Piece]) -> Iterator[np.ndarray]:
        """Each is [2, length]: ids, and the keys of their documents."""
        pieces, opener, rest = iter(pieces), self.vocabulary.padding, np.empty((2, 0), np.int64)

        def opened(rows: np.ndarray) -> Iterator[np.ndarray]:
            rows = rows.reshape(2, -1, self.length - 1).swapaxes(0, 1)
            return (np.concatenate([[[opener], row[1, :1]], row], 1) for row in rows)

        while group := list(first(pieces, TOKENISED_AT_ONCE)):
            parts = [rest]
            for piece, ids in zip(group, self._encode([piece.content for piece in group]), strict=True):
                if self.vocabulary.stands_alone(piece.content):
                    yield from self._own_rows(piece, ids)
                else:
                    parts.append(np.stack([np.append(ids, opener), np.full(len(ids) + 1, piece.document)]))
            self._report()
            rest = np.concatenate(parts, 1)
            filled = rest.shape[1] - rest.shape[1] % (self.length - 1)
            yield from opened(rest[:, :filled])
            rest = rest[:, filled:]
        if rest.shape[1] > 1:
            # The last token is BOS, so this pads with it.
            yield from opened(np.pad(rest, ((0, 0), (0, self.length - 1 - rest.shape[1])), "edge"))

    def _own_rows(self, piece: Piece, ids: np.ndarray) -> Iterator[np.ndarray]:
        if isinstance(piece.content, list):
            # Its end would make no sense without its start.
            self._chats.update(packed=1, cut=len(ids) > self.length)
            ids = ids[: self.length]
        for own in self.vocabulary.rows(piece.content, ids, self.length):
            if len(ids) and (own >= 0).any():
                yield self._filled(piece, own)

    def _filled(self, piece: Piece, ids: np.ndarray) -> np.ndarray:
        row = np.array([[self.vocabulary.padding], [piece.document]]).repeat(self.length, 1)
        row[0, : len(ids)] = ids
        return row

    def _encode(self, documents: list[Document]) -> list[np.ndarray]:
        if not self._has_checked_ids and any(isinstance(each, np.ndarray) for each in documents):
            for name in self.documents.tokenizers():
                self.vocabulary.check_same(name, self.documents.name)
            self._has_checked_ids = True
        try:
            return self.vocabulary.encode(documents)
        except RejectedChat:
            return list(map(self._encode_or_skip, documents))

    def _encode_or_skip(self, document: Document) -> np.ndarray:
        """One odd conversation must not end a long run."""
        try:
            return self.vocabulary.encode([document])[0]
        except RejectedChat as error:
            self._chats["rejected"] += 1
            self._rejection = str(error)
            return np.empty(0, np.int64)

    def _report(self) -> None:
        """Each kind of loss is told once, with its share so far."""
        packed, cut, rejected = (self._chats[name] for name in ("packed", "cut", "rejected"))
        if 2 * rejected > packed:
            raise InputError(self._rejection)
        if rejected and "rejected" not in self._said:
            note(f"Of the first {packed:,} conversations, {rejected:,} are left out: {self._rejection}")
        if cut and "cut" not in self._said:
            note(f"{cut:,} of the first {packed:,} conversations lose their ends to --context {self.length}.")
        self._said |= {name for name, count in self._chats.items() if count}
