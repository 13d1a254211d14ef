"""Which columns of a row a dictionary reads, and which it predicts."""

from dataclasses import dataclass
from typing import NamedTuple, Self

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
    """An SAE predicts what it reads, and a transcoder another span. Either side may have several."""

    reads: tuple[Span, ...]
    predicts: tuple[Span, ...]

    @classmethod
    def of(cls, columns: int, input_columns: int = 0) -> Self:
        """An SAE's, or that of a transcoder whose rows begin with this many columns of input."""
        output = Span("output", input_columns, columns)
        return cls((Span("input", 0, input_columns) if input_columns else output,), (output,))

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


def _columns(rows: Tensor, spans: tuple[Span, ...]) -> Tensor:
    parts = [rows[..., span.columns] for span in spans]
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0].contiguous()
