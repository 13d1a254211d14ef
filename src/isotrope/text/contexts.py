"""Documents shuffled, split into held-out and training text, and packed into contexts."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from isotrope.errors import InputError, explained
from isotrope.text.documents import Document, Documents
from isotrope.text.shuffling import shuffled

CHARACTERS_PER_TOKEN = 4
BUFFERED_CHARACTERS = 2**26
BUFFERED_TOKENS = 2**18
TOKENISED_AT_ONCE = 2**18  # characters


def _characters(document: Document) -> int:
    if isinstance(document, list):
        return len(str(document))
    return len(document) * (1 if isinstance(document, str) else CHARACTERS_PER_TOKEN)


def _key(document: Document) -> bytes:
    is_tokens = isinstance(document, np.ndarray)
    return hashlib.blake2b(document.tobytes() if is_tokens else json.dumps(document).encode()).digest()  # type: ignore[union-attr]


class Vocabulary:
    """A tokenizer, with the ids that open a context and that are never trained on."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.tokenizer, self.size = tokenizer, size
        ids = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
        self.special: list[int] = [each for each in ids if each is not None]
        if not self.special:
            raise InputError("the model's tokenizer has no BOS, EOS or padding token to open a context with")
        self.opener = self.special[0]

    def encode(self, documents: list[Any]) -> list[np.ndarray]:
        """Token ids, without a leading BOS."""
        with explained("cannot apply the model's chat template", Exception):
            documents = [
                self.tokenizer.apply_chat_template(each, tokenize=False) if isinstance(each, list) else each
                for each in documents
            ]
        # JSON can hold half a surrogate pair, which tokenizers refuse.
        texts = [each.encode(errors="replace").decode() for each in documents if isinstance(each, str)]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        encoded = iter(self.tokenizer(texts, **options)["input_ids"] if texts else [])
        rows = [np.asarray(next(encoded) if isinstance(each, str) else each, np.int64) for each in documents]
        for row in rows:
            if len(row) and not 0 <= row.min() <= row.max() < self.size:
                raise InputError(f"the data has token ids outside the model's vocabulary of {self.size:,}")
        return [row[1:] if len(row) and row[0] == self.opener else row for row in rows]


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
        self._held_out = self._set_aside(held_out_tokens) if held_out_tokens else []
        self._held_out_keys = set(map(_key, self._held_out))

    def _set_aside(self, tokens: int) -> list[Document]:
        """Whole documents, known by their content, so that no copy of one is trained on in any epoch."""
        head = list(_first(self._shuffled(epoch=0), 10 * tokens * CHARACTERS_PER_TOKEN))
        if not head:
            raise InputError(f"{self.documents.name} holds no text")
        held_out = list(_first(head, sum(map(_characters, head)) // 10))
        if set(map(_key, held_out)).issuperset(map(_key, head)):
            raise InputError(f"{self.documents.name} has too little text to set some aside for scoring")
        return held_out

    def held_out(self, length: int) -> np.ndarray:
        """[rows, length], in the order packed."""
        return self._stacked(self._packed(self._held_out, length))

    def first(self, rows: int) -> np.ndarray:
        """Up to that many rows from all of the text, the held-out part first."""
        return self._stacked(itertools.islice(self._packed(self._shuffled(epoch=0), self.length), rows))

    def _stacked(self, rows: Iterable[np.ndarray]) -> np.ndarray:
        if not (rows := list(rows)):
            raise InputError(f"{self.documents.name} holds no text")
        return np.stack(rows)

    def training(self, epoch: int) -> Iterator[np.ndarray]:
        documents = (each for each in self._shuffled(epoch) if _key(each) not in self._held_out_keys)
        return shuffled(
            self._packed(documents, self.length),
            BUFFERED_TOKENS,
            len,
            np.random.default_rng([self.seed, epoch, 2]),
        )

    def _shuffled(self, epoch: int) -> Iterator[Document]:
        longest = max(2048, 8 * self.length) * CHARACTERS_PER_TOKEN
        documents = self.documents.read(np.random.default_rng([self.seed, epoch, 0]), longest)
        rng = np.random.default_rng([self.seed, epoch, 1])
        return shuffled(documents, BUFFERED_CHARACTERS, lambda each: _characters(each) + 64, rng)

    def _packed(self, documents: Iterable[Document], length: int) -> Iterator[np.ndarray]:
        opener, room = np.array([self.vocabulary.opener]), length - 1
        documents = iter(documents)
        rest = opener[:0]
        while group := list(_first(documents, TOKENISED_AT_ONCE)):
            rest = np.concatenate(
                [rest, *(part for ids in self.vocabulary.encode(group) for part in (ids, opener))]
            )
            whole = len(rest) - len(rest) % room
            yield from (np.concatenate([opener, row]) for row in rest[:whole].reshape(-1, room))
            rest = rest[whole:]
        if len(rest) > 1:
            yield np.concatenate([opener, rest, opener.repeat(room - len(rest))])


def _first(documents: Iterable[Document], characters: int) -> Iterator[Document]:
    for document in documents:
        yield document
        if (characters := characters - _characters(document)) <= 0:
            return
