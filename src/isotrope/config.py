"""The options of every command: one definition for Python, flags, TOML and the saved run.

This module must stay free of heavy imports, because `--help` loads it.
"""

import difflib
import json
import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from isotrope.errors import InputError

PILE = "monology/pile-uncopyrighted"
OPEN_WEB_TEXT = "Skylion007/openwebtext"
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


def parse_count(value: Any) -> Any:
    """Read 500M, 16k, 2e6, 2^14 or 16,384."""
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


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _one_or_many(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _index_or_name(value: Any) -> Any:
    return int(value) if isinstance(value, str) and re.fullmatch(r"-?\d+", value) else value


Count = Annotated[int, Field(gt=0), BeforeValidator(parse_count)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Name = Annotated[str, BeforeValidator(_path_text)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_as_tuple)]
Folder = Annotated[Path, BeforeValidator(lambda value: Path(value).expanduser())]
Layer = Annotated[int | str, BeforeValidator(_index_or_name)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, ser_json_inf_nan="strings")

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
    def of(cls, base: Self | dict[str, Any] | None, options: dict[str, Any]) -> Self:
        """A config or some options, with further options laid over them."""
        given = base.model_dump(exclude_unset=True, by_alias=True) if isinstance(base, Config) else base
        return cls(**(given or {}) | options)

    def as_json(self, exclude: set[str] | None = None, chosen: bool = False) -> dict[str, Any]:
        """`chosen` leaves out options at their defaults, so that adding an option later changes no key."""
        return json.loads(self.model_dump_json(exclude=exclude, exclude_defaults=chosen))

    def changed(self, *names: str) -> list[str]:
        """Those of the named options that differ from their defaults, as flags."""
        return [flag(name) for name in names if getattr(self, name) != type(self).model_fields[name].default]


class Runtime(Config):
    """Options that decide how a job runs, not what it computes."""

    device: str = "auto"
    """cpu, cuda, cuda:1, mps, or auto for the best one present."""
    kernels: Literal["auto", "portable", "triton"] = "auto"
    """auto is Numba on a CPU and portable PyTorch elsewhere. triton has not yet been run on a GPU."""
    quiet: bool = False
    """Show no progress."""

    @property
    def runtime(self) -> dict[str, Any]:
        return self.model_dump(include=set(Runtime.model_fields), exclude_unset=True)


class ModelOptions(Runtime):
    model: Name | None = None
    """A Hugging Face causal language model: its id or folder."""
    layer: Layer | None = None
    """The block whose output is read, counted from 0, or the name of any module."""
    revision: str | None = None
    """A branch, tag or commit of the model."""
    data: Names = (PILE,)
    """A Hub data set (id or id:config), or local files, folders or globs; 'sample' is the bundled text."""
    text_column: str | None = None
    """The column that holds the text, if it is not called text."""
    split: str = "train"
    """The split of a Hub data set."""
    context: Annotated[Count, Field(gt=1)] | None = None
    """Tokens per context, BOS included: 128, or 1,024 in the paper's recipe."""
    precision: Literal["auto", "float32"] = "auto"
    """auto runs products in 16 bits where that is faster and accurate enough; float32 is exact."""
    max_norm_ratio: Annotated[float, Field(gt=1)] = 10.0
    """Leave out tokens whose norm is over this multiple of the median; inf keeps them."""
    seed: Seed = 0
    """Seeds every random choice."""


class SourceOptions(ModelOptions):
    held_out_tokens: Count = 65_536
    """Tokens set aside for the final scores; at most about a tenth of the data."""


class CollectConfig(SourceOptions):
    """Run a model over text and store one layer's activations."""

    layer: Annotated[Layer | tuple[Layer, ...] | None, BeforeValidator(_one_or_many)] = None  # type: ignore[assignment]
    """The block whose output is read, counted from 0, or the name of any module; or several, in one pass."""
    tokens: Count
    """How many activations to store."""
    out: Folder
    """The folder to write. Several layers each get a folder in it, such as layer-8."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model is None or self.layer in (None, ()):
            raise ValueError("give --model and --layer")
        return self

    def per_layer(self) -> list[Self]:
        if not isinstance(layers := self.layer, tuple):
            return [self]
        return [
            self.of(self, {"layer": each, "out": self.out / f"layer-{each}"})
            for each in dict.fromkeys(layers)
        ]


class SaeOptions(Config):
    arch: Literal["topk", "relu"] = "topk"
    """The architecture."""
    width: Count | None = None
    """The number of latents; 16 times the activations' size if left out."""
    k: Count | None = None
    """TopK: latents per token; 64 if left out, or less for a very small SAE."""
    l1: Positive | None = None
    """ReLU: a fixed L1 penalty."""
    l0: Positive | None = None
    """The mean number of latents per token to aim at. ReLU steers its penalty to it."""
    init: Name | None = None
    """Fine-tune this SAE, ours or a peer's. Architecture, width and sparsity default to its own."""
    whitening: Literal["pca", "none"] = "pca"
    """Whether the SAE trains on whitened activations."""
    whitener_tokens: Count | None = None
    """Tokens that the whitener is fitted on; set by the recipe if left out."""
    recipe: Literal["default", "paper"] = "default"
    """default adapts to the run's size; paper is the paper's Appendix A."""
    lr: Positive | None = None
    """The peak learning rate; set by the recipe if left out."""
    batch_size: Annotated[Count, Field(gt=1)] = 2048
    """Tokens per step."""
    tokens: Count | None = None
    """Tokens to train on. If left out: 20M from a model, one pass over a store, or the paper's 500M."""

    @model_validator(mode="after")
    def _check_sparsity(self) -> Self:
        given = self.changed("k", "l1", "l0")
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} both set the sparsity; give one")
        if self.init and "arch" not in self.model_fields_set:
            return self
        if self.arch == "topk" and self.l1:
            raise ValueError("--l1 needs --arch relu")
        if self.arch == "topk" and self.l0 and self.l0 % 1:
            raise ValueError("a TopK SAE needs a whole number for --l0")
        if self.arch == "relu" and self.k:
            raise ValueError("--k needs --arch topk; for relu give --l0 or --l1")
        if self.width and (self.k or self.l0 or 0) > self.width:
            raise ValueError(f"{given[0]} {self.k or self.l0:g} is above the width, {self.width}")
        return self


