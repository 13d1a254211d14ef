"""A model's tokenizer."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from isotrope.errors import InputError, explained
from isotrope.media.item import Item
from isotrope.text.chats import ChatOptions, Chats
from isotrope.text.padding import by_length, probe_tokens, token_ids
from isotrope.text.pieces import Document

# Tuned models rename a few reserved tokens.
MOST_RENAMED = 0.01


class Vocabulary:
    """A tokenizer, with the ids that open a context and that are never trained on.

    A model without a tokenizer reads ids as they are, so nothing opens its contexts.
    Masked language models, images and sounds have subclasses.
    """

    reads, is_causal, default_context = "text", True, 128
    leading_tokens = 0  # class and register tokens
    most_rows, chunks_ahead = sys.maxsize, 0  # to be made before they are read, and on a CPU in a thread

    def __init__(self, tokenizer: Any, size: int, config: Any, chat: ChatOptions | None = None) -> None:
        self.longest: int = getattr(config, "max_position_embeddings", None) or 2**31
        self.tokenizer, self.size, self.chats = tokenizer, size, Chats(tokenizer, chat or ChatOptions())
        self.opener: int | None = None
        if tokenizer is None:
            self.special = special_ids_of(config)
        else:
            self.opener, self.special = self._special_tokens(config)
        self.padding = -1 if self.opener is None else self.opener

    def _special_tokens(self, config: Any) -> tuple[int, list[int]]:
        """Chat models name their turn markers BOS and EOS. These are to be learnt, and open no document."""
        tokenizer = self.tokenizer
        named = [getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")]
        openers: list[Any] = [
            named[0],
            getattr(config, "bos_token_id", None),
            *named[1:],
            tokenizer.unk_token_id,
        ]
        openers = [each for each in openers if each is not None and each in tokenizer.all_special_ids]
        if not openers:
            raise InputError("the model's tokenizer has no BOS, EOS or padding token to open a context with")
        opener = min(openers, key=self.chats.marks_every_turn)
        others = (each for each in named if each is not None and not self.chats.marks_turns(each))
        return opener, list(dict.fromkeys([opener, *others]))

    def stands_alone(self, document: Document) -> bool:
        """Whether it takes a context of its own, from the first position on, as when the model is used."""
        return isinstance(document, list) or self.opener is None

    def encode(self, documents: Sequence[Document]) -> list[np.ndarray]:
        """Token ids. Those that are to be packed come without a leading BOS."""
        if any(isinstance(each, Item) for each in documents):
            raise InputError(f"the model reads {self.reads}, not images or sounds")
        if self.tokenizer is None and not all(isinstance(each, np.ndarray) for each in documents):
            raise InputError("the model comes without a tokenizer, so it cannot read text; give it token ids")
        texts = {
            i: self.chats.text(each) if isinstance(each, list) else each
            for i, each in enumerate(documents)
            if isinstance(each, str | list)
        }
        # JSON can hold half a surrogate pair, which tokenizers refuse.
        texts = {i: text.encode(errors="replace").decode() for i, text in texts.items()}
        by_role = bool(self.chats.options.roles) and any(isinstance(each, list) for each in documents)
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        encoded = (
            self.tokenizer(list(texts.values()), return_offsets_mapping=by_role, **options) if texts else {}
        )
        places, rows = {i: place for place, i in enumerate(texts)}, []
        for i, document in enumerate(documents):
            row = np.asarray(encoded["input_ids"][places[i]] if i in texts else document, np.int64)
            if len(row) and not 0 <= row.min() <= row.max() < self.size:
                raise InputError(f"the data has token ids outside the model's vocabulary of {self.size:,}")
            if by_role and isinstance(document, list):
                offsets = np.array(encoded["offset_mapping"][places[i]])
                row = np.where(self.chats.counted(document, texts[i], offsets, row), row, ~row)
            opened = len(row) and row[0] == self.opener and not self.stands_alone(document)
            rows.append(row[1:] if opened else row)
        return rows

    def rows(self, document: Document, ids: np.ndarray, length: int) -> list[np.ndarray]:
        """Of a document by itself, without padding."""
        opener = [] if self.stands_alone(document) else [self.padding]
        starts = range(0, len(ids) or 1, room := length - len(opener))
        return [np.concatenate([opener, ids[start : start + room]]).astype(np.int64) for start in starts]

    def contexts(self, documents: Sequence[Any], length: int) -> Iterator[Iterable[np.ndarray]]:
        """The `rows` of each."""
        return (self.rows(*pair, length) for pair in zip(documents, self.encode(documents), strict=True))

    def check_context(self, length: int) -> None:
        if length > self.longest:
            raise InputError(f"--context {length} is above the model's limit, {self.longest}")

    def prepare(self, tokens: Tensor) -> None:
        """These rows are about to be read."""

    def batches(self, tokens: Tensor, size: int) -> Iterator[tuple[Tensor, slice]]:
        """Indices of the parts that the model is to read at once."""
        return by_length(tokens, self.padding, size)

    def inputs(self, tokens: Tensor) -> dict[str, Any]:
        """The model's arguments for a batch."""
        return {"input_ids": token_ids(tokens)}

    def positions(self, tokens: Tensor) -> int:
        """How many the model has for each row of a batch."""
        return tokens.shape[1]

    def without_damaged(self, tokens: Tensor) -> tuple[Tensor, int]:
        """Of ids that have been read, those of damaged files no longer count. With the number of those."""
        return tokens, 0

    def probe(self, model: Any) -> Tensor:
        return probe_tokens(model)

    def check_same(self, name: str, data: str) -> None:
        """That ids from the named tokenizer mean to the model what they meant to it."""
        import transformers

        if self.tokenizer is None or name == self.tokenizer.name_or_path:
            return
        context = f"{data} holds ids from the tokenizer '{name}', as its sae_lens.json says"
        with explained(
            f"{context}; delete that file if it is the model's, for it cannot be loaded", Exception
        ):
            theirs = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False).get_vocab()
        own = self.tokenizer.get_vocab()
        if sum(own.get(token) != number for token, number in theirs.items()) > MOST_RENAMED * len(theirs):
            raise InputError(f"{context}, and the model has another; give the text instead")


def special_ids_of(config: Any) -> list[int]:
    """BOS, EOS and padding, as far as a text model's config knows them."""
    named = (getattr(config, f"{name}_token_id", None) for name in ("bos", "eos", "pad"))
    ids = [each for value in named if value is not None for each in np.ravel(value).tolist()]
    return [each for each in dict.fromkeys(ids) if 0 <= each < config.vocab_size]
