"""The options of the commands that use or compare SAEs."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from isotrope.config.base import (
    NOT_AN_OPTION,
    Config,
    Count,
    CountOrZero,
    Folder,
    Name,
    Names,
    Runtime,
    Seed,
    as_numbers,
    as_tuple,
)
from isotrope.config.sources import PILE, ModelOptions

OPEN_WEB_TEXT = "Skylion007/openwebtext"


class UseOptions(ModelOptions):
    """For commands that run an SAE on its model."""

    group = ModelOptions.group

    max_norm_ratio: Annotated[float, Field(gt=1)] | None = None
    """Leave out tokens over this multiple of the median norm; inf keeps them, as SAEBench does.
    If left out: the limit that the SAE trained under, or else one measured as for training."""
    transfer: bool = False
    """Allow a model or layer other than the SAE's own."""


class ScoringOptions(Config):
    group = "Scoring"

    metrics: Annotated[tuple[Annotated[str, AfterValidator(str.lower)], ...], BeforeValidator(as_tuple)] = (
        "core",
        "sparse_probing",
        "scr",
        "tpp",
        "recovery",
    )
    """What to score, your own metrics too. core is explained variance, L0, CE and the like; recovery is for
    synthetic data. absorption is scored only if it is named."""
    tasks: Names = ("saebench",)
    """Task files with text and label columns; 'saebench' is SAEBench's sets and 'sample' the bundled ones.
    'sae-probes' and 'sae-probes-quick' are that package's.
    For images or sounds: tables of paths and labels, or folders that hold a folder for each class."""
    texts_per_class: Annotated[Count, Field(ge=25)] = 2500
    """The most texts used from each class of a task, a fifth of them for testing."""
    probe_seeds: Annotated[Count, Field(le=100)] = 3
    """Probes trained per task. Figures are their mean."""
    ce_tokens: Count = 102_400
    """How many of the core tokens serve the CE loss score and KL divergence."""
    cache: Folder | None = None
    """Keeps activations and fetched text; $XDG_CACHE_HOME/isotrope or ~/.cache/isotrope if left out."""
    cache_gb: Annotated[float, Field(ge=0)] = 5.0
    """The most that it holds. The activations that were used longest ago make room."""


class EvalConfig(UseOptions, ScoringOptions):
    """Score SAEs, ours or a peer's, on SAEBench's metrics. Model and layer come from each SAE."""

    data: Names = (OPEN_WEB_TEXT,)
    """Text for the core figures: a Hub data set, or local files, folders or globs, or 'sample'."""
    context: Annotated[Count, Field(gt=1)] = 128
    """Tokens per context and the most per task text, BOS included."""
    activations: Names = ()
    """Instead of text: a folder from collect, or [n, d] .npy or .safetensors files. Core figures only."""
    tokens: Count = 409_600
    """Tokens for the other core figures."""
    references: bool = False
    """Add rows for the raw residual, PCA and a randomly initialised SAE."""
    json_file: Annotated[Folder | None, Field(alias="json")] = None
    """Also write every figure and interval to this file."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.changed("ce_tokens") and self.ce_tokens > self.tokens:
            raise ValueError(f"--ce-tokens is above --tokens, {self.tokens:,}")
        return self


class PushConfig(Config):
    """Upload an SAE to the Hugging Face Hub, with a model card."""

    repo: Annotated[str, Field(pattern=r"^[\w.-]+(/[\w.=-]+)+/?$")]
    """owner/repository, and optionally a folder in it."""
    public: bool = False
    """Let anyone see it. Without this, only a private repository is written."""
    overwrite: bool = False
    """Replace files that are already there."""


class _OnGivenTexts(UseOptions):
    """For functions that are given their texts, and read no data set."""

    data: Annotated[Names, NOT_AN_OPTION] = (PILE,)
    text_column: Annotated[None, NOT_AN_OPTION] = None
    split: Annotated[str, NOT_AN_OPTION] = "train"
    context: Annotated[Count, Field(gt=1)] | None = None
    """The most tokens that the model reads at once, BOS included: 1,024, or 2,048 of a conversation."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if unused := self.changed("data", "split"):
            raise ValueError(f"{unused[0]} has no effect here, where the texts are given")
        return self


