"""Which source of activations a training config means."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from isotrope.activations.arrays import array_files, in_memory, on_disk
from isotrope.activations.from_arrays import ArraySource
from isotrope.activations.from_iterables import IterableSource
from isotrope.activations.from_model import ModelSource, sources_side_by_side
from isotrope.activations.model_and_data import reopened, text_identity
from isotrope.activations.source import Source
from isotrope.activations.store import Store, store_in
from isotrope.config import MODEL_ONLY, NOT_SYNTHETIC, TrainConfig
from isotrope.errors import InputError
from isotrope.fingerprints import fingerprint
from isotrope.migrations import VERSION_1_DEFAULTS, read_record
from isotrope.simulation.features import SyntheticSource
from isotrope.training.end_to_end import EndToEnd
from isotrope.training.presets import text_options
from isotrope.training.run import RECORD as RUN_RECORD


def is_paths(value: Any) -> bool:
    names = value if isinstance(value, list | tuple) else [value]
    return bool(names) and all(isinstance(name, str | os.PathLike) for name in names)


class SourceSpec:
    """`identity` is quick and tells one supply from another. `open` does the slow part."""

    open: Callable[[], Source]

    def __init__(self, config: TrainConfig, given: Any = None) -> None:
        self._identity: dict[str, Any] = {}
        self._iterable: IterableSource | None = None
        self.reads_text = given is None and not config.activations and not config.synthetic
        if self.reads_text:
            if config.model is None or config.layer is None:
                raise InputError(
                    "give --model and --layer, or --activations, or --synthetic; "
                    f"{config.out} holds no run that names them"
                )
            self.text = text_options(config)
            self._identity, self.open = text_identity(config), partial(ModelSource, self.text)
        elif config.synthetic:
            if given is not None or config.activations:
                raise InputError("give --synthetic or --activations, not both")
            _refuse_unused(config, *NOT_SYNTHETIC)
            self.open = partial(SyntheticSource, config, config.order_seed, config.held_out_tokens)
        else:
            # The closing phase reads a store's text again, which may have moved.
            _refuse_unused(
                config, *(name for name in MODEL_ONLY if name != "data" or not config.closing_tokens)
            )
            content = self._from_files(config) if given is None else self._from_python(given, config)
            self._identity = {"activations": {"content": content}}

    def identity(self, out: Path | None = None) -> dict[str, Any]:
        """`out` is the folder of a run, which may have recorded these very data with other noise."""
        if self._iterable and out:
            recorded = read_record(path).get("settings", {}) if (path := out / RUN_RECORD).exists() else {}
            return {"activations": self._iterable.identity(recorded.get("activations"))}
        return self._identity

    def _from_files(self, config: TrainConfig) -> str:
        if folder := store_in(config.activations):
            _refuse_unused(config, "held_out_tokens", "max_norm_ratio")
            store = Store(folder, config.order_seed)
            if config.transcode and not store.layout.transcodes:
                raise InputError(f"{folder} holds no module's input; collect it with --transcode")
            if config.is_joint and (not store.layout.is_joint or store.layout.transcodes != config.transcode):
                kind = config.changed("crosscode", "cross_layer")[0]
                raise InputError(f"{folder} is for {store.layout.kind}; collect it with {kind}")
            self.open = lambda: store
            return store.fingerprint()
        _refuse_joint(config)
        files = array_files(config.activations)
        self.open = partial(ArraySource, [on_disk(file) for file in files], config)
        return fingerprint(files)

    def _from_python(self, given: Any, config: TrainConfig) -> str:
        _refuse_joint(config)
        source: ArraySource | IterableSource
        if isinstance(given, Tensor | np.ndarray):
            source = ArraySource([in_memory(given)], config)
        elif isinstance(given, Iterable):
            source = self._iterable = IterableSource(given, config)
        else:
            raise InputError(
                f"activations should be paths, a tensor or batches, not a {type(given).__name__}"
            )
        self.open = lambda: source
        return source.fingerprint()


def open_together(specs: Sequence[SourceSpec]) -> Sequence[Source]:
    """One source, or several layers of a model."""
    return sources_side_by_side([spec.text for spec in specs]) if len(specs) > 1 else [specs[0].open()]


def _refuse_joint(config: TrainConfig) -> None:
    if given := config.changed("crosscode", "cross_layer"):
        raise InputError(
            f"{given[0]} needs rows that line up: give --model, or one folder that collect {given[0]} wrote"
        )


def end_to_end_for(source: Source, config: TrainConfig, batch_size: int) -> EndToEnd:
    """The model and the text behind a source."""
    closing = (
        EndToEnd(source.hooked, source.contexts)
        if isinstance(source, ModelSource)
        else _behind(source, config)
    )
    closing.hooked.files.check_causal("--closing-tokens")
    if batch_size % (context := closing.contexts.length) and not closing.contexts.holds_chats:
        raise InputError(f"--closing-tokens needs a --batch-size of whole contexts, a multiple of {context}")
    closing.prepare(config.precision)
    return closing


def _behind(source: Source, config: TrainConfig) -> EndToEnd:
    if not isinstance(source, Store):
        raise InputError(
            "--closing-tokens needs a model: train from one, or from a folder that collect wrote"
        )
    try:
        hooked, contexts = reopened(source, config.device, config.data if config.changed("data") else ())
    except InputError as error:
        needs = f"--closing-tokens needs the model and the text behind {source.folder}"
        raise InputError(f"{needs}: {error}; if the text has moved, give --data") from None
    return EndToEnd(hooked, contexts)


def _refuse_unused(config: TrainConfig, *names: str) -> None:
    # A job of format version 1 recorded that version's defaults.
    unset = VERSION_1_DEFAULTS if config.data_version == 1 else {}
    if unused := config.changed(*(name for name in names if getattr(config, name) != unset.get(name))):
        raise InputError(f"{unused[0]} has no effect on these activations; leave it out")
