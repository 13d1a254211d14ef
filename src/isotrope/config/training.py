"""The options of `train`."""

import json
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from isotrope.config.base import (
    NOT_AN_OPTION,
    WHITENING_OPTIONS,
    Config,
    Count,
    CountOrZero,
    Counts,
    Folder,
    Layer,
    Name,
    Names,
    Positive,
    Runtime,
    Seed,
    Share,
    as_tuple,
)
from isotrope.config.sources import LayerJobs, SourceOptions, SyntheticOptions
from isotrope.migrations import read_record

GENTLE = {"strength": 0.25, "loss_whitening": 1.0}
Beta = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _two_betas(value: Any) -> Any:
    if value is not None and len(as_tuple(value)) != 2:
        raise ValueError("give two numbers, such as 0.9 0.999")
    return value


def _assignments(value: Any) -> Any:
    """From name=value on a command line. A value is JSON, or else text."""
    if not isinstance(value, list | tuple):
        return value
    options = {}
    for name, equals, text in (str(each).partition("=") for each in value):
        if not equals:
            raise ValueError(f"'{name}' is not of the form name=value")
        try:
            options[name] = json.loads(text)
        except ValueError:
            options[name] = text
    return options


class ArchitectureOptions(Config):
    group = "The SAE"

    arch: Annotated[str, Field(pattern=r"^[\w-]+$"), AfterValidator(str.lower)] = "topk"
    """topk, relu, batchtopk, matryoshka, jumprelu, gated, or one that you have registered."""
    width: Count | None = None
    """The number of latents; 16 times a layer's size if left out.
    With --cross-layer: in each layer, and 4 times."""
    k: Count | None = None
    """topk, batchtopk and matryoshka: latents per token; 64 if left out, or less for a very small SAE.
    With --cross-layer: per token and layer, and 16."""
    l1: Positive | None = None
    """relu and gated: a fixed L1 penalty."""
    l0: Positive | None = None
    """The mean number of latents per token to aim at. relu, jumprelu and gated steer their penalty to it."""
    prefixes: Counts = ()
    """matryoshka: the widths of the nested dictionaries; a sixteenth and a quarter of it if left out."""
    arch_options: Annotated[dict[str, JsonValue], BeforeValidator(_assignments)] = {}  # noqa: RUF012
    """The hyperparameters of your own architecture, as name=value."""
    skip: bool = False
    """Give a transcoder a linear skip connection."""
    init: Name | None = None
    """Fine-tune this SAE, ours or a peer's. Options that are left out take the values that it recorded."""


class WhiteningOptions(Config):
    group = "Whitening"

    whitening: Literal["gentle", "pca", "zca", "none"] = "gentle"
    """gentle is pca with --strength 0.25 --loss-whitening 1. pca is the paper's method, which --recipe paper
    or any of --strength, --denoise and --loss-whitening implies. zca turns it back to the model's axes."""
    strength: Share = 1.0
    """How far pca or zca whitens, from 0 (only centre and rotate) to 1."""
    denoise: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """This share of the directions, the weakest, are amplified no more than the next one."""
    loss_whitening: Share = 0.0
    """Where pca or zca takes the reconstruction loss, from 0 (raw space) to 1 (whitened space)."""
    whitener_tokens: Count | None = None
    """Tokens that the whitener is fitted on; set by the recipe if left out."""


