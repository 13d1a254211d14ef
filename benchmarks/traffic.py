"""Counts a step's operations, and its passes over tensors that are as large as a weight matrix."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_FREE = "empty", "new_empty", "empty_like", "detach", "_unsafe_view", "_record_function"
_OVERWRITING = "copy_", "zero_", "fill_"
_BY_SHAPE = "zeros_like", "ones_like", "new_zeros"


class Traffic(TorchDispatchMode):
    """A pass reads or writes one float32 matrix. Rows that are gathered count at most once each."""

    def __init__(self, d, width):
        super().__init__()
        self.d, self.width, self.passes, self.launches = d, width, 0.0, 0

    def _size(self, x):
        is_large = (
            torch.is_tensor(x) and x.ndim == 2 and self.d in x.shape and x.numel() >= self.d * self.width
        )
        return x.nbytes / (4 * self.d * self.width) if is_large else 0

    def add(self, tensors):
        self.passes += sum(map(self._size, tree_leaves(tensors)))
        self.launches += 1

    def __torch_dispatch__(self, func, types, args=(), keywords=None):
        result, name = func(*args, **keywords or {}), func.overloadpacket.__name__
        if not func.is_view and not name.startswith(_FREE):
            read = [each for key, each in (keywords or {}).items() if key != "out"]
            if name == "index_add_":  # It touches only the rows that it is given.
                self.add([args[3]] * 3)
            elif name == "_embedding_bag_forward_only":
                self.add(result)
                self.passes += self._size(args[0]) * min(len(args[1]) / len(args[0]), 1)
            elif name.startswith("_foreach") and name.endswith("_"):
                self.add([args, args[0]])
            else:
                self.add([args[name in _OVERWRITING + _BY_SHAPE :], read, result])
        return result