class EncodeConfig(_OnGivenTexts):
    """Each token's latents."""

    stream: bool = False
    """Give an iterator of results for a few texts each, and keep nothing."""


class ContrastConfig(_OnGivenTexts):
    """The latents that tell two sets of texts apart."""

    pool: Literal["mean", "max", "last"] = "mean"
    """How a text's tokens give it one value for each latent."""
    permutations: Annotated[Count, Field(ge=19, le=1_000_000)] = 999
    """Random relabellings of the texts. No p can be under 1 / (this + 1)."""


class AttributeConfig(_OnGivenTexts):
    """What each latent adds to a logit."""

    method: Literal["integrated", "gradient"] = "integrated"
    """Activation times the mean gradient on the way from no latents to all, or times the gradient there."""
    steps: Annotated[Count, Field(le=1024)] | None = None
    """Gradients taken along that way. By default 16, then 64 and 256 until the attributions add up."""
    checked: CountOrZero = 10
    """How many of the largest attributions are held against a real ablation."""


class ProfileConfig(UseOptions):
    """What latents fire on."""

    tokens: Count = 1_000_000
    """Tokens to read."""
    activations: Name | None = None
    """Instead of text: a folder from collect, which spares running the model."""
    latents: Annotated[tuple[CountOrZero, ...], BeforeValidator(as_numbers)] = ()
    """Only these."""


class ExportConfig(ProfileConfig):
    """Write an SAE in a peer library's format."""

    common = "format", "out", "data", "tokens"

    format: Literal["saelens", "sparsify", "dictionary_learning", "circuit-tracer"]
    """The format to write. circuit-tracer's takes a cross-layer transcoder, or transcoders for all layers."""
    out: Folder
    """The folder to write."""
    data: Names = ("sample",)
    """circuit-tracer: the text that its feature pages quote from; 'sample' is the bundled text."""
    tokens: CountOrZero = 1_000_000
    """circuit-tracer: the most tokens to read for those pages; 0 leaves them out."""
    latents: Annotated[tuple[()], NOT_AN_OPTION] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for_pages = self.changed(
            *(name for name in ProfileConfig.model_fields if name not in Runtime.model_fields)
        )
        if for_pages and self.format != "circuit-tracer":
            raise ValueError(f"{for_pages[0]} is for --format circuit-tracer")
        return self


class LabelConfig(ProfileConfig):
    """Have a chat model say what latents respond to, and test it on its labels."""

    judge: Name
    """The chat model: its Hugging Face id or folder, or its name at --endpoint."""
    endpoint: str | None = None
    """An OpenAI-compatible API, such as http://localhost:8000/v1, to which excerpts of the text are sent.
    Its key is read from $ISOTROPE_API_KEY."""
    count: Count = 100
    """How many latents to draw at random, without --latents."""
    out: Folder | None = None
    """The folder to write, or to continue in."""

    record_name = "labels.json"


class BrowseConfig(ProfileConfig):
    """Write pages that show what each latent of an SAE means, or of two side by side."""

    latents: Annotated[tuple[()], NOT_AN_OPTION] = ()
    labels: Names = ()
    """Folders that label wrote for these SAEs."""
    out: Folder
    """The folder to write."""

    record_name = "browse.json"


class StudyConfig(Runtime):
    """Train, score and compare a grid of paired runs, and write a report."""

    out: Folder
    """The folder to write, or to continue in."""
    dry_run: bool = False
    """Only list the runs, with their tokens, memory and disk."""


class ReportConfig(Config):
    """Write one page with the settings, curves, firing densities and scores of finished or running runs."""

    out: Folder
    """The folder to write. An earlier report there is replaced."""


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

    record_name = "landscape.json"


class DemoConfig(Runtime):
    """Train SAEs on Pythia-70m with no whitening, the paper's and gentle, and compare them."""

    out: Folder = Path("runs/demo")
    """The folder to write."""
