"""What training needs from any supply of activations."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from isotrope.activations.exclusion import Exclusion, TokenCounts


@dataclass(frozen=True)
class Provenance:
    """Where activations came from. The model's fields are None for the user's own arrays."""

    model: str | None = None
    revision: str | None = None
    module: str | None = None
    hook_name: str | None = None
    context: int | None = None
    data: str | None = None
    precision: str | None = None
    precision_error: float | None = None


class Chunk(NamedTuple):
    rows: Tensor  # [n, d] float32, with excluded tokens already left out
    counts: TokenCounts
    epoch: int


class Source(Protocol):
    d: int
    provenance: Provenance
    exclusion: Exclusion
    size: int | None  # training rows in one pass, if known

    def chunks(self, start: int) -> Iterator[Chunk]:
        """From the `start`th chunk on, epoch after epoch. The same start gives the same chunks."""

    def held_out(self) -> Tensor:
        """[n, d] rows that no chunk holds."""

    def held_out_contexts(self) -> Tensor | None:
        """The token ids behind them, if they came from a model."""
