"""Where activations come from."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from isotrope.config.base import (
    NOT_AN_OPTION,
    Config,
    Count,
    Folder,
    Layer,
    Name,
    Names,
    Positive,
    Runtime,
    Seed,
    Share,
    as_tuple,
    one_or_many,
)
from isotrope.errors import InputError
from isotrope.migrations import read_record
from isotrope.storage import entries_of

PILE = "monology/pile-uncopyrighted"
MODEL_ONLY = (
    "model",
    "layer",
    "input_layer",
    "revision",
    "second_model",
    "second_revision",
    "data",
    "text_column",
    "split",
    "context",
    "chat_template",
    "roles",
    "token_type",
)
NOT_SYNTHETIC = *MODEL_ONLY, "max_norm_ratio", "transcode", "cross_layer", "crosscode"


class ModelOptions(Runtime):
    group = "The model and the text"
    model: Name | None = None
    """A Hugging Face language model, or an encoder of images or sound: its id or folder."""
    layer: Layer | None = None
    """The block whose output is read, counted from 0; a SAELens hook name; a module; or MODULE.input."""
    revision: str | None = None
    """A branch, tag or commit of the model."""
    second_model: Name | None = None
    """The second model of a crosscoder. To train, it may also follow the first, as in --model BASE TUNED."""
    second_revision: str | None = None
    """Its branch, tag or commit. Alone, it means the first model at that revision."""
    data: Names = (PILE,)
    """A Hub data set (id or id:config), or local files, folders or globs, of what the model reads.
    'sample' is the bundled text."""
    text_column: str | None = None
    """The column to read, if it is not called text, image or audio."""
    split: str = "train"
    """The split of a data set on the Hub, or of one saved in a folder."""
    context: Annotated[Count, Field(gt=1)] | None = None
    """Tokens per context, BOS included: 128; 1,024 in the paper's recipe; 2,048 for conversations;
    1,024 for proteins. For sound, the frames in a window."""
    chat_template: Name | None = None
    """For conversations: a model whose template to use in place of the model's own, or a .jinja file."""
    roles: Annotated[tuple[Annotated[str, AfterValidator(str.lower)], ...], BeforeValidator(as_tuple)] = ()
    """Of conversations, use only the turns of these roles, such as assistant. The model reads them all."""
    token_type: Literal["patch", "class", "register"] | None = None
    """Of images, which positions to use: patch, unless the SAE was trained on others."""
    precision: Literal["auto", "float32"] = "auto"
    """auto runs products in 16 bits where that is faster and accurate enough; float32 is exact."""
    max_norm_ratio: Annotated[float, Field(gt=1)] | None = None
    """Leave out tokens whose norm is over this multiple of the median; inf keeps them.
    If left out: 3, unless the larger ones are a real share of the data and no attention sinks."""
    seed: Seed = 0
    """Seeds every random choice."""

    @property
    def second(self) -> tuple[str, str | None] | None:
        """The second model and its revision."""
        name = self.second_model or (self.second_revision and self.model)
        return (name, self.second_revision) if name else None


Layers = Annotated[Layer | tuple[Layer, ...] | None, BeforeValidator(one_or_many)]


class SourceOptions(ModelOptions):
    group = ModelOptions.group
    layer: Layers = None  # type: ignore[assignment]
    """The block whose output is read, counted from 0; a SAELens hook name; a module; or MODULE.input.
    Several, or all, share one pass over the model, and each gets a folder in --out, such as layer-8."""
    held_out_tokens: Count = 65_536
    """Tokens set aside for the final scores; at most about a tenth of the data."""
    transcode: bool = False
    """Read a module's input with its output, for a transcoder. A layer's number then means its MLP."""
    input_layer: Layer | None = None
    """Where a transcoder reads, if not at the input of what it predicts. Named as --layer is, or as a hook
    in the same block, such as hook_resid_mid."""
    cross_layer: bool = False
    """With --transcode: one transcoder for all the layers, whose latents write to every later MLP too."""
    crosscode: bool = False
    """One dictionary for all the layers, or for one layer of two models."""
    data_version: Annotated[Literal[1, 2], NOT_AN_OPTION] = 2
    """1 marks a job begun under format version 1, which goes on reading and holding out its data that way."""

    @property
    def is_joint(self) -> bool:
        return self.cross_layer or self.crosscode

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if self.cross_layer and not self.transcode:
            raise ValueError("--cross-layer is a kind of transcoder; add --transcode")
        if self.crosscode and self.transcode:
            raise ValueError("give --crosscode or --transcode, not both")
        if self.second and not self.crosscode:
            raise ValueError("two models are for a crosscoder; add --crosscode")
        if self.second and (isinstance(self.layer, tuple) or self.reads_every_layer):
            raise ValueError("a crosscoder of two models reads one --layer")
        return self

    @property
    def reads_every_layer(self) -> bool:
        return str(self.layer).lower() == "all" or (self.cross_layer and self.layer is None)


