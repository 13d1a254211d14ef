"""A step captured as a CUDA graph. Launching its kernels one by one can take longer than running them."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

# Steps run as usual before a capture. They compile the kernels, and show that the key is likely to last.
SETTLING_STEPS = 3


class Replay:
    def __init__(self, step: Callable[[Tensor], None]) -> None:
        self._step = step
        self._key: Hashable = None
        self._repeats = 0
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, z: Tensor, key: Hashable) -> None:
        """Steps of one `key` launch the same kernels on the same tensors. None is never captured."""
        if key is None or key != self._key:
            self._key, self._repeats, self._captured = key, 0, None
        self._repeats += 1
        if self._repeats <= SETTLING_STEPS:
            self._step(z)
            return
        if self._captured is None:
            self._captured = torch.cuda.CUDAGraph(), torch.empty_like(z)
            # Other threads may be copying activations to the device.
            with torch.cuda.graph(self._captured[0], capture_error_mode="thread_local"):
                self._step(self._captured[1])
        self._captured[1].copy_(z)
        self._captured[0].replay()
