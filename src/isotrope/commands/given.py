"""SAEs as callers give them: objects, folders or Hub ids; alone, in a list or by name."""

import copy
import os
from collections.abc import Mapping, Sequence

import torch

from isotrope.formats import load
from isotrope.sae import SAE

Given = SAE | str | os.PathLike[str]


def by_name(saes: Given | Sequence[Given] | Mapping[str, Given]) -> Mapping[str, Given]:
    if isinstance(saes, Mapping):
        return saes
    listed = [saes] if isinstance(saes, SAE | str | os.PathLike) else saes
    return {
        f"SAE {i}" if isinstance(each, SAE) else os.fspath(each): each for i, each in enumerate(listed, 1)
    }


def opened(given: Given, device: torch.device | str = "cpu", kernels: str = "auto") -> SAE:
    """In float32 on the device. A caller's own object stays as it is."""
    sae = copy.deepcopy(given).to(device, torch.float32) if isinstance(given, SAE) else load(given, device)
    sae.kernels = kernels
    return sae.requires_grad_(False)
