"""Architectures by name. A file only ever names one, so loading runs no code from it."""

import difflib
import re

from isotrope.architectures.base import Architecture
from isotrope.config import SaeOptions, flag
from isotrope.errors import InputError

ARCHITECTURES: dict[str, type[Architecture]] = {}
_SPARSITY_OPTIONS = {"k": ("k", "l0"), "l1": ("l1", "l0"), "l0": ("l0",)}


def register[Registered: type[Architecture]](architecture: Registered) -> Registered:
    """A class decorator that makes an architecture known to every command, under its `name`."""
    name = vars(architecture).get("name")
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9_-]+", name):
        raise InputError(f"{architecture.__name__} needs a `name` of lower-case letters, digits, _ and -")
    # Defining one's own again, as in a notebook, replaces it.
    if name in ARCHITECTURES and ARCHITECTURES[name].__module__.startswith("isotrope."):
        raise InputError(
            f"'{name}' is one of isotrope's own architectures; give {architecture.__name__} another name"
        )
    if architecture.activation is Architecture.activation and architecture.saved is Architecture.saved:
        raise InputError(f"{architecture.__name__} needs an `activation` method")
    ARCHITECTURES[name] = architecture
    return architecture


def architecture_named(name: str) -> type[Architecture]:
    if name not in ARCHITECTURES:
        guess = difflib.get_close_matches(name, ARCHITECTURES, n=1, cutoff=0.8)
        advice = f"did you mean '{guess[0]}'?" if guess else f"there are {', '.join(ARCHITECTURES)}."
        raise InputError(
            f"unknown architecture '{name}'; {advice} Import your own first, or give its file to --plugin"
        )
    return ARCHITECTURES[name]


def architecture_for(options: SaeOptions) -> type[Architecture]:
    """Refuses options that would have no effect on it."""
    architecture = architecture_named(options.arch)
    for name in "k", "l1":
        if getattr(options, name) and name not in _SPARSITY_OPTIONS[architecture.sparsity]:
            takers = [each.name for each in ARCHITECTURES.values() if each.sparsity == name]
            raise InputError(f"{flag(name)} needs --arch {_either(takers)}; for {options.arch} give --l0")
    for name in architecture.unused_options:
        if options.changed(name):
            takers = [each.name for each in ARCHITECTURES.values() if name not in each.unused_options]
            raise InputError(f"{flag(name)} needs --arch {_either(takers)}")
    if unknown := options.arch_options.keys() - architecture.options.keys():
        known = ", ".join(architecture.options) or "none"
        raise InputError(f"{options.arch} has no option '{min(unknown)}'; it has {known}")
    for name, value in options.arch_options.items():
        if isinstance(architecture.options[name], int | float) and isinstance(value, str):
            raise InputError(f"the option {name} of {options.arch} takes a number, not '{value}'")
    architecture.check(options)
    return architecture


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
