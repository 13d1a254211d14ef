"""Which columns of a row a dictionary reads, and which it predicts."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


class Span(NamedTuple):
    """The columns of one hook point of one model. Each span has a whitener of its own."""

    name: str
    start: int
    stop: int

    @property
    def columns(self) -> slice:
        return slice(self.start, self.stop)


@dataclass(frozen=True)
class Layout:
    """An SAE predicts what it reads, and a transcoder another span. With several spans on each side, they
    are a crosscoder and a cross-layer transcoder."""

    reads: tuple[Span, ...]
    predicts: tuple[Span, ...]
    cross_layer: bool = False  # whether a latent reads one span, and predicts from that one's place on
    shares_whitener: bool = False  # whether the spans are of two models, whose norms are to be compared

    @classmethod
    def of(
        cls, columns: int, input_columns: int = 0, sources: int = 1, shares_whitener: bool = False
    ) -> Self:
        """Rows begin with a transcoder's input, if any. Each side is from that many layers or models."""
        outputs = _spans("output", input_columns, columns, sources)
        inputs = _spans("input", 0, input_columns, sources) if input_columns else outputs
        return cls(inputs, outputs, bool(input_columns) and sources > 1, shares_whitener)

    @classmethod
    def from_stored(cls, columns: int, saved: dict[str, Any]) -> Self:
        names = "input_columns", "sources", "shares_whitener"
        return cls.of(columns, **{name: saved[name] for name in names if name in saved})

    def stored(self) -> dict[str, Any]:
        joint = {"sources": self.sources, "shares_whitener": self.shares_whitener} if self.is_joint else {}
        return {"input_columns": self.predicts[0].start} | joint

    @property
    def sources(self) -> int:
        return len(self.predicts)

    @property
    def is_joint(self) -> bool:
        return self.sources > 1

    @property
    def layers(self) -> int:
        """How many have latents of their own."""
        return self.sources if self.cross_layer else 1

    @property
    def kind(self) -> str:
        if self.transcodes:
            return "a cross-layer transcoder" if self.cross_layer else "a transcoder"
        return "a crosscoder" if self.is_joint else "an SAE"

    @property
    def widest_span(self) -> int:
        return max(span.stop - span.start for span in self.spans)

    @property
    def spans(self) -> list[Span]:
        """In the order of their columns."""
        return sorted({*self.reads, *self.predicts}, key=lambda span: span.start)

    @property
    def transcodes(self) -> bool:
        return self.reads != self.predicts

    @property
    def columns(self) -> int:
        return self.spans[-1].stop

    @property
    def d_in(self) -> int:
        return sum(span.stop - span.start for span in self.reads)

    @property
    def d_out(self) -> int:
        return sum(span.stop - span.start for span in self.predicts)

    def inputs(self, rows: Tensor) -> Tensor:
        return _columns(rows, self.reads)

    def targets(self, rows: Tensor) -> Tensor:
        return _columns(rows, self.predicts)


def _spans(name: str, start: int, stop: int, count: int) -> tuple[Span, ...]:
    if count == 1:
        return (Span(name, start, stop),)
    edges = pairwise(range(start, stop + 1, (stop - start) // count))
    return tuple(Span(f"{name}_{i}", *each) for i, each in enumerate(edges))


def _columns(rows: Tensor, spans: tuple[Span, ...]) -> Tensor:
    if all(first.stop == second.start for first, second in pairwise(spans)):
        return rows[..., spans[0].start : spans[-1].stop].contiguous()
    return torch.cat([rows[..., span.columns] for span in spans], -1)
