"""The one rule for which tokens whitening, training and evaluation leave out."""

import math
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from isotrope.errors import InputError
from isotrope.layout import Layout
from isotrope.text.padding import is_special

# Attention sinks lie above this multiple of the median norm wherever they hold much of the variance.
SINK_RATIO = 3.0
# Large rows are signal if they are this share of all. Sinks point one way, and rows that do need more.
REAL_SHARE, REAL_SHARE_IF_ALIGNED = 0.02, 0.05
# The length of the mean of their directions: over 0.95 for sinks, under 0.6 for large outputs of attention.
ALIGNED = 0.8


@dataclass(frozen=True)
class TokenCounts:
    kept: int = 0
    special: int = 0  # BOS, EOS and padding, and what --roles or --token-type leaves out
    high_norm: int = 0
    damaged: int = 0  # images, or windows of sound

    def __str__(self) -> str:
        left_out = f"{self.special:,} special or padding and {self.high_norm:,} of high norm"
        damaged = f"; {self.damaged:,} items could not be read" if self.damaged else ""
        return f"{self.kept:,} tokens; left out were {left_out}{damaged}"

    def __add__(self, other: Self) -> Self:
        return type(self)(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Exclusion:
    special_ids: tuple[int, ...] = ()
    max_norm: float | None = None
    # With several targets: the median norm of each, in which it is measured, since layers differ in scale.
    norm_units: tuple[float, ...] = ()

    @classmethod
    def calibrated(
        cls,
        x: Tensor,
        tokens: Tensor | None,
        special_ids: tuple[int, ...],
        ratio: float | None,
        sources: int = 1,
    ) -> Self:
        """Fix the limit on a sample of targets, so that it does not vary by batch. `ratio` is the option."""
        ordinary, _ = cls(special_ids).apply(x, tokens)
        if not ordinary.any():
            raise InputError("the data holds nothing but padding and special tokens")
        medians = _norms(x[ordinary].unflatten(1, (sources, -1))).median(0).values.clamp_min(1e-12)
        rule = cls(special_ids, None, tuple(medians.tolist()) if sources > 1 else ())
        x = rule.in_units(x[ordinary])
        if ratio is None:
            return replace(rule, max_norm=_sink_limit(x, from_model=tokens is not None))
        return replace(rule, max_norm=ratio * float(_norms(x).median())) if math.isfinite(ratio) else rule

    @classmethod
    def from_stored(cls, saved: dict[str, Any]) -> Self:
        return cls(tuple(saved["special_ids"]), saved["max_norm"], tuple(saved.get("norm_units", ())))

    def at_most(self, limit: float) -> Self:
        """With the lower of two limits on norms."""
        limit = min(limit, self.max_norm or math.inf)
        return replace(self, max_norm=limit if math.isfinite(limit) else None)

    def in_units(self, targets: Tensor) -> Tensor:
        """Their norms are what `max_norm` limits."""
        if not (count := len(self.norm_units)):
            return targets
        units = targets.new_tensor(self.norm_units)[:, None] * count**0.5
        return (targets.unflatten(-1, (count, -1)) / units).flatten(-2)

    def apply(
        self, x: Tensor, tokens: Tensor | None = None, layout: Layout | None = None
    ) -> tuple[Tensor, TokenCounts]:
        """Which rows of x [..., d] are kept. Where there are no token ids, all-zero rows are padding."""
        norms = _norms(x)
        if not norms.isfinite().all():
            raise InputError("the activations hold NaN or infinite values, or values too large to square")
        # A module's input is usually normalised, so only the norm of what is predicted counts.
        if layout and len(layout.spans) > 1:
            norms = _norms(self.in_units(layout.targets(x)))
        special = norms == 0 if tokens is None else is_special(tokens, self.special_ids)
        high = (norms > (self.max_norm or math.inf)) & ~special
        kept = ~(special | high)
        return kept, TokenCounts(*torch.stack([kept, special, high]).flatten(1).sum(1).tolist())

    def stored(self, layout: Layout) -> dict[str, Any]:
        """As stores and SAEs keep it."""
        return asdict(self) | layout.stored()


def _sink_limit(rows: Tensor, from_model: bool) -> float:
    """Three times the median norm, or that of the large rows for as long as these are signal.

    In a model's short contexts, sinks can be any share of the tokens.
    """
    norms = _norms(rows)
    large = torch.ones_like(norms, dtype=torch.bool)
    while True:
        limit = SINK_RATIO * float(norms[large].median())
        large = norms > limit
        share = float(large.float().mean())
        if share < REAL_SHARE:
            return limit
        aligned = (rows[large] / norms[large, None]).mean(0).norm() > ALIGNED
        if aligned and (from_model or share < REAL_SHARE_IF_ALIGNED):
            return limit


def _norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32)
