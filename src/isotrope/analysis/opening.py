"""An SAE with its model, ready to run. Calls share the model for as long as the caller keeps the SAE."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import nn

from isotrope.activations.calibration import calibrate
from isotrope.activations.encoders import input_device
from isotrope.activations.exclusion import Exclusion
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.joint_model import hooked_at
from isotrope.activations.models import LoadedFiles
from isotrope.commands.given import Given, opened
from isotrope.config import UseOptions
from isotrope.devices import use_device
from isotrope.errors import InputError
from isotrope.evaluation.target import EvalTarget, check_compatible, check_place, sample_contexts, target_of
from isotrope.sae import SAE

_by_place: WeakValueDictionary[Any, HookedModel] = WeakValueDictionary()
_kept_for: WeakKeyDictionary[SAE, HookedModel] = WeakKeyDictionary()


class Loaded(NamedTuple):
    """A model that the caller gave as an object."""

    model: Any = None
    tokenizer: Any = None  # or the processor of images or sound

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> "Loaded":
        given = {name: options.pop(name) for name in ("tokenizer", "processor") if name in options}
        tokenizer = given.get("tokenizer") or given.get("processor")
        if not isinstance(model := options.get("model"), nn.Module):
            if tokenizer is not None:
                raise InputError(f"{next(iter(given))}= is for a model that is given as an object")
            return cls()
        if not hasattr(model, "get_input_embeddings"):
            raise InputError(f"model= takes a name or a transformers model, not a {type(model).__name__}")
        if model.training:
            raise InputError("the model is in training mode, with dropout; call model.eval() first")
        del options["model"]
        return cls(model, tokenizer)


def open_with_model(
    named: Sequence[tuple[str, Given]], config: UseOptions, loaded: Loaded
) -> tuple[list[SAE], HookedModel]:
    """All are for one place in one model."""
    device = use_device(config.device) if loaded.model is None else input_device(loaded.model)
    saes = [_on_device(given, device, config.kernels) for _, given in named]
    if loaded.model is not None:
        config = config.model_copy(update={"model": saes[0].metadata.get("model_name") or "loaded"})
    target = target_of(saes[0], named[0][0], config)
    if loaded.model is not None:
        # Nothing is kept about it, since its owner may change it between calls.
        hooked = _hooked_as_it_is(target, device, loaded)
        for (name, _), sae in zip(named, saes, strict=True):
            check_place(sae, name, hooked, config.transfer)
        return saes, hooked
    if (place := (target, device, config.precision)) in _by_place:
        hooked = _by_place[place]
    else:
        target.calibrate(hooked := target.hooked(device), config.precision)
        _by_place[place] = hooked
    for (name, given), sae in zip(named, saes, strict=True):
        if not isinstance(given, SAE) or _kept_for.get(given) is not hooked or config.transfer:
            check_compatible(sae, name, hooked, config.transfer)
        if isinstance(given, SAE):
            _kept_for[given] = hooked
    return saes, hooked


def _on_device(given: Given, device: torch.device, kernels: str) -> SAE:
    """Without a copy where none is needed, since an SAE may take gigabytes."""
    as_it_is = isinstance(given, SAE) and (given.device, given.dtype, given.kernels) == (
        device,
        torch.float32,
        kernels,
    )
    return given if as_it_is else opened(given, device, kernels)  # type: ignore[return-value]


def _hooked_as_it_is(target: EvalTarget, device: torch.device, loaded: Loaded) -> HookedModel:
    files = LoadedFiles(loaded.model, loaded.tokenizer, target.chat, target.token_type)
    if target.second:
        raise InputError(
            "a crosscoder of two models loads them itself; give their names, or leave model= out"
        )
    hooked = hooked_at([files], target.layer, device, target.transcodes, target.input_layer)
    if not files.vocabulary.is_causal:
        target.exclude_as_trained(hooked)
        return hooked
    rule = Exclusion(tuple(files.vocabulary.special))
    if target.max_norm_ratio != math.inf or len(hooked.parts) > 1:
        rule = calibrate(hooked, sample_contexts(files)[:32], target.max_norm_ratio, None).exclusion
    hooked.exclusion = rule.at_most(target.max_norm)
    return hooked


def name_of(given: Given) -> str:
    return "this SAE" if isinstance(given, SAE) else os.fspath(given)
