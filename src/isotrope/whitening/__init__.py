"""Moments of activations, and the whitener that is fitted to them."""

from isotrope.whitening.moments import Moments
from isotrope.whitening.spans import RowWhitener, by_span, side_by_side, whitener_from
from isotrope.whitening.whitener import Whitener

__all__ = ["Moments", "RowWhitener", "Whitener", "by_span", "side_by_side", "whitener_from"]
