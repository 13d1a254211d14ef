"""A model whose matrix products can run in 16 bits while all else stays in float32.

Biases, attention and the residual stream need float32: Pythia's query and key biases are so large
that a model cast whole to bfloat16 gives activations that are 21% wrong after whitening.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isotrope.devices import fast_dtype
from isotrope.kernels.matmul import linear, packed


@dataclass(frozen=True)
class Precision:
    name: str
    attention: torch.dtype  # of the attention layers' projections
    other: torch.dtype


FLOAT32 = Precision("float32", torch.float32, torch.float32)
BFLOAT16 = Precision("bfloat16", torch.bfloat16, torch.bfloat16)
FLOAT16 = Precision("float16", torch.float16, torch.float16)
PARTLY_BFLOAT16 = Precision("bfloat16 outside attention", torch.float32, torch.bfloat16)
INT16 = Precision("int16", torch.int16, torch.int16)
PARTLY_INT16 = Precision("int16 outside attention", torch.float32, torch.int16)
_REDUCED = BFLOAT16, FLOAT16, PARTLY_BFLOAT16, INT16, PARTLY_INT16
# These feed an activation function and then another product, so their large outputs may stay in 16 bits.
_INTO_MLP = "mlp.dense_h_to_4h", "mlp.c_fc", "mlp.gate_proj", "mlp.up_proj"
PRECISIONS = {each.name: each for each in (FLOAT32, *_REDUCED)}


def reduced_precisions(device: torch.device, option: str) -> list[Precision] | None:
    """Those that beat float32 on this device, fastest first; None if --precision forbids them."""
    if option == "float32":
        return None
    fast = fast_dtype(device), torch.float16 if device.type != "cpu" else None
    return [each for each in _REDUCED if each.other in fast]


class MixedLinear(nn.Module):
    """A linear layer whose product may run in 16 bits, with the output widened before the bias is added."""

    stored: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        # Most checkpoints hold 16-bit weights, which need no more room than that.
        narrow = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
        self.register_buffer(
            "stored",
            next(
                (each for each in narrow if (each[:8] == weight[:8]).all() and (each == weight).all()), weight
            ),
        )
        self.bias = bias
        self.use(torch.float32)

    @property
    def weight(self) -> Tensor:
        """For the few models that read a layer's weight instead of calling it."""
        return self.stored.float()

    def use(self, dtype: torch.dtype, widens: bool = True) -> None:
        self._dtype, self._widens = dtype, widens and dtype in (torch.bfloat16, torch.float16)
        self._prepared: Any = None

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return nn.functional.linear(x.float(), self.weight, self.bias)
        weight = packed(self.stored, self._dtype) if self._prepared is None else self._prepared
        # On a GPU, memory is too scarce to keep a float32 copy, and making one is cheap.
        if x.is_cpu or self._dtype != torch.float32:
            self._prepared = weight
        if not self._widens:
            return linear(x, weight, self.bias)
        y = linear(x, weight).float()
        return y if self.bias is None else y.add_(self.bias)


def swap_layers(model: nn.Module) -> None:
    """Put a `MixedLinear` in the place of every linear layer."""
    for name in [name for name, _ in model.named_modules()]:
        module = model.get_submodule(name)
        if type(module) is nn.Linear:
            model.set_submodule(name, MixedLinear(module.weight.detach(), module.bias))
        elif type(module).__name__ == "Conv1D":  # GPT-2's transposed linear layer
            model.set_submodule(
                name, MixedLinear(module.get_parameter("weight").detach().T, module.get_parameter("bias"))
            )
        elif type(module).__name__ == "NewGELUActivation":  # the same function, in one pass instead of eight
            model.set_submodule(name, nn.GELU(approximate="tanh"))


def set_precision(blocks: nn.Module, precision: Precision) -> None:
    for name, module in blocks.named_modules():
        if isinstance(module, MixedLinear):
            module.use(
                precision.attention if "attn" in name or "attention" in name else precision.other,
                widens=not name.endswith(_INTO_MLP),
            )
