"""Loading Hugging Face models without running any of their code."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

from isotrope.errors import InputError, explained
from isotrope.fingerprints import fingerprint
from isotrope.paths import expanded
from isotrope.text.vocabulary import Vocabulary


def model_identity(name: str) -> Any:
    """A Hub id, or the content of a folder."""
    folder = expanded(name)
    if not folder.is_dir():
        if folder.is_absolute() or name.startswith("."):
            raise InputError(f"cannot load the model '{name}': there is no such folder")
        return name
    return {
        "content": fingerprint(
            sorted(f for f in folder.iterdir() if f.suffix in (".json", ".safetensors", ".bin"))
        )
    }


class ModelFiles:
    """What is known of a model before its weights are fetched, so that mistakes show early."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        import transformers

        folder = expanded(name)
        self.name = str(folder.resolve()) if folder.is_dir() else name
        self._revision = revision
        self._options = {"revision": revision, "trust_remote_code": False}
        with explained(f"cannot load the model '{name}'", Exception), _hushed():
            self.config = transformers.AutoConfig.from_pretrained(self.name, **self._options)
            if type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or _is_encoder(self.config):
                raise InputError(f"'{name}' is not a causal language model")
            with torch.device("meta"):
                self.skeleton = transformers.AutoModelForCausalLM.from_config(
                    self.config, trust_remote_code=False
                )
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **self._options)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise InputError(f"the model '{name}' comes without a tokenizer")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.skeleton.get_input_embeddings().weight.shape[0])

    @property
    def longest(self) -> int:
        """The longest context that the model takes."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or 2**31

    def check_context(self, length: int) -> None:
        if length > self.longest:
            raise InputError(f"--context {length} is above the model's limit, {self.longest}")

    @property
    def revision(self) -> str | None:
        """The commit of a model from the Hub."""
        if Path(self.name).is_dir():
            return None
        cached = try_to_load_from_cache(self.name, "config.json", revision=self._revision)
        return Path(cached).parent.name if isinstance(cached, str) else self._revision

    @cached_property
    def content(self) -> str | None:
        """The fingerprint of a model in a folder."""
        identity = model_identity(self.name)
        return identity["content"] if isinstance(identity, dict) else None

    def load(self) -> Any:
        import transformers

        # The default attention kernel silently skips Gemma 2's cap on attention logits.
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        options = self._options | ({"attn_implementation": "eager"} if capped else {})
        with explained(f"cannot load the model '{self.name}'", Exception), _hushed():
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, dtype=torch.float32, output_loading_info=True, **options
            )
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"the model '{self.name}' has no weights for {missing[0]}")
        return model.eval().requires_grad_(False)


def _is_encoder(config: Any) -> bool:
    return config.is_encoder_decoder or any(
        name.endswith("ForMaskedLM") for name in config.architectures or ()
    )


@contextmanager
def _hushed() -> Iterator[None]:
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    # The bar for reading weights is noise; the Hub's bar for downloads is not.
    bars, logging._tqdm_active = logging._tqdm_active, False
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging._tqdm_active = bars
