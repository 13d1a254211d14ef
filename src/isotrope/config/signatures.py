"""A command's options as keywords in its signature, where notebooks and `help` look for them."""

import inspect
from typing import Any, get_args

from isotrope.config.base import Config


def config_of(function: Any) -> type[Config]:
    """The first that its annotations mention."""
    kinds = [each.annotation for each in inspect.signature(function).parameters.values()]
    while not (inspect.isclass(kind := kinds.pop(0)) and not get_args(kind) and issubclass(kind, Config)):
        kinds += get_args(kind)
    return kind


def spell_out_options(function: Any) -> None:
    signature, fields = inspect.signature(function), config_of(function).options()
    own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    options = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=... if field.is_required() else field.default
        )
        for name, field in fields.items()
    ]
    described = (f"{name}: {' '.join((field.description or '').split())}" for name, field in fields.items())
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *described])
    function.__signature__ = signature.replace(parameters=own + options)
