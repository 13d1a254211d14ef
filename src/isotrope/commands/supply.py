"""Which source of activations a training config means."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from isotrope.activations.arrays import in_memory, on_disk
from isotrope.activations.from_arrays import ArraySource, IterableSource
from isotrope.activations.from_model import ModelSource, text_identity
from isotrope.activations.source import Source
from isotrope.activations.store import HELD_OUT, RECORD, Store
from isotrope.config import TrainConfig
from isotrope.errors import InputError
from isotrope.paths import find_files
from isotrope.storage import digest, fingerprint
from isotrope.training.recipe import text_options

_MODEL_ONLY = "model", "layer", "revision", "data", "text_column", "split", "context"


def is_paths(value: Any) -> bool:
    names = value if isinstance(value, list | tuple) else [value]
    return bool(names) and all(isinstance(name, str | os.PathLike) for name in names)


class Supply:
    """`identity` is quick and tells one supply from another. `open` does the slow part."""

    identity: dict[str, Any]
    open: Callable[[], Source]

    def __init__(self, config: TrainConfig, given: Any = None) -> None:
        if given is None and not config.activations:
            if config.model is None or config.layer is None:
                raise InputError("give --model and --layer, or --activations")
            self.identity, self.open = text_identity(config), partial(ModelSource, text_options(config))
            return
        _refuse_idle(config, *_MODEL_ONLY)
        rest = config.held_out_tokens, config.max_norm_ratio
        if given is not None:
            source = _from_python(given, config)
            content, self.open = source.fingerprint(), lambda: source
        elif (
            len(config.activations) == 1
            and ((folder := Path(config.activations[0]).expanduser()) / RECORD).exists()
        ):
            _refuse_idle(config, "held_out_tokens", "max_norm_ratio")
            store = Store(folder, config.order_seed)
            content, self.open = (
                digest([store.record["counts"], fingerprint([folder / HELD_OUT])]),
                lambda: store,
            )
        else:
            files = find_files(config.activations, _is_array, ".npy or .safetensors files")
            if any(file.name == HELD_OUT and file.with_name(RECORD).exists() for file in files):
                raise InputError("give --activations the folder that collect wrote, and nothing else")
            content = fingerprint(files)
            self.open = partial(ArraySource, [on_disk(file) for file in files], *rest, config.order_seed)
        self.identity = {"activations": {"content": content}}


def _from_python(given: Any, config: TrainConfig) -> ArraySource | IterableSource:
    if isinstance(given, Tensor | np.ndarray):
        return ArraySource(
            [in_memory(given)], config.held_out_tokens, config.max_norm_ratio, config.order_seed
        )
    if not isinstance(given, Iterable):
        raise InputError(f"activations should be paths, a tensor or batches, not a {type(given).__name__}")
    return IterableSource(given, config.tokens, config.held_out_tokens, config.max_norm_ratio)


def _is_array(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".safetensors")


def _refuse_idle(config: TrainConfig, *names: str) -> None:
    if idle := config.changed(*names):
        raise InputError(f"{idle[0]} has no effect on these activations; leave it out")