class RecipeOptions(Config):
    group = "The recipe, which sets those that are left out"

    recipe: Literal["default", "paper"] = "default"
    """default adapts to the run's size; paper is the paper's Appendix A."""
    tokens: Count | None = None
    """Tokens to train on. If left out: 20M from a model, one pass over a store, or the paper's 500M.
    More than a finished run had extends it."""
    passes: Annotated[Count, Field(le=1000)] | None = None
    """Times that each activation is trained on. From a model, --tokens counts the repeats too, and the model
    runs once for them. For stored activations, this sets the run's length in place of --tokens."""
    batch_size: Annotated[Count, Field(gt=1, le=2**20)] | None = None
    """Tokens per step."""
    lr: Annotated[Positive, Field(le=1e6)] | None = None
    """The peak learning rate."""
    bias_lr_factor: Annotated[Positive, Field(le=1e6)] | None = None
    """Biases learn at this multiple of it."""
    encoder_lr_factor: Annotated[Positive, Field(le=1e6)] | None = None
    """The encoder learns at this multiple of it."""
    encoder_coupling: Annotated[float, Field(ge=0, le=10)] | None = None
    """The encoder also moves by this multiple of the decoder's change; 0 turns that off."""
    warmup_steps: CountOrZero | None = None
    """Steps over which it rises from 0."""
    decay_steps: CountOrZero | None = None
    """The last steps, over which it falls to 0."""
    betas: Annotated[tuple[Beta, Beta] | None, BeforeValidator(_two_betas)] = None
    """Adam's two."""
    adam_epsilon: Annotated[float, Field(ge=1e-30, le=1)] | None = None
    """Adam's ε."""
    max_grad_norm: Annotated[float, Field(gt=0)] | None = None
    """The gradient is clipped to this norm; inf turns that off."""
    initialisation: Literal["data", "uniform", "gaussian"] | None = None
    """Whether latents start as tokens, or at random as the paper's TopK (uniform) or ReLU (gaussian) SAEs."""
    decoder_norm: Literal["unit", "free"] | None = None
    """Whether the decoder's rows are held at norm 1."""
    dead_after: Count | None = None
    """A latent is dead after this many tokens without firing."""
    aux_weight: Weight | None = None
    """The weight of the AuxK loss, which revives dead latents; 0 turns it off."""
    aux_k: Count | None = None
    """The number of dead latents per token in the AuxK loss."""
    bandwidth: Positive | None = None
    """jumprelu: the width of the band in which a threshold learns, as a share of the input's norm."""
    threshold_steps: Count | None = None
    """batchtopk and matryoshka: the saved threshold is the mean cutoff of about this many last steps."""
    penalty_warmup_steps: CountOrZero | None = None
    """Steps over which an L1 or L0 penalty rises from 0."""
    steering_rate: Share | None = None
    """With --l0, the most that the logarithm of the penalty's weight drifts in a step."""
    shuffle_tokens: Count | None = None
    """The size of the shuffle buffer."""
    closing_tokens: Count | None = None
    """Then fine-tune end to end on this many more: on the model's own output, with the SAE spliced in."""
    closing_loss: Literal["kl", "ce"] = "kl"
    """What that phase lowers: the divergence from the model's predictions, or its next-token loss."""
    closing_lr: Annotated[Positive, Field(le=1e6)] | None = None
    """The learning rate that it starts at."""


class SaeOptions(RecipeOptions, WhiteningOptions, ArchitectureOptions):
    @model_validator(mode="after")
    def _check_sparsity(self) -> Self:
        given = self.changed("k", "l1", "l0")
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} both set the sparsity; give one")
        if self.width and (self.k or self.l0 or 0) > self.width:
            raise ValueError(f"{given[0]} {self.k or self.l0:g} is above the width, {self.width}")
        return self

    @model_validator(mode="after")
    def _check_all_have_an_effect(self) -> Self:
        if self.whitening == "none" and (unused := self.changed("strength", "denoise", "loss_whitening")):
            raise ValueError(f"{unused[0]} has no effect with --whitening none")
        if not self.strength and (unused := self.changed("denoise", "loss_whitening")):
            raise ValueError(f"{unused[0]} has no effect at --strength 0")
        if not self.closing_tokens and (unused := self.changed("closing_loss", "closing_lr")):
            raise ValueError(f"{unused[0]} needs --closing-tokens")
        if self.init and self.initialisation:
            raise ValueError("--initialisation has no effect with --init")
        if self.l1 and self.steering_rate is not None:
            raise ValueError("--steering-rate has no effect on a fixed --l1")
        return self

    @model_validator(mode="after")
    def _resolve_whitening(self) -> Self:
        """What follows from other options is filled in, and still counts as left out."""
        given = self.model_fields_set
        if "whitening" not in given and self.names_whitening:
            vars(self)["whitening"] = "pca"
        if self.whitening == "gentle":
            vars(self).update({name: value for name, value in GENTLE.items() if name not in given})
        return self

    @property
    def names_whitening(self) -> bool:
        return self.recipe == "paper" or not self.model_fields_set.isdisjoint(WHITENING_OPTIONS)


