"""Dense products at the best rate that the device offers."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from isotrope.devices import fast_dtype, uses_onednn

if TYPE_CHECKING:
    from isotrope.kernels.cpu.fixed_point import FixedPoint

# Rows per call for which oneDNN lays out a packed weight. Other counts work too.
TYPICAL_ROWS = 512


def _suits_onednn(x: Tensor) -> bool:
    return uses_onednn(x.device) and (x.dtype == torch.float32 or x.dtype == fast_dtype(x.device))


def linear(x: Tensor, weight: "Tensor | FixedPoint", bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, in the weight's type; for integers, in float32.

    On AMD processors oneDNN is twice as fast as MKL, PyTorch's default.
    """
    if not isinstance(weight, Tensor):
        return weight.linear(x, bias)
    x, bias = x.to(weight.dtype), None if bias is None else bias.to(weight.dtype)
    tracked = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (x, weight, bias)
    )
    plain = tracked or x.numel() <= x.shape[-1] or not _suits_onednn(x)
    if plain and not weight.is_mkldnn:
        return torch.nn.functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def packed(weight: Tensor, dtype: torch.dtype) -> "Tensor | FixedPoint":
    """A weight laid out for repeated calls of `linear` that need no gradient."""
    if dtype == torch.int16:
        from isotrope.kernels.cpu.fixed_point import FixedPoint

        return FixedPoint.of(weight)
    weight = weight.detach().to(dtype)
    if _suits_onednn(weight):
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS)
    return weight
