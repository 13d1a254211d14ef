"""What the Numba loops share: how they are compiled, and how tensors reach them."""

import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

# On macOS, PyTorch and scikit-learn each bring an OpenMP runtime, and Numba crashes if it binds to one.
if sys.platform == "darwin" and "NUMBA_THREADING_LAYER" not in os.environ:
    numba.config.THREADING_LAYER = os.environ["NUMBA_THREADING_LAYER"] = "workqueue"

ZERO, ONE, TINY = np.float32(0), np.float32(1), np.float32(1e-30)
# Sums may be reordered and fused, but NaN must survive so that divergence shows.
_FAST = {"reassoc", "contract", "arcp", "nsz", "afn"}
_FILES = sorted(Path(__file__).parent.glob("numba_*.py"))
_SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, _FILES)))


def cached_jit(**options: Any) -> Callable[[Any], Any]:
    """`njit`, with the compiled code kept on disk wherever Numba can write."""

    def compiled(function: Any) -> Any:
        # Numba's cache is by this name, and would miss a change to a helper in another file.
        function.__qualname__ += f"_{_SOURCES:x}"
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError:
            return njit(**options)(function)

    return compiled


def _compiler(fastmath: Any = _FAST, **options: bool) -> Callable[[Any], Any]:
    return cached_jit(fastmath=fastmath, error_model="numpy", **options)


serial, parallel = _compiler(forceinline=True), _compiler(parallel=True)
# Left free, fresh and cached code order a chain of factors differently, and a resumed run loses its bits.
as_written = _compiler(fastmath=False, forceinline=True)


def match_threads() -> None:
    """Give Numba as many threads as PyTorch has."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    # Both share one OpenMP pool, whose size Numba resets when it starts.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


def arrays(*tensors: torch.Tensor) -> list[np.ndarray]:
    """NumPy has no bfloat16, so it travels as its bits."""
    return [
        (t.view(torch.int16) if t.dtype == torch.bfloat16 else t).detach().contiguous().numpy()
        for t in tensors
    ]


@intrinsic
def as_float(_context: Any, number: Any) -> Any:
    """A float32, or a bfloat16 held in an int16. Reading rows at random is twice as fast in 16 bits."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        if number == types.float32:
            return arguments[0]
        word = ir.IntType(32)
        return builder.bitcast(builder.shl(builder.zext(arguments[0], word), word(16)), ir.FloatType())

    return (types.float32(number), generate) if number in (types.float32, types.int16) else None
