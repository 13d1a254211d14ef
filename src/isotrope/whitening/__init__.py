"""Moments of activations, and the whitener that is fitted to them."""

from isotrope.whitening.moments import Moments
from isotrope.whitening.whitener import Whitener

__all__ = ["Moments", "Whitener"]
