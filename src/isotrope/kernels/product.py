"""Dense products at the best rate that the device offers."""

import torch
from torch import Tensor

from isotrope.devices import fast_dtype, uses_onednn

# Rows per call for which oneDNN lays out a packed weight. Other counts work too.
TYPICAL_ROWS = 512


def _suits_onednn(x: Tensor) -> bool:
    return uses_onednn(x.device) and x.dtype in (torch.float32, fast_dtype(x.device))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias. On AMD processors oneDNN is twice as fast as MKL, PyTorch's default."""
    tracked = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    plain = tracked or x.numel() <= x.shape[-1] or not _suits_onednn(x)
    if plain and not weight.is_mkldnn:
        return torch.nn.functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def packed(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight laid out for repeated calls of `linear` that need no gradient."""
    weight = weight.detach().to(dtype)
    if _suits_onednn(weight):
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS)
    return weight
