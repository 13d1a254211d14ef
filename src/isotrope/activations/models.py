"""Loading Hugging Face models without running any of their code."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn

from isotrope.activations.model_parts import blocks_path, is_matrix, is_within
from isotrope.errors import InputError, explained
from isotrope.fingerprints import fingerprint
from isotrope.paths import expanded
from isotrope.storage import read_json
from isotrope.text.chats import ChatOptions
from isotrope.text.vocabulary import Vocabulary

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
)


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

    def __init__(self, name: str, revision: str | None = None, chat: ChatOptions | None = None) -> None:
        import transformers

        folder = expanded(name)
        self.name = str(folder.resolve()) if folder.is_dir() else name
        self._revision, self._chat = revision, chat
        self._options = {"revision": revision, "trust_remote_code": False}
        with explained(f"cannot load the model '{name}'", Exception), _hushed():
            self.config = transformers.AutoConfig.from_pretrained(self.name, **self._options)
            if type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or _is_encoder(self.config):
                raise InputError(f"'{name}' is not a causal language model")
            self.stated_dtype = self.config.dtype
            with torch.device("meta"), torch.inference_mode(False):
                self.skeleton = transformers.AutoModelForCausalLM.from_config(
                    self.config, trust_remote_code=False, dtype=torch.float32
                )
        self.blocks = blocks_path(self.skeleton)
        self.depth = len(self.skeleton.get_submodule(self.blocks))
        self.tokenizer = self._tokenizer()

    def _tokenizer(self) -> Any:
        """None for a model that reads token ids alone, such as one of a game's moves."""
        import transformers

        with explained(f"cannot load the tokenizer of '{self.name}'", Exception), _hushed():
            if any(map(self._file, _TOKENIZER_FILES)):
                return transformers.AutoTokenizer.from_pretrained(self.name, **self._options)
        return None

    def _file(self, name: str) -> str | None:
        from transformers.utils import cached_file

        options = {
            "_raise_exceptions_for_missing_entries": False,
            "_raise_exceptions_for_connection_errors": False,
        }
        return cached_file(self.name, name, revision=self._revision, **options)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        size = self.skeleton.get_input_embeddings().weight.shape[0]
        return Vocabulary(self.tokenizer, size, self.config.get_text_config(), self._chat)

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

    @cached_property
    def _matrix_types(self) -> tuple[torch.dtype, set[int]]:
        """The type of most of the stored weights, and the sizes of the matrices that have another.

        From the files themselves, since a config may name a type that would round them.
        """
        from transformers.modeling_utils import load_state_dict

        with explained(f"cannot load the model '{self.name}'", Exception), _hushed():
            tensors = [
                each for file in self._weight_files() for each in load_state_dict(file, "meta").values()
            ]
        matrices = list(filter(is_matrix, tensors))
        sizes = Counter[torch.dtype]()
        for each in matrices:
            sizes[each.dtype] += each.numel()
        usual = max(sizes, key=sizes.__getitem__, default=torch.float32)
        return usual, {each.numel() for each in matrices if each.dtype != usual}

    def _weight_files(self) -> list[Any]:
        for name in "model.safetensors", "pytorch_model.bin":
            if whole := self._file(name):
                return [whole]
            if index := self._file(f"{name}.index.json"):
                shards = {
                    shard: self._file(shard) for shard in set(read_json(Path(index))["weight_map"].values())
                }
                if missing := sorted(shard for shard, file in shards.items() if not file):
                    raise InputError(f"cannot load the model '{self.name}': cannot get {missing[0]}")
                return list(shards.values())
        raise InputError(
            f"cannot load the model '{self.name}': cannot get model.safetensors or pytorch_model.bin"
        )

    def narrow(self, model: nn.Module) -> None:
        """Gives the matrices of a model without weights the types in which they are stored."""
        usual, others = self._matrix_types
        for parameter in model.parameters():
            if is_matrix(parameter) and parameter.numel() not in others:
                parameter.data = parameter.data.to(usual)

    def load(self, wanted: Collection[int]) -> Any:
        """The model with only these blocks. Matrices keep their type, and the rest becomes float32.

        Where it can, `transformers` maps the files, so what is never used is never read.
        """
        kind, files = type(self.skeleton), self

        def build(model: Any, *args: Any, **keywords: Any) -> None:
            kind.__init__(model, *args, **keywords)
            files.narrow(model)
            tied = [name for pair in getattr(model, "all_tied_weights_keys", {}).items() for name in pair]
            blocks = model.get_submodule(files.blocks)
            for i in set(range(len(blocks))) - set(wanted):
                if not any(is_within(name, f"{files.blocks}.{i}") for name in tied):
                    blocks[i] = nn.Identity()

        # `transformers` looks up how to convert a checkpoint by the class's name and module.
        partial_kind: Any = type(kind.__name__, (kind,), {"__init__": build, "__module__": kind.__module__})
        # Kernels from the Hub are code from elsewhere too.
        options = {"revision": self._revision, "use_kernels": False, "output_loading_info": True}
        # The default attention kernel silently skips Gemma 2's cap on attention logits.
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        options |= {"attn_implementation": "eager"} if capped else {}  # type: ignore[dict-item]
        with explained(f"cannot load the model '{self.name}'", Exception), _hushed():
            model, report = partial_kind.from_pretrained(
                self.name, config=self.skeleton.config, dtype=torch.float32, **options
            )
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"the model '{self.name}' has no weights for {missing[0]}")
        return model.eval().requires_grad_(False)


class LoadedFiles(ModelFiles):
    """Of a model that the user has loaded, and may have changed. So its name proves nothing."""

    revision = content = None

    def __init__(self, model: Any, tokenizer: Any, chat: ChatOptions | None) -> None:
        self.skeleton, self.config, self.name = model, model.config, model.name_or_path
        self._revision, self._chat, self._options = None, chat, {"trust_remote_code": False}
        self.blocks = blocks_path(model)
        self.depth = len(model.get_submodule(self.blocks))
        self.tokenizer = tokenizer or (self._tokenizer() if self.name else None)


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
