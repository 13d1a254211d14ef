"""What all configs share: parsing, checking and errors that name the flag."""

import difflib
import json
import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from isotrope.errors import InputError
from isotrope.migrations import read_record
from isotrope.paths import expanded, found_again, matching, whereabouts
from isotrope.storage import entries_of

_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
# Each says where activations come from, so giving one sets aside what was recorded for the others.
_SOURCES = "model", "activations", "synthetic"
_FILES = "model", "second_model", "data", "activations", "init", "chat_template"
WHITENING_OPTIONS = "whitening", "strength", "denoise", "loss_whitening"


def parse_count(value: Any) -> Any:
    """Read 500M, 16k, 2e6, 2^14 or 16,384."""
    if isinstance(value, bool):
        raise ValueError(f"{value} is not a count")
    if not isinstance(value, str):
        return value
    text = re.sub(r"(?<=\d)[,_](?=\d{3}(\D|$))", "", value.strip().lower())
    if match := re.fullmatch(r"2\^(\d{1,2})", text):
        return 2 ** int(match[1])
    if match := re.fullmatch(r"(-?\d+\.?\d*(?:e\+?\d{1,2})?)([kmb]?)", text):
        count = Decimal(match[1]) * _MULTIPLES[match[2]]
        if count == int(count):
            return int(count)
    raise ValueError(f"'{value}' is not a count such as 4096, 16k, 2^14, 2e6 or 500M")


