"""The options of `train`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from isotrope.config.base import (
    Config,
    Count,
    Counts,
    Folder,
    Name,
    Names,
    Positive,
    Runtime,
    Seed,
    Share,
    as_tuple,
)
from isotrope.config.sources import SourceOptions, SyntheticOptions

# With the name that reports give each.
ARCHITECTURES = {
    "topk": "TopK",
    "relu": "ReLU",
    "batchtopk": "BatchTopK",
    "matryoshka": "Matryoshka",
    "jumprelu": "JumpReLU",
    "gated": "Gated",
}
_COUNTED, _WITH_L1 = ("topk", "batchtopk", "matryoshka"), ("relu", "gated")


WHITENING_OPTIONS = "whitening", "strength", "denoise", "loss_whitening"
GENTLE = {"strength": 0.25, "loss_whitening": 1.0}


class SaeOptions(Config):
    arch: Literal["topk", "relu", "batchtopk", "matryoshka", "jumprelu", "gated"] = "topk"
    """The architecture."""
    width: Count | None = None
    """The number of latents; 16 times the activations' size if left out."""
    k: Count | None = None
    """topk, batchtopk and matryoshka: latents per token; 64 if left out, or less for a very small SAE."""
    l1: Positive | None = None
    """relu and gated: a fixed L1 penalty."""
    l0: Positive | None = None
    """The mean number of latents per token to aim at. relu, jumprelu and gated steer their penalty to it."""
    prefixes: Counts = ()
    """matryoshka: the widths of the nested dictionaries; a sixteenth and a quarter of it if left out."""
    skip: bool = False
    """Give a transcoder a linear skip connection."""
    init: Name | None = None
    """Fine-tune this SAE, ours or a peer's. Options that are left out take the values that it recorded."""
    whitening: Literal["gentle", "pca", "zca", "none"] = "gentle"
    """gentle is pca with --strength 0.25 --loss-whitening 1. pca is the paper's method, which --recipe paper
    or any of the next three options implies. zca turns it back to the model's axes."""
    strength: Share = 1.0
    """How far pca or zca whitens, from 0 (only centre and rotate) to 1."""
    denoise: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """This share of the directions, the weakest, are amplified no more than the next one."""
    loss_whitening: Share = 0.0
    """Where pca or zca takes the reconstruction loss, from 0 (raw space) to 1 (whitened space)."""
    whitener_tokens: Count | None = None
    """Tokens that the whitener is fitted on; set by the recipe if left out."""
    recipe: Literal["default", "paper"] = "default"
    """default adapts to the run's size; paper is the paper's Appendix A."""
    lr: Annotated[Positive, Field(le=1e6)] | None = None
    """The peak learning rate; set by the recipe if left out."""
    batch_size: Annotated[Count, Field(gt=1, le=2**20)] = 2048
    """Tokens per step."""
    tokens: Count | None = None
    """Tokens to train on. If left out: 20M from a model, one pass over a store, or the paper's 500M."""
    closing_tokens: Count | None = None
    """Then train on this many more, on the model's own output with the SAE spliced in."""
    closing_loss: Literal["kl", "ce"] = "kl"
    """What that phase lowers: the divergence from the model's predictions, or its next-token loss."""

    @model_validator(mode="after")
    def _check_sparsity(self) -> Self:
        given = self.changed("k", "l1", "l0")
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} both set the sparsity; give one")
        if self.init and "arch" not in self.model_fields_set:
            return self
        if self.l1 and self.arch not in _WITH_L1:
            raise ValueError("--l1 needs --arch relu or gated")
        if self.arch == "topk" and self.l0 and self.l0 % 1:
            raise ValueError("a TopK SAE needs a whole number for --l0")
        if self.k and self.arch not in _COUNTED:
            raise ValueError(f"--k needs --arch topk, batchtopk or matryoshka; for {self.arch} give --l0")
        if self.width and (self.k or self.l0 or 0) > self.width:
            raise ValueError(f"{given[0]} {self.k or self.l0:g} is above the width, {self.width}")
        return self

    @model_validator(mode="after")
    def _check_nothing_is_idle(self) -> Self:
        if self.prefixes and self.arch != "matryoshka":
            raise ValueError("--prefixes needs --arch matryoshka")
        if self.whitening == "none" and (idle := self.changed("strength", "denoise", "loss_whitening")):
            raise ValueError(f"{idle[0]} has no effect with --whitening none")
        if not self.strength and (idle := self.changed("denoise", "loss_whitening")):
            raise ValueError(f"{idle[0]} has no effect at --strength 0")
        if self.changed("closing_loss") and not self.closing_tokens:
            raise ValueError("--closing-loss needs --closing-tokens")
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
INCIDENTAL = {"out", "checkpoint_seconds", "log_to", *Runtime.model_fields}


class TrainConfig(SyntheticOptions, SourceOptions, SaeOptions):
    """Train an SAE, or a transcoder, from a model or from stored or synthetic activations."""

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
    out: Folder
    """The folder to write."""

    record_name = "run.json"

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if not self.synthetic and (idle := self.changed(*SyntheticOptions.model_fields)):
            raise ValueError(f"{idle[0]} needs --synthetic")
        return self

    @property
    def order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed
