"""A model whose matrix products can run in 16 bits while all else stays in float32.

Biases, attention and the residual stream need float32: Pythia's query and key biases are so large
that a model cast whole to bfloat16 gives activations that are 21% wrong after whitening.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isotrope.activations.model_parts import is_matrix
from isotrope.activations.stored_weights import MatmulMode, StoredWeight
from isotrope.devices import model_dtype
from isotrope.kernels.matmul import linear, packed


@dataclass(frozen=True)
class Precision:
    name: str
    attention: torch.dtype  # of the attention layers' projections
    other: torch.dtype
    tf32: bool = False  # for those of the two that are float32


FLOAT32 = Precision("float32", torch.float32, torch.float32)
BFLOAT16 = Precision("bfloat16", torch.bfloat16, torch.bfloat16)
FLOAT16 = Precision("float16", torch.float16, torch.float16)
BFLOAT16_AND_TF32 = Precision("bfloat16 with TF32 in attention", torch.float32, torch.bfloat16, tf32=True)
TF32 = Precision("TF32", torch.float32, torch.float32, tf32=True)
PARTLY_BFLOAT16 = Precision("bfloat16 outside attention", torch.float32, torch.bfloat16)
INT16 = Precision("int16", torch.int16, torch.int16)
PARTLY_INT16 = Precision("int16 outside attention", torch.float32, torch.int16)
_REDUCED = BFLOAT16, FLOAT16, BFLOAT16_AND_TF32, TF32, PARTLY_BFLOAT16, INT16, PARTLY_INT16
PRECISIONS = {each.name: each for each in (FLOAT32, *_REDUCED)}
# These feed an activation function and then another product, so their large outputs may stay in 16 bits.
_INTO_MLP = "mlp.dense_h_to_4h", "mlp.c_fc", "mlp.gate_proj", "mlp.up_proj", ".fc1", "intermediate.dense"
# Rounding there would send tokens to other experts, and its product is small.
_ROUTER = re.compile(r"router|\.gate$")


def reduced_precisions(device: torch.device, option: str) -> list[Precision] | None:
    """Those that beat float32 on this device, fastest first; None if --precision forbids them."""
    if option == "float32":
        return None
    fast = {model_dtype(device), torch.float16 if device.type != "cpu" else None} - {torch.float32}
    has_tf32 = device.type == "cuda" and torch.bfloat16 in fast
    return [each for each in _REDUCED if (has_tf32 if each.tf32 else each.other in fast)]


def later_precisions(device: torch.device, option: str, gradients: bool = False) -> list[Precision]:
    """The same for what comes after the hook point, on CUDA. Small gradients would vanish in float16."""
    ladder = reduced_precisions(device, option) if device.type == "cuda" else None
    return [each for each in ladder or () if not (gradients and each is FLOAT16)]


class MixedLinear(nn.Module):
    """A linear layer whose product may run in 16 bits, with the output widened before the bias is added."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight: Any = _as_stored(weight)
        self.bias = bias
        self.keeps_copy = False  # of the weight, converted and laid out for the products
        self.widens = True
        self.copy: Any = None

    def forward(self, x: Tensor) -> Tensor:
        mode, weight = self.weight.matmul_mode, self.weight.stored
        if x.requires_grad:
            y = x.float() @ self.weight.T
            return y if self.bias is None else y + self.bias
        if self.keeps_copy:
            weight = self.copy = packed(weight, mode.dtype) if self.copy is None else self.copy
        elif weight.dtype != mode.dtype:
            return self._with_bias(mode.linear(x, weight))
        with mode.applied():
            if self.widens and mode.dtype in (torch.bfloat16, torch.float16):
                return self._with_bias(linear(x, weight).float())
            return linear(x, weight, self.bias)

    def _with_bias(self, y: Tensor) -> Tensor:
        return y if self.bias is None else y.add_(self.bias)


def _as_stored(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(StoredWeight(weight.detach(), MatmulMode()), requires_grad=False)


def with_mixed_layers(module: nn.Module) -> nn.Module:
    """The module with a `MixedLinear` for every linear layer, and a `StoredWeight` for every other matrix."""
    parameters: dict[str, Any] = dict(module.named_parameters(recurse=False))
    if type(module) is nn.Linear:
        return MixedLinear(module.weight, module.bias)
    if type(module).__name__ == "Conv1D":  # GPT-2's transposed linear layer
        return MixedLinear(parameters["weight"].T, parameters["bias"])
    if type(module).__name__ == "NewGELUActivation":  # the same function, in one pass instead of eight
        return nn.GELU(approximate="tanh")
    for name, parameter in parameters.items():
        if is_matrix(parameter) and not isinstance(parameter, StoredWeight):
            module.register_parameter(name, _as_stored(parameter))
    for name, child in list(module._modules.items()):
        if child is not None:
            module._modules[name] = with_mixed_layers(child)
    return module


def set_precision(part: nn.Module, precision: Precision, room: int) -> int:
    """Layers keep converted copies of their weights in up to `room` bytes. Returns how much room is left."""
    for name, module in part.named_modules():
        dtype = precision.attention if "attn" in name or "attention" in name else precision.other
        mode = MatmulMode() if _ROUTER.search(name) else MatmulMode(dtype, precision.tf32)
        if isinstance(module, MixedLinear):
            stored = module.weight.stored
            size = stored.numel() * mode.dtype.itemsize
            module.keeps_copy = size <= room and (stored.is_cpu or stored.dtype != mode.dtype)
            module.widens = not f".{name}".endswith(_INTO_MLP)
            module.copy = module.copy if module.keeps_copy and module.weight.matmul_mode == mode else None
            room -= size * module.keeps_copy
        for weight in module.parameters(recurse=False):
            if isinstance(weight, StoredWeight):
                weight.matmul_mode = mode
    return room