def _path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _folder(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{value!r} is not a path")
    return expanded(value)


def as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def as_numbers(value: Any) -> Any:
    """Also from an array, a tensor or a range."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(value) if isinstance(value, range | set) else as_tuple(value)


def one_or_many(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _index_or_name(value: Any) -> Any:
    return int(value) if isinstance(value, str) and re.fullmatch(r"-?\d+", value) else value


Count = Annotated[int, Field(gt=0), BeforeValidator(parse_count)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(parse_count)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Counts = Annotated[tuple[Count, ...], BeforeValidator(as_tuple)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Name = Annotated[str, BeforeValidator(_path_text)]
Names = Annotated[tuple[Name, ...], BeforeValidator(as_tuple)]
Folder = Annotated[Path, BeforeValidator(_folder)]
Layer = Annotated[int | str, BeforeValidator(_index_or_name)]
NOT_AN_OPTION = Field(json_schema_extra={"flag": False})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Conflict(InputError):
    """Between options, each of which is right by itself."""


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, ser_json_inf_nan="strings")

    # The file in which a job's folder records its options.
    record_name: ClassVar[str | None] = None
    # In --help: the options that come first, and the heading of the others that a class declares.
    common: ClassVar[tuple[str, ...]] = "model", "layer", "data", "activations", "tasks", "tokens", "out"
    group: ClassVar[str] = "Further options"
    # Options that may be given a second value, which goes to second_NAME.
    paired: ClassVar[tuple[str, ...]] = ()

    def __init__(self, **options: Any) -> None:
        for name in self.paired:
            if isinstance(values := options.get(name), list | tuple):
                if len(values) not in (1, 2):
                    raise InputError(f"{flag(name)} takes one value, or two for a crosscoder")
                options.update(zip((name, f"second_{name}"), values, strict=False))
        known = {field.alias or name: field for name, field in type(self).model_fields.items()}
        for name in options.keys() - known.keys():
            guess = difflib.get_close_matches(name.lower(), known, n=1)
            raise InputError(f"unknown option '{name}'" + (f"; did you mean '{guess[0]}'?" if guess else ""))
        try:
            super().__init__(**options)
        except ValidationError as error:
            first = error.errors()[0]
            message = first["msg"].removeprefix("Value error, ")
            if not first["loc"]:
                raise _Conflict(message) from None
            where = flag(str(first["loc"][0]))
            missing = first["type"] == "missing" and len(first["loc"]) == 1
            raise InputError(f"give {where}" if missing else f"{where}: {message}") from None

    @classmethod
    def of(cls, base: "Config | dict[str, Any] | None", options: dict[str, Any]) -> Self:
        """A config or some options, with further options laid over them."""
        return cls(**_given(base) | options)

    @classmethod
    def continued(cls, base: "Config | dict[str, Any] | None", options: dict[str, Any]) -> Self:
        """As `of`, but an option that is left out takes the value that the folder `out` recorded."""
        given = _given(base) | options
        if not cls.record_name or not isinstance(given.get("out"), str | os.PathLike):
            return cls(**given)
        recorded = cls.recorded(folder := expanded(given["out"]))
        if any(given.get(name) for name in _SOURCES):
            recorded = {name: value for name, value in recorded.items() if name not in _SOURCES}
        try:
            return cls(**recorded | given)
        except _Conflict as error:
            if not recorded:
                raise
            raise InputError(
                f"{folder} holds a different job, with whose options {error}; choose another --out"
            ) from None

    @classmethod
    def recorded(cls, folder: Path) -> dict[str, Any]:
        """The options of the job in a folder, as far as they are not the defaults."""
        path, defaults = folder / str(cls.record_name), cls.defaults()
        record = read_record(path) if path.is_file() else {}
        options = {
            name: value for name, value in record.get("settings", {}).items() if name in cls.model_fields
        }
        with entries_of(path):
            # The settings hold files by their content, and the config by their names.
            for name in options.keys() & {*_FILES, "data_seed"}:
                options[name] = record.get("config", {}).get(name, defaults.get(name))
                if places := record.get("whereabouts", {}).get(name):
                    found = [found_again(each, folder) or each[0] for each in places]
                    options[name] = found if isinstance(options[name], list) else found[0]
        # The defaults of the whitening's options depend on each other, so those are always needed.
        return {
            name: value
            for name, value in options.items()
            if value != defaults.get(name) or name in WHITENING_OPTIONS
        }

    def for_record(self, folder: Path, exclude: set[str] | None = None) -> dict[str, Any]:
        """The entries from which `recorded` finds local files again, also from elsewhere or after a move."""
        config, places = self.as_json(exclude), {}
        for name in config.keys() & _FILES:
            names = as_tuple(config[name] or ())
            if names and all(map(matching, names)):
                places[name] = [whereabouts(os.path.abspath(expanded(each)), folder) for each in names]
        return {"config": config, "whereabouts": places}

    @classmethod
    def options(cls) -> dict[str, FieldInfo]:
        """Those that users give, by their names: the common ones first, and then group by group."""
        fields = {
            field.alias or name: field
            for name, field in cls.model_fields.items()
            if not field.json_schema_extra
        }
        return {name: fields[name] for name in cls.common if name in fields} | fields

    @classmethod
    def group_of(cls, name: str) -> str:
        if name in cls.common:
            return "Common options"
        declarers = (each for each in cls.__mro__[::-1] if name in getattr(each, "model_fields", ()))
        return vars(next(declarers, cls)).get("group", Config.group)

    def as_json(self, exclude: set[str] | None = None) -> dict[str, Any]:
        return json.loads(self.model_dump_json(exclude=exclude))

    def chosen(self, exclude: set[str], defaults: dict[str, Any] | None = None) -> dict[str, Any]:
        """Without options at their defaults, or at those given, so that a new option changes no key."""
        defaults = self.defaults() | (defaults or {})
        options = self.as_json(exclude).items()
        return {name: value for name, value in options if name not in defaults or value != defaults[name]}

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """As in `as_json`. A record from before an option existed is read as having its default."""
        return cls.model_construct().as_json()

    def changed(self, *names: str) -> list[str]:
        """Those of the named options that differ from their defaults, as flags."""
        return [flag(name) for name in names if getattr(self, name) != type(self).model_fields[name].default]


def _given(options: Config | dict[str, Any] | None) -> dict[str, Any]:
    if isinstance(options, Config):
        return options.model_dump(exclude_unset=True, by_alias=True)
    return options or {}


class Runtime(Config):
    """Options that decide how a job runs, not what it computes."""

    group = "How it runs"

    device: str = "auto"
    """cpu, cuda, cuda:1, mps, or auto: $ISOTROPE_DEVICE, or else the best one present."""
    kernels: Literal["auto", "portable", "triton"] = "auto"
    """auto is Numba on a CPU. On CUDA, training takes triton if that passes a trial, and else portable."""
    quiet: bool = False
    """Show no progress."""

    @property
    def runtime(self) -> dict[str, Any]:
        return self.model_dump(include=set(Runtime.model_fields), exclude_unset=True)
