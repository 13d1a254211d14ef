"""Writes src/isotrope/__init__.pyi, from which editors complete names and each command's options."""

import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

import isotrope
from isotrope.config.signatures import config_of

STUB = Path(__file__).resolve().parents[1] / "src/isotrope/__init__.pyi"


def accepted(kind):
    """Wider than the field's own type, as parsing is: a count may be "20M", and a list one value."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return accepted(parts[0])
    if origin is Literal:
        return [f"Literal[{', '.join(map(repr, parts))}]"]
    if origin is tuple:
        inner = " | ".join(accepted(parts[0]))
        return [f"Sequence[{inner}]", *(accepted(parts[0]) if parts[-1] is ... else ())]
    if origin is dict:
        return ["Mapping[str, Any]"]
    if parts:
        return list(dict.fromkeys(each for part in parts for each in accepted(part)))
    path = ["str", "PathLike[str]"]
    return {int: ["int", "str"], float: ["float", "str"], str: path, Path: path, bool: ["bool"]}.get(
        kind, ["None"]
    )


def annotation(kind, imports):
    """As text, with its classes added to `imports`."""

    def short(match):
        module, name = match[0].rsplit(".", 1)
        imports.add(f"from {module.replace('pathlib._local', 'pathlib')} import {name}")
        return name

    return re.sub(r"(\w+\.)+\w+", short, inspect.formatannotation(kind))


def definition(function, imports):
    fields, signature, parameters = config_of(function).options(), inspect.signature(function), []
    for name, parameter in signature.parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in parameters:
            parameters += ["/", "*"]
        if name not in fields:
            kind = annotation(parameter.annotation, imports)
        else:
            kind = "Any" if name == "activations" else " | ".join(accepted(fields[name].annotation))
        parameters.append(f"{name}: {kind}" + ("" if parameter.default is parameter.empty else " = ..."))
    text = function.__doc__.split(f"\n\n{next(iter(fields))}: ")[0]
    returned = annotation(signature.return_annotation, imports)
    return f'def {function.__name__}({", ".join(parameters)}) -> {returned}:\n    """{text}"""'


def stub():
    imports = {
        "from os import PathLike",
        "from typing import Any",
        "from typing import Literal",
        "from collections.abc import Mapping",
        "from collections.abc import Sequence",
    }
    exported = {"architectures": "from isotrope import architectures as architectures"}
    definitions = ["__version__: str"]
    for name, home in isotrope._HOMES.items():
        if home.startswith("commands."):
            definitions.append(definition(getattr(isotrope, name), imports))
        else:
            exported[name] = f"from isotrope.{home} import {name} as {name}"
    imports = {line for line in imports if line.split()[-1] not in exported}
    text = "\n".join(
        ["# Written by scripts/write_stubs.py.", *sorted(imports), *exported.values(), *definitions, ""]
    )
    for command in ["check", "--fix-only", "--quiet"], ["format"]:
        ruff = [sys.executable, "-m", "ruff", *command, "--stdin-filename", str(STUB)]
        text = subprocess.check_output(ruff, input=text, encoding="utf-8")
    return text


if __name__ == "__main__":
    STUB.write_text(stub(), encoding="utf-8")
