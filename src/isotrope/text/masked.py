"""The tokenizer of a masked language model, which reads a text both ways."""

from typing import Any

import numpy as np
from torch import Tensor

from isotrope.errors import InputError
from isotrope.text.chats import ChatOptions
from isotrope.text.padding import token_ids
from isotrope.text.pieces import Document
from isotrope.text.vocabulary import Vocabulary

# No language has so few tokens, and a protein is best read whole.
MOST_RESIDUES, PROTEIN_CONTEXT = 64, 1024


class MaskedVocabulary(Vocabulary):
    """Each text has rows of its own, between the tokens that the model expects, such as [CLS] and [SEP]."""

    is_causal = False

    def __init__(self, tokenizer: Any, size: int, config: Any, chat: ChatOptions | None = None) -> None:
        if tokenizer is None or tokenizer.pad_token_id is None:
            raise InputError("a masked language model needs a tokenizer that has a padding token")
        super().__init__(tokenizer, size, config, chat)
        framed = tokenizer(tokenizer.pad_token)["input_ids"]
        middle = framed.index(tokenizer.pad_token_id)
        self._before, self._after = framed[:middle], framed[middle + 1 :]
        self.opener, self.padding, self.special = None, tokenizer.pad_token_id, list(dict.fromkeys(framed))
        self.longest = min(self.longest, tokenizer.model_max_length)
        # RoBERTa and ESM count their positions from past the padding token's id.
        self.longest -= 2 * (self.longest in (514, 1026))
        if size <= MOST_RESIDUES:
            self.reads, self.default_context = "proteins", PROTEIN_CONTEXT

    def rows(self, document: Document, ids: np.ndarray, length: int) -> list[np.ndarray]:
        if (room := length - len(self._before) - len(self._after)) < 1:
            raise InputError(f"--context {length} leaves no room between the model's special tokens")
        # Ids may come with those tokens already.
        ids = ids[~np.isin(ids, self.special)]
        parts = (ids[start : start + room] for start in range(0, len(ids) or 1, room))
        return [np.concatenate([self._before, part, self._after]).astype(np.int64) for part in parts]

    def inputs(self, tokens: Tensor) -> dict[str, Any]:
        return {"input_ids": token_ids(tokens), "attention_mask": (tokens != self.padding).long()}