# Options of `train` that do not change its result.
INCIDENTAL = {"out", "checkpoint_seconds", "log_to", *Runtime.model_fields}


class TrainConfig(SourceOptions, SaeOptions):
    """Train an SAE, from a model or from stored activations."""

    activations: Names = ()
    """Instead of a model: a folder from collect, or [n, d] .npy or .safetensors files."""
    data_seed: Seed | None = None
    """Seeds the order of the data apart from --seed, so that several seeds can share one pass."""
    snapshots: Annotated[tuple[Count, ...], BeforeValidator(_as_tuple)] = ()
    """Also save the SAE as it is after each of these token counts, under snapshots/."""
    log_to: Annotated[tuple[Literal["tensorboard", "wandb"], ...], BeforeValidator(_as_tuple)] = ()
    """Also send the log there."""
    checkpoint_seconds: Positive = 300.0
    """Time between checkpoints."""
    out: Folder
    """The folder to write."""

    @property
    def order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed


METRICS = ("core", "sparse_probing", "scr", "tpp")


class ScoringOptions(Config):
    metrics: Annotated[
        tuple[Literal["core", "sparse_probing", "scr", "tpp"], ...], BeforeValidator(_as_tuple)
    ] = METRICS  # type: ignore[assignment]
    """What to score. core is explained variance, L0, CE loss score and the like."""
    tasks: Names = ("saebench",)
    """Task files with text and label columns; 'saebench' is SAEBench's sets and 'sample' the bundled ones."""
    texts_per_class: Annotated[Count, Field(ge=25)] = 2500
    """The most texts used from each class of a task, a fifth of them for testing."""
    probe_seeds: Annotated[Count, Field(le=100)] = 3
    """Probes trained per task. Figures are their mean."""
    ce_tokens: Count = 102_400
    """How many of the core tokens serve the CE loss score and KL divergence."""
    cache: Folder | None = None
    """Where activations are cached; $XDG_CACHE_HOME/isotrope or ~/.cache/isotrope if left out."""


