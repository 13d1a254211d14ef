"""Which device to run on, and which number formats are fast there."""

import os
import platform
from functools import cache

import torch

from isotrope.errors import InputError, explained


def pick_device(name: str = "auto") -> torch.device:
    # Processes cannot exchange tensors on Apple's GPU.
    alone = os.environ.get("LOCAL_WORLD_SIZE", "1") == "1"
    if name == "auto":
        name = os.environ.get("ISOTROPE_DEVICE") or name
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() and alone else "cpu"
    with explained(f"device '{name}' is not available", RuntimeError, AssertionError, ImportError):
        # Under torchrun, each process takes its own GPU.
        name = f"cuda:{os.environ['LOCAL_RANK']}" if name == "cuda" and "LOCAL_RANK" in os.environ else name
        return torch.zeros(1, device=name).device


def use_device(name: str) -> torch.device:
    """Also makes it the current device, on which Triton and NCCL launch."""
    if os.environ.get("LOCAL_WORLD_SIZE", "1") != "1" and name not in ("auto", "cpu", "cuda"):
        raise InputError(f"--device {name} would put all processes on one device; use cuda or cpu")
    if (device := pick_device(name)).type == "cuda":
        torch.cuda.set_device(device)
    return device


@cache
def fast_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Of the factors in products. Where the hardware lacks bfloat16, emulating it is slower than float32."""
    if precision != "auto":
        return torch.float32
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float32
    if uses_onednn(device) and has_avx512() and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.int16 if uses_onednn(device) and has_wide_vnni() else torch.float32


def model_dtype(device: torch.device) -> torch.dtype:
    """As `fast_dtype`, for a model. Its products are all dense, so int16 pays with AVX2 as well."""
    fast = fast_dtype(device)
    has_avx2_alone = uses_onednn(device) and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return torch.int16 if fast == torch.float32 and has_avx2_alone else fast


def has_avx512() -> bool:
    """As PyTorch sees it, so that ATEN_CPU_CAPABILITY=avx2 holds for our paths too."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def has_vnni() -> bool:
    return has_avx512() and torch.cpu._is_vnni_supported()


@cache
def has_wide_vnni() -> bool:
    """Whether Numba may use AVX-512 VNNI. Its settings can name another processor than this one."""
    # Asked first, to spare other processors the import.
    if not has_vnni():
        return False
    from numba.core.registry import cpu_target

    return "+avx512vnni" in cpu_target.target_context.codegen().magic_tuple()[2]


@cache
def uses_onednn(device: torch.device) -> bool:
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return device.type == "cpu" and on_x86 and torch.backends.mkldnn.is_available()


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, a copy to a GPU is faster, and the host need not wait for it."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
