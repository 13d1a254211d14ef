"""The model and the data that the options name."""

from collections.abc import Sequence
from typing import Any

import torch

from isotrope.activations.encoders import kind_of_model
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.joint_model import hooked_at, model_files
from isotrope.activations.models import ModelFiles, model_config, model_identity
from isotrope.activations.store import Store
from isotrope.activations.version_1 import layer_in_version_1
from isotrope.config import CollectConfig, ModelOptions, SourceOptions
from isotrope.devices import use_device
from isotrope.errors import InputError
from isotrope.fingerprints import fingerprint
from isotrope.jobs import agree
from isotrope.media.contexts import ItemContexts
from isotrope.media.item import SUFFIXES
from isotrope.media.items import Items, media_under
from isotrope.paths import expanded
from isotrope.resources import check_memory
from isotrope.text.chats import ChatOptions
from isotrope.text.contexts import Contexts
from isotrope.text.documents import Documents
from isotrope.text.version_1 import ContextsV1, DocumentsV1, VocabularyV1

CHAT_CONTEXT = 2048


def documents_of(options: ModelOptions, kind: str | None = None) -> Documents:
    """The model's kind says whether a folder's text or its images are meant. Looking it up takes seconds."""
    if getattr(options, "data_version", None) == 1:
        return DocumentsV1(options.data, options.text_column, options.split)
    if not kind and options.model and any(media_under(options.data)):
        kind = kind_of_model(model_config(options.model, options.revision))
    if kind not in SUFFIXES:
        return Documents(options.data, options.text_column, options.split)
    if not options.changed("data"):
        raise InputError(f"the model reads {kind}; give --data a folder or a data set of them")
    return Items(options.data, options.text_column, options.split, kind)


def text_identity(options: ModelOptions) -> dict[str, Any]:
    """The model and the data, by content where they are local."""
    identity = {"model": model_identity(options.model or ""), "data": documents_of(options).identity()}
    if options.second_model:
        identity["second_model"] = model_identity(options.second_model)
    if (template := expanded(options.chat_template or "")).exists() and options.chat_template:
        files = (
            [template]
            if template.is_file()
            else sorted(template.glob("*token*.json")) + sorted(template.glob("*.jinja"))
        )
        identity["chat_template"] = {"content": fingerprint(files)}
    return identity


def contexts_of(
    files: ModelFiles,
    options: ModelOptions,
    held_out_tokens: int | None = None,
    documents: Documents | None = None,
) -> Contexts:
    """At the length that the options give, or else one that suits the data."""
    given = options.context if "context" in options.model_fields_set else None
    files.check_context(given or 0)
    defaults = files.vocabulary.default_context, CHAT_CONTEXT
    length, for_chats = (given or min(default, files.longest) for default in defaults)
    kind = ContextsV1 if getattr(options, "data_version", None) == 1 else Contexts
    kind = ItemContexts if files.kind in SUFFIXES else kind
    documents = documents or documents_of(options, files.kind)
    return kind(documents, files.vocabulary, length, held_out_tokens, options.seed, for_chats)


def with_layers_listed[Options: SourceOptions](options: Options) -> Options:
    """In the place of 'all'. Those of one dictionary come in the model's order."""
    if options.model and options.reads_every_layer:
        layers: Any = list(range(ModelFiles(options.model, options.revision).depth))
    elif isinstance(options.layer, tuple) and options.is_joint:
        layers = list(dict.fromkeys(options.layer))
        layers = sorted(layers) if all(isinstance(each, int) for each in layers) else layers
    else:
        return options
    return options.of(options, {"layer": layers})


def layer_of(files: ModelFiles, options: SourceOptions) -> Any:
    layer: Any = options.layer or 0
    return layer_in_version_1(files, layer, options.transcode) if options.data_version == 1 else layer


def open_model_and_text(options: SourceOptions) -> tuple[HookedModel, Contexts]:
    """The model's weights are not loaded yet, so that mistakes show quickly."""
    if options.model is None or options.layer is None:
        raise InputError("give --model and --layer")
    if options.input_layer is not None and not options.transcode:
        raise InputError("--input-layer is for a transcoder; add --transcode")
    if options.is_joint and not isinstance(options.layer, tuple) and not options.second:
        wanted = "several layers, or two models" if options.crosscode else "several layers"
        raise InputError(f"{options.changed('crosscode', 'cross_layer')[0]} needs {wanted}")
    documents_of(options)  # A missing file shows at once.
    chat = ChatOptions(options.chat_template, options.roles)
    files, *_ = models = model_files(
        options.model, options.revision, chat, options.second, options.token_type
    )
    documents = documents_of(options, files.kind)
    if options.data_version == 1:
        files.vocabulary = VocabularyV1(files.tokenizer, files.vocabulary.size, files.config)
    device = use_device(options.device)
    hooked = hooked_at(models, layer_of(files, options), device, options.transcode, options.input_layer)
    # At most a tenth of the text is held out, and a token takes at least a byte.
    most = (
        sum(file.stat().st_size for file in documents.files if file.is_file()) // 10
        or options.held_out_tokens
    )
    d = files.hidden_size
    d *= len(hooked.parts) if options.changed("held_out_tokens") else 1
    check_memory(torch.device("cpu"), 8 * d * min(options.held_out_tokens, most), "--held-out-tokens")
    for part in hooked.parts:
        part.files.check_context(options.context or 0)
    return hooked, contexts_of(files, options, options.held_out_tokens, documents)


def reopened(store: Store, device: str, data: Sequence[str] = ()) -> tuple[HookedModel, Contexts]:
    """The model and the data behind a store. `data` is where that lies now, if it has moved."""
    origin, recorded = store.provenance, CollectConfig.recorded(store.folder)
    stored = {name: each for name, each in store.options.items() if name in SourceOptions.model_fields}
    stored |= {name: each for name, each in recorded.items() if name in ("data", "chat_template")}
    stored |= {"model": origin.model, "revision": origin.revision, "device": device}
    stored |= {"layer": origin.module, "input_layer": origin.input_module}
    options = SourceOptions.of(stored, {"data": data} if data else {})
    if not all(agree(store.record["settings"][name], now) for name, now in text_identity(options).items()):
        raise InputError("they have changed")
    hooked, contexts = open_model_and_text(options)
    hooked.exclusion = store.exclusion
    # If the model cannot be had, that should show early.
    hooked.front()
    return hooked, contexts
