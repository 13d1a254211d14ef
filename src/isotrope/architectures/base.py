"""What an architecture is."""

import copy
import inspect
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Literal

from torch import Tensor

from isotrope.architectures.batch import Batch, Latents
from isotrope.architectures.penalty import Penalty
from isotrope.architectures.start import scale_to_fit
from isotrope.config import SaeOptions
from isotrope.errors import InputError
from isotrope.kernels import SparseCode
from isotrope.recipe import Recipe
from isotrope.sae import Activation

AUXK_OPTIONS = "aux_weight", "aux_k"
PENALTY_OPTIONS = "penalty_warmup_steps", "steering_rate"


class Architecture(Activation):
    """Subclass this, give it a `name` and an `activation`, and decorate it with `isotrope.register`.

    The encoder, the decoder and their biases are made for it. Its own parameters and buffers, of any shape,
    are trained, checkpointed and saved with them.
    """

    label: ClassVar[str | None] = None  # in reports
    # Which option besides --l0 sets its sparsity. With "l1" or "l0", see `Penalised`.
    sparsity: ClassVar[Literal["k", "l1", "l0"]] = "k"
    options: ClassVar[dict[str, Any]] = {}  # its own hyperparameters, which --arch-options changes
    defaults: ClassVar[dict[str, Any]] = {}  # for options of the recipe, such as lr
    paper_defaults: ClassVar[dict[str, Any]] = {}  # further ones under --recipe paper
    unused_options: ClassVar[tuple[str, ...]] = ()  # of the recipe, which are refused
    # A parameter learns at the rate times bias_lr_factor to this power, or to 0 if it is not named.
    bias_powers: ClassVar[dict[str, float]] = {}

    # Optionally, the gradients of `loss` by hand. See `backward.py`.
    gradients: Callable[..., Any] | None = None
    # Its parameters of shape [width], as those gradients take them.
    per_latent: ClassVar[tuple[str, ...]] = ()
    # Whether they hold for a cross-layer transcoder too.
    cross_layer: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        """A shortcut that a class inherits is right only for the methods that it was written for."""
        methods = {name for name, each in vars(cls).items() if inspect.isfunction(each)}
        stale = ["encode", "saved"] if "activation" in methods else []
        stale += ["gradients", "cross_layer"] if methods else []
        for name in stale:
            if name not in vars(cls):
                setattr(cls, name, vars(Architecture)[name])

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe

    @classmethod
    def check(cls, options: SaeOptions) -> None:
        """May raise `InputError`, before any work is done."""

    @property
    def k(self) -> int:
        """--k or --l0, as a whole number."""
        return min(max(round(self.recipe.l0 or 64), 1), self.recipe.width)

    def activation(self, pre: Tensor) -> Tensor:
        """[tokens, width] pre-activations to latents. `self.training` is False once the SAE is saved."""
        raise NotImplementedError

    def forward(self, pre: Tensor) -> Tensor:
        latents = self.activation(rows := pre.reshape(-1, pre.shape[-1]))
        if not isinstance(latents, Tensor) or latents.shape != rows.shape:
            raise InputError(f"the activation of {self.name} must give a tensor of its input's shape")
        return latents.reshape(pre.shape)

    def encode(self, batch: Batch) -> Latents:
        """The latents in training. Override it to use the batch's sparse operations, which are faster."""
        return self(batch.pre_activations)

    def loss(self, batch: Batch, latents: Latents, x_hat: Tensor) -> Tensor:
        return batch.mse(x_hat)

    def start(self, batch: Batch) -> None:
        """Finish the initialisation from data, in which the encoder still lacks its scale."""
        latents = self.encode(batch)
        scale_to_fit(batch, latents if isinstance(latents, SparseCode) else SparseCode.from_dense(latents))

    def start_at(self, batch: Batch, thresholds: Tensor) -> None:
        """Begin as, or near, the JumpReLU SAE with the batch's weights and these thresholds."""

    def after_step(self, step: int, l0: Tensor) -> None:
        """Update buffers."""

    def log(self) -> dict[str, float]:
        """Figures for the log."""
        return {}

    def saved(self, encoder: Tensor, b_enc: Tensor) -> tuple[Activation, Tensor, Tensor]:
        """The activation function, encoder and b_enc of the SAE to save."""
        return copy.deepcopy(self).eval().requires_grad_(False), encoder, b_enc

    def density(self) -> float:
        """The share of latents that fire, by which `gradients` gets sparse or dense kernels. It may wait."""
        return self.k / self.recipe.width

    def graph_key(self, step: int) -> Hashable:
        """Equal for steps whose `gradients` launch the same kernels. None keeps a step out of CUDA graphs."""
        return None


class Penalised(Architecture):
    """An architecture whose loss has a penalty, of weight `self.penalty.at(batch.step)`."""

    sparsity: ClassVar[Literal["k", "l1", "l0"]] = "l1"
    defaults: ClassVar[dict[str, Any]] = {"aux_weight": 0}

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.penalty = Penalty(recipe)

    def after_step(self, step: int, l0: Tensor) -> None:
        self.penalty.observe(step, l0)

    def log(self) -> dict[str, float]:
        return {f"{self.sparsity}_weight": float(self.penalty.weight)}

    def density(self) -> float:
        return float(self.penalty.l0) / self.recipe.width

    def graph_key(self, step: int) -> Hashable:
        return None if step < self.penalty.plan.warmup_steps else self.name
