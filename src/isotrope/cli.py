"""The `isotrope` command: flags made from the configs, and one Python call per subcommand."""

import argparse
import atexit
import gc
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, get_args, get_origin

import isotrope
from isotrope import config
from isotrope.errors import InputError
from isotrope.progress import leads, note


@dataclass(frozen=True)
class Command:
    function: str
    config: type[config.Config]
    operand: dict[str, Any] | None = None  # argparse's settings for the positional argument


_SAE = {"metavar": "SAE", "help": "A folder, or owner/repository[/folder] on the Hub; ours or a peer's."}
COMMANDS = {
    "demo": Command("demo", config.DemoConfig),
    "collect": Command("collect", config.CollectConfig),
    "train": Command("train", config.TrainConfig),
    "eval": Command("evaluate", config.EvalConfig, _SAE | {"nargs": "+"}),
    "export": Command("export", config.ExportConfig, _SAE),
    "push": Command("push", config.PushConfig, _SAE),
    "browse": Command("browse", config.BrowseConfig, _SAE | {"nargs": "+"}),
    "study": Command("run_study", config.StudyConfig, {"metavar": "FILE", "help": "The study, in TOML."}),
    "spectrum": Command("spectrum", config.SpectrumConfig),
    "landscape": Command("landscape", config.LandscapeConfig),
}
_FOR_MANY_PROCESSES = "collect", "train", "study"
# Shown first in --help.
_MAIN_OPTIONS = "model", "layer", "data", "activations", "out", "tasks"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"isotrope: {message} (see {self.prog} --help)\n")


def _add_options(parser: argparse.ArgumentParser, options: type[config.Config]) -> None:
    for name, field in sorted(options.model_fields.items(), key=lambda item: item[0] not in _MAIN_OPTIONS):
        if field.json_schema_extra == {"flag": False}:
            continue
        name, kind, text = field.alias or name, field.annotation, field.description or ""
        # A folder that has been begun may have recorded the others.
        required = field.is_required() and (name == "out" or not options.record_name)
        settings: dict[str, Any] = {"required": required, "default": argparse.SUPPRESS}
        if tuple in map(get_origin, (kind, *get_args(kind))):
            settings |= {"nargs": "+", "action": "extend"}
            kind = get_args(kind)[0]
        if kind is bool:
            settings["action"] = "store_true"
        elif get_origin(kind) is Literal:
            settings |= {"choices": get_args(kind), "type": str.lower}
        else:
            settings["metavar"] = name.split("_")[-1].upper()
        if not field.is_required() and field.default not in (None, ()) and kind is not bool:
            default = " ".join(field.default) if isinstance(field.default, tuple) else field.default
            text += f" [{default}]"
        parser.add_argument(config.flag(name), help=text.replace("%", "%%"), **settings)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="isotrope", description=isotrope.__doc__, allow_abbrev=False)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        summary = command.config.__doc__
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if command.operand:
            subparser.add_argument("operand", **command.operand)
        _add_options(subparser, command.config)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    # Otherwise Python spends up to a second at exit searching the libraries' objects for garbage.
    atexit.register(gc.freeze)
    options = vars(_parser().parse_args(arguments))
    command = COMMANDS[name := options.pop("command")]
    operands = [options.pop("operand")] if command.operand else []
    try:
        # Checked before the slow imports.
        checked = command.config.continued(None, options)
        if (
            int(os.environ.get("WORLD_SIZE", 1)) > 1
            and "RANK" in os.environ
            and name not in _FOR_MANY_PROCESSES
        ):
            raise InputError(f"{name} runs in one process; torchrun is for {', '.join(_FOR_MANY_PROCESSES)}")
        result = getattr(isotrope, command.function)(*operands, checked)
        if leads():
            print(result)
    except InputError as error:
        print("isotrope:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        # PyTorch has no class of its own for this on a CPU.
        if not isinstance(error, MemoryError) and not re.search("out of memory|can't allocate", str(error)):
            raise
        print("isotrope: out of memory; try a smaller --width, --batch-size or model", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        note("isotrope: interrupted; the same command continues from here")
        return 130
    return 1 if getattr(result, "failures", None) else 0
