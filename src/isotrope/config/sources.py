"""Where activations come from."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from isotrope.config.base import (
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

PILE = "monology/pile-uncopyrighted"
MODEL_ONLY = (
    "model",
    "layer",
    "input_layer",
    "revision",
    "data",
    "text_column",
    "split",
    "context",
    "chat_template",
    "roles",
)
NOT_SYNTHETIC = *MODEL_ONLY, "max_norm_ratio", "transcode"


class ModelOptions(Runtime):
    group = "The model and the text"
    model: Name | None = None
    """A Hugging Face causal language model: its id or folder."""
    layer: Layer | None = None
    """The block whose output is read, counted from 0; a SAELens hook name; a module; or MODULE.input."""
    revision: str | None = None
    """A branch, tag or commit of the model."""
    data: Names = (PILE,)
    """A Hub data set (id or id:config), or local files, folders or globs; 'sample' is the bundled text."""
    text_column: str | None = None
    """The column that holds the text, if it is not called text."""
    split: str = "train"
    """The split of a data set on the Hub, or of one saved in a folder."""
    context: Annotated[Count, Field(gt=1)] | None = None
    """Tokens per context, BOS included: 128; 1,024 in the paper's recipe; 2,048 for conversations."""
    chat_template: Name | None = None
    """For conversations: a model whose template to use in place of the model's own, or a .jinja file."""
    roles: Annotated[tuple[Annotated[str, AfterValidator(str.lower)], ...], BeforeValidator(as_tuple)] = ()
    """Of conversations, use only the turns of these roles, such as assistant. The model reads them all."""
    precision: Literal["auto", "float32"] = "auto"
    """auto runs products in 16 bits where that is faster and accurate enough; float32 is exact."""
    max_norm_ratio: Annotated[float, Field(gt=1)] | None = None
    """Leave out tokens whose norm is over this multiple of the median; inf keeps them.
    If left out: 3, unless the larger ones are a real share of the data and no attention sinks."""
    seed: Seed = 0
    """Seeds every random choice."""


class SourceOptions(ModelOptions):
    group = ModelOptions.group
    held_out_tokens: Count = 65_536
    """Tokens set aside for the final scores; at most about a tenth of the data."""
    transcode: bool = False
    """Read a module's input with its output, for a transcoder. A layer's number then means its MLP."""
    input_layer: Layer | None = None
    """Where a transcoder reads, if not at the input of what it predicts. Named as --layer is."""
    data_version: Annotated[Literal[1, 2], Field(json_schema_extra={"flag": False})] = 2
    """1 marks a job begun under format version 1, which goes on reading and holding out its data that way."""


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


Layers = Annotated[Layer | tuple[Layer, ...] | None, BeforeValidator(one_or_many)]


class CollectConfig(SourceOptions):
    """Run a model over text and store one layer's activations."""

    layer: Layers = None  # type: ignore[assignment]
    """The block whose output is read, counted from 0, or the name of any module; or several, in one pass."""
    tokens: Count
    """How many activations to store."""
    out: Folder
    """The folder to write. Several layers each get a folder in it, such as layer-8."""

    record_name = "store.json"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model is None or self.layer in (None, ()):
            raise ValueError("give --model and --layer")
        return self

    @classmethod
    def recorded(cls, folder: Path) -> dict[str, Any]:
        """Several layers have each recorded the options that they share."""
        of_store = super().recorded
        if layers := list(filter(None, map(of_store, sorted(folder.glob("layer-*"))))):
            return layers[0] | {"layer": [each["layer"] for each in layers]}
        return of_store(folder)

    def per_layer(self) -> list[Self]:
        if not isinstance(layers := self.layer, tuple):
            return [self]
        return [
            self.of(self, {"layer": each, "out": self.out / f"layer-{each}"})
            for each in dict.fromkeys(layers)
        ]


class SpectrumConfig(SourceOptions):
    """Measure how ill-conditioned each layer's activations are, and how many tokens a whitener needs."""

    layer: Layers = None  # type: ignore[assignment]
    """Blocks, counted from 0, or names of modules; every block if left out."""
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
