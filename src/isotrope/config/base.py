"""What all configs share: parsing, checking and errors that name the flag."""

import difflib
import json
import os
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from isotrope.errors import InputError
from isotrope.migrations import read_record
from isotrope.paths import expanded

_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
# Each says where activations come from, so giving one sets aside what was recorded for the others.
_SOURCES = "model", "activations", "synthetic"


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


def one_or_many(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _index_or_name(value: Any) -> Any:
    return int(value) if isinstance(value, str) and re.fullmatch(r"-?\d+", value) else value


Count = Annotated[int, Field(gt=0), BeforeValidator(parse_count)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Counts = Annotated[tuple[Count, ...], BeforeValidator(as_tuple)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Name = Annotated[str, BeforeValidator(_path_text)]
Names = Annotated[tuple[Name, ...], BeforeValidator(as_tuple)]
Folder = Annotated[Path, BeforeValidator(_folder)]
Layer = Annotated[int | str, BeforeValidator(_index_or_name)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, ser_json_inf_nan="strings")

    # The file in which a job's folder records its options.
    record_name: ClassVar[str | None] = None

    def __init__(self, **options: Any) -> None:
        known = {field.alias or name: field for name, field in type(self).model_fields.items()}
        for name in options.keys() - known.keys():
            guess = difflib.get_close_matches(name.lower(), known, n=1)
            raise InputError(f"unknown option '{name}'" + (f"; did you mean '{guess[0]}'?" if guess else ""))
        try:
            super().__init__(**options)
        except ValidationError as error:
            first = error.errors()[0]
            where = f"{flag(str(first['loc'][0]))}: " if first["loc"] else ""
            raise InputError(where + first["msg"].removeprefix("Value error, ")) from None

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
        recorded = dict(cls._recorded(expanded(given["out"])))
        if any(given.get(name) for name in _SOURCES):
            recorded = {name: value for name, value in recorded.items() if name not in _SOURCES}
        try:
            return cls(**recorded | given)
        except InputError:
            # Either what was given is wrong by itself, or the folder will refuse it as a different job.
            return cls(**given)

    @classmethod
    def _recorded(cls, folder: Path) -> Iterator[tuple[str, Any]]:
        path = folder / str(cls.record_name)
        record, defaults = read_record(path) if path.is_file() else {}, cls.defaults()
        for name, value in record.get("settings", {}).items():
            # The settings hold data by its content, and the config by its name.
            if name in (*_SOURCES, "data", "init", "data_seed"):
                value = record.get("config", {}).get(name, defaults.get(name))
            # The whitening's name says what its other options are changes to, so it is always needed.
            if name in cls.model_fields and (value != defaults.get(name) or name == "whitening"):
                yield name, value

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

    device: str = "auto"
    """cpu, cuda, cuda:1, mps, or auto: $ISOTROPE_DEVICE, or else the best one present."""
    kernels: Literal["auto", "portable", "triton"] = "auto"
    """auto is Numba on a CPU and portable PyTorch elsewhere. triton has not yet been run on a GPU."""
    quiet: bool = False
    """Show no progress."""

    @property
    def runtime(self) -> dict[str, Any]:
        return self.model_dump(include=set(Runtime.model_fields), exclude_unset=True)
