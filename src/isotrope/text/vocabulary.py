"""A model's tokenizer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from isotrope.errors import InputError, explained
from isotrope.text.chats import ChatOptions, Chats
from isotrope.text.pieces import Document

# Tuned models rename a few reserved tokens.
MOST_RENAMED = 0.01


class Vocabulary:
    """A tokenizer, with the ids that open a context and that are never trained on.

    A model without a tokenizer reads ids as they are, so nothing opens its contexts.
    """

    def __init__(self, tokenizer: Any, size: int, config: Any, chat: ChatOptions | None = None) -> None:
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
        if self.tokenizer is None and not all(isinstance(each, np.ndarray) for each in documents):
            raise InputError("the model comes without a tokenizer, so it cannot read text; give it token ids")
        texts = {
            i: self.chats.text(each) if isinstance(each, list) else each
            for i, each in enumerate(documents)
            if not isinstance(each, np.ndarray)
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
