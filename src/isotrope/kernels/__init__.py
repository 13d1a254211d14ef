"""The few operations that SAEs spend their time in. Back ends know no architecture."""

from importlib.util import find_spec

import torch

from isotrope.errors import InputError
from isotrope.kernels.code import SparseCode
from isotrope.kernels.dense import DenseKernels
from isotrope.kernels.gradient import RowGradient
from isotrope.kernels.portable import FiringStats, PortableKernels

__all__ = ["DenseKernels", "FiringStats", "PortableKernels", "RowGradient", "SparseCode", "kernels_for"]


def kernels_for(
    device: torch.device, dtype: torch.dtype, name: str = "auto", exact: bool = True
) -> PortableKernels:
    """The named back end, or else the device's own, with the factors of products in `dtype`.

    `exact` is as in `CpuKernels`. Numba and Triton are slow to import, so each is imported where it is used.
    """
    if name == "triton":
        if device.type != "cuda" or not find_spec("triton"):
            raise InputError("--kernels triton needs a CUDA device and the triton package")
        from isotrope.kernels.cuda.backend import TritonKernels

        return TritonKernels(device, dtype)
    # Training turns auto into triton where its trial has passed.
    if name == "portable" or device.type != "cpu":
        return PortableKernels(device, dtype if dtype.is_floating_point else torch.float32)
    if dtype == torch.int16:
        from isotrope.kernels.cpu.int16_backend import FixedPointKernels

        return FixedPointKernels(device)
    from isotrope.kernels.cpu.backend import CpuKernels

    return CpuKernels(device, dtype, exact)
