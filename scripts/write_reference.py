"""Writes docs/reference.md from the docstrings of the public functions, classes and options."""

import inspect
from pathlib import Path

import isotrope
from isotrope.config.base import Config
from isotrope.config.signatures import config_of

PAGE = Path(__file__).resolve().parents[1] / "docs/reference.md"
INTRODUCTION = """# Python reference

`scripts/write_reference.py` makes this page from the docstrings. A function takes its options as keywords, or
as one config object such as `isotrope.TrainConfig`. In a command, the option `batch_size` is `--batch-size`.
"""


def call(name, function, options=()):
    """Its signature without types."""
    parameters = inspect.signature(function).parameters.values()
    own = [each for each in parameters if each.name not in {"self", "config", *options}]
    plain = (each.replace(annotation=each.empty) for each in own)
    return f"`{name}({', '.join([*map(str, plain), *['**options'] * bool(options)])})`"


def option_row(name, field):
    default = "required" if field.is_required() else field.get_default(call_default_factory=True)
    default = " ".join(map(str, default)) if isinstance(default, tuple) else default
    shown = "" if default in (None, "", {}) else f"`{default}`"
    return f"| `{name}` | {shown} | {' '.join((field.description or '').split())} |"


def function_section(name, function, listed):
    """An option is described where it first comes up. `listed` has those rows."""
    options = config_of(function).options() if hasattr(function, "__signature__") else {}
    text = inspect.getdoc(function).split(f"\n\n{next(iter(options), '')}: ")[0]
    lines, earlier = [f"### {name}", "", call(name, function, options), "", text, ""], {}
    rows = {option: option_row(option, field) for option, field in options.items()}
    for option, row in rows.items():
        earlier.setdefault(listed.setdefault(row, name), []).append(option)
    if own := earlier.pop(name, None):
        lines += ["| Option | Default | |", "|---|---|---|", *map(rows.get, own), ""]
    for other, shared in earlier.items():
        lines += [f"As for [{other}](#{other}): {', '.join(f'`{each}`' for each in shared)}.", ""]
    return lines


def class_section(name, kind):
    lines = [f"### {name}", "", inspect.getdoc(kind), ""]
    for member, value in vars(kind).items():
        is_method = inspect.isfunction(value)
        if not member.startswith("_") and (is_method or isinstance(value, property)) and value.__doc__:
            head = call(member, value) if is_method else f"`{member}`"
            lines.append(f"- {head}: {' '.join(value.__doc__.split())}")
    return [*lines, ""] if lines[-1] else lines


def page():
    first = ["train", "evaluate", "profile"]
    public = {name: getattr(isotrope, name) for name in [*first, *isotrope.__all__]}
    lines, listed = [INTRODUCTION, "## Functions", ""], {}
    for name, each in public.items():
        lines += function_section(name, each, listed) if inspect.isfunction(each) else []
    lines += ["## Classes", ""]
    for name, each in public.items():
        lines += class_section(name, each) if inspect.isclass(each) and not issubclass(each, Config) else []
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
