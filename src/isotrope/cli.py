"""The `isotrope` command: flags made from the configs, and one Python call per subcommand."""

import argparse
import atexit
import gc
import os
import re
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, get_args, get_origin

import isotrope
from isotrope import config
from isotrope.errors import InputError
from isotrope.paths import expanded
from isotrope.progress import leads, note


@dataclass(frozen=True)
class Command:
    function: str
    config: type[config.Config]
    operand: dict[str, Any] | None = None  # argparse's settings for the positional argument

    def arguments(self, operand: Any) -> list[Any]:
        """A fixed number of operands are an argument each."""
        if not self.operand:
            return []
        return operand if isinstance(self.operand.get("nargs"), int) else [operand]


_SAE = {"metavar": "SAE", "help": "A folder, owner/repository[/folder] on the Hub, or SAELens's release/id."}
COMMANDS = {
    "demo": Command("demo", config.DemoConfig),
    "collect": Command("collect", config.CollectConfig),
    "train": Command("train", config.TrainConfig),
    "eval": Command("evaluate", config.EvalConfig, _SAE | {"nargs": "+"}),
    "diff": Command(
        "diff",
        config.DiffConfig,
        {"metavar": "MODEL", "nargs": 2, "help": "The base model, then the tuned one."},
    ),
    "export": Command("export", config.ExportConfig, _SAE),
    "push": Command("push", config.PushConfig, _SAE),
    "browse": Command("browse", config.BrowseConfig, _SAE | {"nargs": "+"}),
    "label": Command("label", config.LabelConfig, _SAE),
    "study": Command("run_study", config.StudyConfig, {"metavar": "FILE", "help": "The study, in TOML."}),
    "report": Command(
        "report", config.ReportConfig, {"metavar": "RUN", "nargs": "+", "help": "The folder of a run."}
    ),
    "spectrum": Command("spectrum", config.SpectrumConfig),
    "landscape": Command("landscape", config.LandscapeConfig),
}
_FOR_MANY_PROCESSES = "collect", "train", "diff", "study"
_WITH_PLUGINS = "train", "eval", "export", "push", "browse", "label", "study"
_LAST_GROUPS = config.SyntheticOptions.group, config.Config.group, config.Runtime.group


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"isotrope: {message} (see {self.prog} --help)\n")


def _add_options(parser: argparse.ArgumentParser, options: type[config.Config]) -> None:
    fields = options.options()
    titles = dict.fromkeys(map(options.group_of, fields))
    titles = {each: None for each in titles if each not in _LAST_GROUPS} | dict.fromkeys(_LAST_GROUPS)
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name, field in fields.items():
        kind, text = field.annotation, field.description or ""
        # A folder that has been begun may have recorded the others.
        required = field.is_required() and (name == "out" or not options.record_name)
        settings: dict[str, Any] = {"required": required, "default": argparse.SUPPRESS}
        kinds = [kind, *get_args(kind)]
        if {tuple, dict} & set(map(get_origin, kinds)) or name in options.paired:
            settings |= {"nargs": "+", "action": "extend"}
        if kind is bool:
            settings["action"] = "store_true"
        elif choices := next((get_args(each) for each in kinds if get_origin(each) is Literal), None):
            settings |= {"choices": choices, "type": str.lower}
        else:
            settings["metavar"] = name.split("_")[-1].upper()
        if not field.is_required() and field.default not in (None, (), {}) and kind is not bool:
            text += f" [{' '.join(field.default) if isinstance(field.default, tuple) else field.default}]"
        groups[options.group_of(name)].add_argument(
            config.flag(name), help=text.replace("%", "%%"), **settings
        )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="isotrope", description=isotrope.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"isotrope {isotrope.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        summary, operand = command.config.__doc__, command.operand or {}
        named, count = operand.get("metavar", ""), operand.get("nargs", 1)
        shown = f"{named}..." if count == "+" else " ".join([named] * count)
        usage = f"%(prog)s {shown}".strip() + " [options]"
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, usage=usage, allow_abbrev=False
        )
        if operand:
            subparser.add_argument("operand", **operand)
        _add_options(subparser, command.config)
        if name in _WITH_PLUGINS:
            text = (
                "Run this Python file first, to register your own architectures and metrics. May be repeated."
            )
            subparser.add_argument_group("Your own code").add_argument(
                "--plugin", action="append", metavar="FILE", help=text
            )
    return parser


def _run_plugin(name: str) -> None:
    if not (path := expanded(name)).is_file():
        raise InputError(f"no such file: {name}")
    # As Python does for a script, so that it can import the files beside it.
    sys.path.append(str(path.resolve().parent))
    runpy.run_path(str(path), run_name=path.stem)


def main(arguments: Sequence[str] | None = None) -> int:
    # Otherwise Python spends up to a second at exit searching the libraries' objects for garbage.
    atexit.register(gc.freeze)
    options = vars(_parser().parse_args(arguments))
    command = COMMANDS[name := options.pop("command")]
    operands = command.arguments(options.pop("operand", None))
    plugins = options.pop("plugin", None) or ()
    try:
        # Checked before the slow imports.
        checked = command.config.continued(None, options)
        if (
            int(os.environ.get("WORLD_SIZE", 1)) > 1
            and "RANK" in os.environ
            and name not in _FOR_MANY_PROCESSES
        ):
            raise InputError(f"{name} runs in one process; torchrun is for {', '.join(_FOR_MANY_PROCESSES)}")
        for plugin in plugins:
            _run_plugin(plugin)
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
