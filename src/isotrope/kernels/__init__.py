"""The few operations that SAEs spend their time in. Back ends know no architecture."""

import torch

from isotrope.kernels.code import SparseCode
from isotrope.kernels.dense import DenseKernels
from isotrope.kernels.portable import AdamStep, PortableKernels, Usage

__all__ = ["AdamStep", "DenseKernels", "PortableKernels", "SparseCode", "Usage", "kernels_for"]


def kernels_for(device: torch.device, dtype: torch.dtype) -> PortableKernels:
    """The fastest back end of a device, with the encoder's product in `dtype`."""
    if device.type != "cpu":
        return PortableKernels(device, dtype)
    # Numba is slow to import, and other devices never need it.
    from isotrope.kernels.cpu import CpuKernels

    return CpuKernels(device, dtype)