class EvalConfig(ModelOptions, ScoringOptions):
    """Score SAEs, ours or a peer's, on SAEBench's metrics. Model and layer come from each SAE."""

    data: Names = (OPEN_WEB_TEXT,)
    """Text for the core figures: a Hub data set, or local files, folders or globs, or 'sample'."""
    context: Annotated[Count, Field(gt=1)] = 128
    """Tokens per context and the most per task text, BOS included."""
    max_norm_ratio: Annotated[float, Field(gt=1)] | None = None  # type: ignore[assignment]
    """Leave out tokens over this multiple of the median norm; inf keeps them, as SAEBench does.
    If left out: the limit that the SAE trained under, or 10."""
    tokens: Count = 409_600
    """Tokens for the other core figures."""
    references: bool = False
    """Add rows for the raw residual, PCA and a randomly initialised SAE."""
    transfer: bool = False
    """Allow a model or layer other than the SAE's own."""
    json_file: Annotated[Folder | None, Field(alias="json")] = None
    """Also write every figure and interval to this file."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.changed("ce_tokens") and self.ce_tokens > self.tokens:
            raise ValueError(f"--ce-tokens is above --tokens, {self.tokens:,}")
        return self


class ExportConfig(Config):
    """Write an SAE in a peer library's format."""

    format: Literal["saelens", "sparsify", "dictionary_learning"]
    """The format to write."""
    out: Folder
    """The folder to write."""


class PushConfig(Config):
    """Upload an SAE to the Hugging Face Hub, with a model card."""

    repo: Annotated[str, Field(pattern=r"^[\w.-]+(/[\w.=-]+)+/?$")]
    """owner/repository, and optionally a folder in it."""
    public: bool = False
    """Let anyone see it. Without this, only a private repository is written."""
    overwrite: bool = False
    """Replace files that are already there."""


class BrowseConfig(ModelOptions):
    """Write pages that show what each latent of an SAE means, or of two side by side."""

    max_norm_ratio: Annotated[float, Field(gt=1)] | None = None  # type: ignore[assignment]
    """Leave out tokens over this multiple of the median norm. If left out: the SAE's own limit, or 10."""
    tokens: Count = 1_000_000
    """Tokens to read."""
    transfer: bool = False
    """Allow a model or layer other than the SAE's own."""
    out: Folder
    """The folder to write."""


class StudyConfig(Runtime):
    """Train, score and compare a grid of paired runs, and write a report."""

    out: Folder
    """The folder to write, or to continue in."""
    dry_run: bool = False
    """Only list the runs, with their time, memory and disk."""


class LandscapeConfig(Config):
    """Compute and draw the paper's two-dimensional landscapes, and test its claims about them."""

    out: Folder
    """The folder to write."""
    angles: Annotated[Count, Field(ge=16, le=4096, multiple_of=2)] = 1024
    """Grid points for each of the two angles."""
    points: Annotated[Count, Field(ge=100, le=1_000_000)] = 10_000
    """Data points, rounded to a square."""
    dictionaries: Annotated[Count, Field(ge=3, le=10_000)] = 100
    """Random dictionaries on which the claims are measured."""
    seed: Seed = 0
    """Seeds every random choice."""
    quiet: bool = False
    """Show no progress."""


class DemoConfig(Runtime):
    """Train a plain and a whitened SAE on Pythia-70m, and compare them."""

    out: Folder = Path("runs/demo")
    """The folder to write."""