# Options of `train` that do not change its result.
INCIDENTAL = {"out", "sibling_layers", "checkpoint_seconds", "log_to", *Runtime.model_fields}


class TrainConfig(SyntheticOptions, LayerJobs, SaeOptions):
    """Train SAEs, transcoders or a crosscoder, from a model or from stored or synthetic activations."""

    common = "model", "layer", "data", "activations", "out", "tokens", "arch", "width", "k", "l0", "whitening"

    activations: Names = ()
    """Instead of a model: a folder from collect, or [n, d] .npy or .safetensors files."""
    synthetic: bool = False
    """Instead of a model: activations made from known features, which eval scores the SAE against."""
    data_seed: Seed | None = None
    """Seeds the order of the data apart from --seed, so that several seeds can share one pass."""
    snapshots: Counts = ()
    """Also save the SAE as it is after each of these token counts, under snapshots/."""
    log_to: Annotated[tuple[Literal["tensorboard", "wandb"], ...], BeforeValidator(as_tuple)] = ()
    """Also send the log there."""
    checkpoint_seconds: Positive = 300.0
    """Time between checkpoints."""

    record_name = "run.json"

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if not self.synthetic and (unused := self.changed(*SyntheticOptions.model_fields)):
            raise ValueError(f"{unused[0]} needs --synthetic")
        if self.init and (self.is_per_layer or self.reads_every_layer):
            raise ValueError("--init is for one --layer at a time")
        return self

    @property
    def order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed


class DiffConfig(SourceOptions, SaeOptions):
    """Find the latents that belong to one of two models alone, with a crosscoder."""

    common = "layer", "data", "out", "tokens", "width", "k"
    paired = ("revision",)

    model: Annotated[None, NOT_AN_OPTION] = None
    second_model: Annotated[None, NOT_AN_OPTION] = None
    transcode: Annotated[Literal[False], NOT_AN_OPTION] = False
    input_layer: Annotated[None, NOT_AN_OPTION] = None
    cross_layer: Annotated[Literal[False], NOT_AN_OPTION] = False
    crosscode: Annotated[Literal[True], NOT_AN_OPTION] = True
    skip: Annotated[Literal[False], NOT_AN_OPTION] = False
    init: Annotated[None, NOT_AN_OPTION] = None
    layer: Layer
    """The block whose output is compared, counted from 0; a SAELens hook name; or a module."""
    arch: Annotated[str, AfterValidator(str.lower)] = "batchtopk"
    """The crosscoder's: batchtopk, topk or jumprelu. An L1 penalty makes shared latents look specific."""
    profile_tokens: Count = 500_000
    """Tokens on which latents are then checked, and from which their contexts come."""
    checkpoint_seconds: Positive = 300.0
    """Time between checkpoints."""
    out: Folder
    """The folder to write."""

    record_name = "diff.json"
    run_folder: ClassVar[str] = "crosscoder"

    @classmethod
    def recorded(cls, folder: Path) -> dict[str, Any]:
        """The crosscoder's run has recorded all but one of the options."""
        of_run = TrainConfig.recorded(folder / cls.run_folder)
        of_run |= {"arch": of_run.get("arch", "topk")} if of_run else {}
        own = read_record(path) if (path := folder / "diff.json").is_file() else {}
        return {name: each for name, each in (of_run | own).items() if name in cls.options()}
