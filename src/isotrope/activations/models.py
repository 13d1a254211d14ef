"""Loading Hugging Face models without running any of their code."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn

from isotrope.activations.encoders import CAUSAL, MASKED, encoder_of, kind_of_model, positions_of
from isotrope.activations.model_parts import blocks_path, is_matrix, is_within
from isotrope.errors import InputError, explained
from isotrope.fingerprints import fingerprint
from isotrope.media.item import IMAGES, SOUNDS
from isotrope.paths import expanded
from isotrope.storage import read_json
from isotrope.text.chats import ChatOptions
from isotrope.text.masked import MaskedVocabulary
from isotrope.text.vocabulary import Vocabulary

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
)
_UNUSED = re.compile(r"^(pooler|contact_head)\.|masked_spec_embed|mask_token")


def model_config(name: str, revision: str | None) -> Any:
    import transformers

    with explained(f"cannot load the model '{name}'", Exception), _hushed():
        place = str(folder.resolve()) if (folder := expanded(name)).is_dir() else name
        return transformers.AutoConfig.from_pretrained(place, revision=revision, trust_remote_code=False)


def kind_if_known(name: str | None, revision: str | None) -> str:
    """For planning. A model that cannot be had counts as causal, and fails when it is opened."""
    with suppress(InputError):
        return kind_of_model(model_config(name, revision)) if name else CAUSAL
    return CAUSAL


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

    tokenizer: Any

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        chat: ChatOptions | None = None,
        token_type: str | None = None,
    ) -> None:
        import transformers

        folder = expanded(name)
        self.name = str(folder.resolve()) if folder.is_dir() else name
        self._revision, self._chat, self.token_type = revision, chat, token_type
        self._options = {"revision": revision, "trust_remote_code": False}
        self.config = model_config(name, revision)
        with explained(f"cannot load the model '{name}'", Exception), _hushed():
            self.kind, self.stated_dtype = kind_of_model(self.config), self.config.dtype
            is_known = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            if self.kind == CAUSAL and (not is_known or self.config.is_encoder_decoder):
                raise InputError(
                    f"'{name}' is no causal or masked language model, and no encoder of images or sound"
                )
            auto = transformers.AutoModelForCausalLM if self.kind == CAUSAL else transformers.AutoModel
            with torch.device("meta"), torch.inference_mode(False):
                self.skeleton = auto.from_config(self.config, trust_remote_code=False, dtype=torch.float32)
        self._describe(None)

    def _describe(self, processor: Any) -> None:
        """`processor` is a tokenizer or the like, if the user gave one."""
        self.blocks = blocks_path(self.skeleton)
        self.depth = len(self.skeleton.get_submodule(self.blocks))
        if self.token_type and self.kind != IMAGES:
            raise InputError(f"--token-type is for images, which {self.name} does not read")
        if not self.name and not processor and self.kind != CAUSAL:
            raise InputError(
                f"this model has no name, so give {'tokenizer' if self.kind == MASKED else 'processor'}="
            )
        if self.kind in (CAUSAL, MASKED):
            self.tokenizer = processor or (self._tokenizer() if self.name else None)
            return
        if self._chat and any(self._chat):
            raise InputError(f"--chat-template and --roles are for text, and {self.name} reads {self.kind}")
        self.tokenizer, self.vocabulary = None, self._medium(processor)

    def _tokenizer(self) -> Any:
        """None for a model that reads token ids alone, such as one of a game's moves."""
        import transformers

        with explained(f"cannot load the tokenizer of '{self.name}'", Exception), _hushed():
            if any(map(self._file, _TOKENIZER_FILES)):
                return transformers.AutoTokenizer.from_pretrained(self.name, **self._options)
        return None

    def _medium(self, processor: Any) -> Vocabulary:
        import transformers

        extra, encoder = "images" if self.kind == IMAGES else "sound", encoder_of(self.skeleton)
        with explained(
            f"reading {self.kind} needs pip install '.[{extra}]' in isotrope's folder", ImportError
        ):
            module = import_module(f"isotrope.media.{self.kind}")
        with explained(f"cannot prepare {self.kind} for '{self.name}'", Exception), _hushed():
            if self.kind == SOUNDS:
                processor = processor or transformers.AutoFeatureExtractor.from_pretrained(
                    self.name, **self._options
                )
                return module.Sounds(getattr(processor, "feature_extractor", processor), encoder)
            processor = processor or transformers.AutoImageProcessor.from_pretrained(
                self.name, **self._options
            )
            processor = getattr(processor, "image_processor", processor)
            return module.Images(processor, encoder.config, partial(positions_of, encoder), self.token_type)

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
        kind = MaskedVocabulary if self.kind == MASKED else Vocabulary
        return kind(self.tokenizer, size, self.config.get_text_config(), self._chat)

    @property
    def hidden_size(self) -> int:
        if self.kind == CAUSAL:
            return self.skeleton.get_input_embeddings().weight.shape[1]
        return encoder_of(self.skeleton).config.hidden_size

    @property
    def longest(self) -> int:
        """The longest context that the model takes."""
        return self.vocabulary.longest

    def check_context(self, length: int) -> None:
        self.vocabulary.check_context(length)

    def check_causal(self, feature: str) -> None:
        if self.kind != CAUSAL:
            raise InputError(
                f"{feature} needs a model that predicts the next token, and {self.name} is an encoder"
            )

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
        # Neither an encoder's pooler nor what masks its input in training is ever read.
        if missing := sorted(key for key in report["missing_keys"] if not _UNUSED.search(key)):
            raise InputError(f"the model '{self.name}' has no weights for {missing[0]}")
        return model.eval().requires_grad_(False)


class LoadedFiles(ModelFiles):
    """Of a model that the user has loaded, and may have changed. So its name proves nothing."""

    revision = content = None

    def __init__(self, model: Any, processor: Any, chat: ChatOptions | None, token_type: str | None) -> None:
        self.skeleton, self.config, self.name = model, model.config, model.name_or_path
        self._revision, self._chat, self._options = None, chat, {"trust_remote_code": False}
        self.kind, self.token_type = kind_of_model(model.config), token_type
        self._describe(processor)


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
