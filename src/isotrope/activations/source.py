"""What training needs from any supply of activations."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.exclusion import Exclusion, TokenCounts
from isotrope.layout import Layout
from isotrope.paths import whereabouts
from isotrope.text.held_out import TrainedOn
from isotrope.whitening import RowWhitener
from isotrope.world import world

# A crosscoder or a cross-layer transcoder has one for each layer or model.
Place = str | list[str] | None


@dataclass(frozen=True)
class Provenance:
    """Where activations came from. The model's fields are None for the user's own arrays."""

    model: str | None = None
    revision: str | None = None
    pins_revision: bool = False  # whether the user chose it
    model_content: str | None = None
    module: Place = None
    hook_name: Place = None
    context: int | None = None
    data: str | None = None
    precision: str | None = None
    precision_error: float | None = None
    # For a transcoder, as `module` and `hook_name` are for what it predicts.
    input_module: Place = None
    input_hook_name: Place = None
    chat_template: str | None = None
    roles: Sequence[str] = ()
    held_out_rows: int | None = None  # of the user's own arrays
    data_version: int = 2  # as the option
    synthetic: dict[str, Any] | None = None  # the options and seed of data with known features
    blocks: int | None = None  # how many the model has
    reads: str | None = None  # for an encoder: text, proteins, images or sounds
    median_norm: float | None = None  # of an encoder's activations
    token_type: str | None = None  # as the option
    leading_tokens: int = 0  # the class and register tokens of an image
    second: dict[str, Any] | None = None  # the first four fields, for a crosscoder's second model

    def model_folders(self, job: Path) -> dict[str, Any]:
        """For the record of a job, by which local models are found again."""
        second = {"second_model_folder": whereabouts(self.second["model"], job)} if self.second else {}
        return {"model_folder": whereabouts(self.model, job)} | second


class Origins(NamedTuple):
    """The contexts behind some rows, one after another, with the tokens that were left out."""

    tokens: Tensor  # [all tokens] ids
    positions: Tensor  # in their context
    documents: Tensor  # keys
    places: Tensor  # [rows] which of the tokens each row is

    @classmethod
    def joined(cls, parts: Sequence["Origins"]) -> "Origins":
        starts = itertools.accumulate((len(part.tokens) for part in parts), initial=0)
        moved = (
            part._replace(places=part.places + start) for part, start in zip(parts, starts, strict=False)
        )
        return cls(*map(torch.cat, zip(*moved, strict=True)))


class Chunk(NamedTuple):
    rows: Tensor  # [n, d] float32, with excluded tokens already left out
    counts: TokenCounts
    epoch: int
    origins: Origins | None = None
    # Of images or sounds, by their ids: each one's name, and the frame at which its window starts.
    items: dict[int, tuple[str, int]] | None = None


class Source(Protocol):
    """A source that inherits from this gets the methods that say nothing is known."""

    layout: Layout
    provenance: Provenance
    exclusion: Exclusion
    size: int | None  # training rows in one pass, if known
    chunk_rows: int = 0  # the usual size of a chunk, if `size` is not known
    # If `chunks` gives rows that this has whitened, as int8 holds them.
    chunk_whitener: RowWhitener | None = None

    def chunks(self, start: int, stride: int, device: torch.device) -> Iterator[Chunk]:
        """Every `stride`th chunk from the `start`th on, epoch after epoch. A chunk is the same each time."""

    def held_out(self) -> Tensor:
        """[n, d] rows that no chunk holds."""

    def held_out_contexts(self) -> Tensor | None:
        """The token ids behind them, if they came from a model."""
        return None

    def held_out_documents(self) -> tuple[Tensor, Tensor | None] | None:
        """The key of the document of each of those rows, and of each of those tokens, if known."""
        return None

    def training_documents(self) -> np.ndarray | None:
        """The keys of the documents behind this process's chunks so far, if known."""
        return None


def training_documents(source: Source) -> np.ndarray | None:
    """Those of all processes."""
    keys = world().gather(source.training_documents())
    return None if keys[0] is None else TrainedOn(keys).keys


def shared_chunks(
    read: Callable[[int, int, torch.device], Iterator[Chunk]], start: int, device: torch.device
) -> Iterator[Chunk]:
    """Processes take turns at making chunks, and all receive all of them.

    So the stream is the same for any number of processes, and none can run out before another.
    A chunk's maker depends on its number alone.
    """
    ranks = world()
    own = read(start + (ranks.rank - start) % ranks.size, ranks.size, device)
    turns = [(start + i) % ranks.size for i in range(ranks.size)]
    made: list[Chunk] = []

    def make() -> tuple[Any, ...] | None:
        made[:] = itertools.islice(own, 1)
        return (made[0].rows.shape, *made[0][1:]) if made else None

    while True:
        heads = ranks.each(make)
        for rank in turns:
            if (head := heads[rank]) is None:
                return
            rows = (
                made[0].rows.to(device).contiguous()
                if rank == ranks.rank
                else torch.empty(head[0], device=device)
            )
            yield Chunk(ranks.broadcast(rows, rank), *head[1:])
