"""A model's tokenizer."""

from typing import Any

import numpy as np

from isotrope.errors import InputError, explained

# Tuned models rename a few reserved tokens.
MOST_RENAMED = 0.01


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

    def check_same(self, name: str, data: str) -> None:
        """That ids from the named tokenizer mean to the model what they meant to it."""
        import transformers

        if name == self.tokenizer.name_or_path:
            return
        context = f"{data} holds ids from the tokenizer '{name}', as its sae_lens.json says"
        with explained(
            f"{context}; delete that file if it is the model's, for it cannot be loaded", Exception
        ):
            theirs = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False).get_vocab()
        own = self.tokenizer.get_vocab()
        if sum(own.get(token) != number for token, number in theirs.items()) > MOST_RENAMED * len(theirs):
            raise InputError(f"{context}, and the model has another; give the text instead")
