"""What an architecture has to supply for training, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import ClassVar, Protocol

from torch import Tensor

from isotrope.kernels import PortableKernels, SparseCode
from isotrope.sae.batch import Batch, Fit
from isotrope.sae.parameters import Gradients, Weights
from isotrope.world import World


class Rule(Protocol):
    """Which latents of a trained SAE fire."""

    name: ClassVar[str]

    def activate(self, pre: Tensor) -> Tensor:
        """Dense and differentiable."""

    def select(self, kernels: PortableKernels, x: Tensor, encoder: Tensor, bias: Tensor) -> SparseCode:
        """The same, as a sparse code."""


class Objective(ABC):
    """An architecture in training."""

    vectors: ClassVar[tuple[str, ...]] = ()  # its own parameters, each with a number per latent
    state: dict[str, Tensor]  # saved in checkpoints, and the same in every process

    @abstractmethod
    def gradients(self, batch: Batch, weights: Weights, out: Gradients, idle: Tensor) -> Fit:
        """Overwrite `out`, but for the shared parameters' gradients, which the trainer derives."""

    @abstractmethod
    def trained(self, weights: Weights) -> tuple[Rule, Tensor, Tensor]:
        """The rule, encoder and b_enc of the SAE to save."""

    def d_projection(self, weights: Weights, out: Gradients) -> Tensor:
        """The gradient at x @ encoder.T, summed over tokens."""
        return out.b_enc

    def start(self, weights: Weights, thresholds: Tensor, world: World) -> None:  # noqa: B027
        """Begin as, or near, the JumpReLU SAE with these weights and thresholds."""

    def prepare(self, idle: Tensor, tokens_ahead: int, world: World) -> None:  # noqa: B027
        """Called between steps, where reading from the device is allowed.

        `idle` counts the tokens since each latent last fired. The next call comes within `tokens_ahead`.
        """

    def shape(self, step: int) -> Hashable:
        """Equal for steps that launch the same kernels on the same tensors; None if this one is unique."""
        return None

    def report(self) -> dict[str, float]:
        """Figures for the log."""
        return {}
