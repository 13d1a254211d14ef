"""How long the dense products that a function runs would take at the measured rates."""

from collections import Counter
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
from ours import product_rate
from torch.utils._python_dispatch import TorchDispatchMode

from isotrope.devices import fast_dtype
from isotrope.kernels.cpu.fixed_point import FixedPoint

CPU = torch.device("cpu")
# The place of the first factor among each operation's arguments.
PRODUCTS = {
    "mm": 0,
    "bmm": 0,
    "addmm": 1,
    "addmm_": 1,
    "_int_mm": 0,
    "_linear_pointwise": 0,
    "qlinear_pointwise": 0,
}


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = Counter()

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        out, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        if name in PRODUCTS:
            first = args[PRODUCTS[name]]
            self.operations[first.dtype] += 2 * out.numel() * first.shape[-1]
        elif name == "_scaled_dot_product_flash_attention_for_cpu":
            self.operations[args[0].dtype] += 2 * args[0].numel() * args[0].shape[-2]
        return out


@cache
def rate(dtype):
    return 2 * rate(fast_dtype(CPU)) if dtype.itemsize == 1 else product_rate(CPU, dtype)


def product_seconds(action):
    products, times = Products(), FixedPoint.times

    def counted(self, other, out, *rest):
        products.operations[torch.int8 if self.kind == np.int8 else torch.int16] += (
            2 * out.numel() * self.length
        )
        return times(self, other, out, *rest)

    with products, patch.object(FixedPoint, "times", counted):
        action()
    return sum(count / rate(dtype) for dtype, count in products.operations.items())
