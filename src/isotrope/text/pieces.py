"""Documents, known by their content, and the pieces that long ones are cut into."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from isotrope.media.item import Item

CHARACTERS_PER_TOKEN = 4
# Added to a document's key, these give the keys of its first nine tenths and of its last tenth.
BEGINNING, END = 1, 2

# Text, token ids, a chat's messages, or an image or a recording.
Document = str | np.ndarray | list[dict[str, Any]] | Item


class Piece(NamedTuple):
    content: Document
    document: int  # the key of the document that it is from
    document_size: int  # in characters

    @property
    def size(self) -> int:
        return characters(self.content)


def characters(document: Document) -> int:
    if isinstance(document, list):
        return len(str(document))
    return len(document) * (1 if isinstance(document, str) else CHARACTERS_PER_TOKEN)


def key_of(document: Document) -> int:
    """The same for a copy in any file format. Saved SAEs hold these keys, so this may never change."""
    if isinstance(document, np.ndarray):
        content = document.astype("<i8").tobytes()
    elif isinstance(document, Item):
        content = document.encode()
    elif isinstance(document, str):
        content = document.strip().replace("\r\n", "\n").encode(errors="replace")
    else:
        content = json.dumps(
            [[each.get("role"), each.get("content")] for each in document], default=str
        ).encode()
    return key_of_bytes(content)


def key_of_bytes(content: bytes | memoryview) -> int:
    return xxh3_64_intdigest(content) >> 3 << 2


def whole(document: Document) -> Piece:
    return Piece(document, key_of(document), characters(document))


def beginning_and_end(piece: Piece) -> list[Piece]:
    """A whole document as two of their own. A chat is never cut."""
    content, cut = piece.content, len(piece.content) - len(piece.content) // 10
    if isinstance(content, list):
        return [piece]
    if isinstance(content, str):
        cut = max(content.find(" ", cut, cut + 100), cut)
    parts = (content[:cut], BEGINNING), (content[cut:], END)
    return [Piece(part, piece.document + which, characters(part)) for part, which in parts]


def in_pieces(piece: Piece, longest: int) -> Iterator[Piece]:
    """Of at most `longest` characters, because one book must not fill the shuffle buffer."""
    content = piece.content
    if isinstance(content, list):
        yield piece
        return
    start, most = 0, longest if isinstance(content, str) else longest // CHARACTERS_PER_TOKEN
    while start < len(content):
        stop = start + most
        if isinstance(content, str) and stop < len(content):
            gap = content.rfind(" ", start + most // 2, stop)
            stop = gap if gap > 0 else stop
        part = content[start:stop]
        if not (isinstance(part, str) and part.isspace()):
            yield Piece(part, piece.document, piece.document_size)
        start = stop


def first(pieces: Iterable[Piece], size: float) -> Iterator[Piece]:
    """Up to and with the one that reaches this many characters."""
    for piece in pieces:
        yield piece
        if (size := size - piece.size) <= 0:
            return


def total_size(pieces: Iterable[Piece]) -> int:
    return sum(piece.size for piece in pieces)