class LayerJobs(SourceOptions):
    """Several layers are a job each, unless one dictionary is for them all."""

    paired = "model", "revision"

    sibling_layers: Annotated[tuple[Layer, ...], NOT_AN_OPTION] = ()
    """Of the command that this job is a part of, some of which may not have begun."""
    out: Folder
    """The folder to write."""

    @classmethod
    def recorded(cls, folder: Path) -> dict[str, Any]:
        """Several layers have each recorded the options that they share."""
        records = sorted(folder.glob(f"layer-*/{cls.record_name}"))
        if not records:
            return super().recorded(folder)
        layers: list[int | str] = []
        for path in records:
            with entries_of(path):
                record = read_record(path)
                layers += record.get("config", {}).get("sibling_layers") or [record["settings"]["layer"]]
        return super().recorded(records[0].parent) | {"layer": list(dict.fromkeys(layers))}

    @property
    def is_per_layer(self) -> bool:
        return isinstance(self.layer, tuple) and not self.is_joint

    def per_layer(self) -> list[Self]:
        if not isinstance(self.layer, tuple) or self.is_joint:
            return [self]
        if (self.out / str(self.record_name)).exists():
            raise InputError(f"{self.out} holds a different job, of one layer; choose another --out")
        return [
            self.of(self, {"layer": each, "sibling_layers": self.layer, "out": self.out / f"layer-{each}"})
            for each in dict.fromkeys(self.layer)
        ]


class SyntheticOptions(Config):
    """Activations made from known features."""

    group = "With --synthetic"

    dimensions: Annotated[Count, Field(ge=2, le=8192)] = 256
    """The size of an activation."""
    features: Annotated[Count, Field(ge=2, le=16_384)] = 2048
    """The number of true features."""
    active: Annotated[Positive, Field(le=1024)] = 16.0
    """The mean number of features drawn for a token."""
    zipf: Annotated[float, Field(ge=0, le=4)] = 0.7
    """The feature of rank r is drawn with a probability ∝ r^−zipf."""
    correlation: Share = 0.3
    """The share of a token's draws that come from its one topic."""
    hierarchy: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """The share of features that have a parent, which fires whenever they do."""
    noise: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The share of the variance that is isotropic noise."""
    anisotropy: Annotated[float, Field(ge=0, le=4)] = 1.0
    """The features' variance along axis i is ∝ i^−anisotropy."""


class CollectConfig(LayerJobs):
    """Run a model over text and store the activations of one layer, or of several."""

    tokens: Count
    """How many activations to store."""

    record_name = "store.json"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model is None or (self.layer in (None, ()) and not self.cross_layer):
            raise ValueError("give --model and --layer")
        return self


class SpectrumConfig(SourceOptions):
    """Measure how ill-conditioned each layer's activations are, and how many tokens a whitener needs."""

    layer: Layers = None
    """Blocks, counted from 0, or names of modules; every block if left out."""
    second_model: Annotated[None, NOT_AN_OPTION] = None
    second_revision: Annotated[None, NOT_AN_OPTION] = None
    cross_layer: Annotated[Literal[False], NOT_AN_OPTION] = False
    crosscode: Annotated[Literal[False], NOT_AN_OPTION] = False
    activations: Names = ()
    """Instead of a model: folders from collect, or [n, d] .npy or .safetensors files, each on its own."""
    tokens: Count = 262_144
    """The most tokens that a whitener is fitted on."""
    out: Folder
    """The folder to write."""

    record_name = "spectrum.json"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.model) == bool(self.activations):
            raise ValueError("give either --model or --activations")
        if self.transcode:
            raise ValueError("--transcode has no effect on a spectrum; leave it out")
        return self
