"""Dense products at the best rate that the device offers."""

import torch
from torch import Tensor

from isotrope.devices import uses_onednn

# Rows per call for which oneDNN lays out a packed weight. Other counts work too.
TYPICAL_ROWS = 512


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias. On AMD processors oneDNN is twice as fast as MKL, PyTorch's default."""
    tracked = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    plain = tracked or x.dtype == torch.float64 or x.numel() <= x.shape[-1] or not uses_onednn(x.device)
    if plain and not weight.is_mkldnn:
        return torch.nn.functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def packed(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight laid out for repeated calls of `linear` that need no gradient."""
    weight = weight.detach().to(dtype)
    if uses_onednn(weight.device):
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS)
    return weight
