"""SAEs as callers give them: objects, folders or Hub ids; alone, in a list or by name."""

import copy
import os
from collections.abc import Mapping, Sequence

import torch

from isotrope.config import TrainConfig
from isotrope.formats import load
from isotrope.formats.layer_sets import layer_folders
from isotrope.paths import expanded
from isotrope.resources import memory_of
from isotrope.sae import SAE

KEPT_SHARE = 0.3
Given = SAE | str | os.PathLike[str]


def by_name(saes: Given | Sequence[Given] | Mapping[str, Given]) -> Mapping[str, Given]:
    if isinstance(saes, SAE | str | os.PathLike):
        saes = [saes]
    if isinstance(saes, Mapping):
        return saes
    return {f"SAE {i}" if isinstance(each, SAE) else os.fspath(each): each for i, each in enumerate(saes, 1)}


def with_layers_apart(named: Mapping[str, Given], transcoders_too: bool) -> dict[str, Given]:
    """A folder that `train` wrote for several layers stands for each of them."""
    apart: dict[str, Given] = {}
    for name, given in named.items():
        folders = layer_folders(expanded(given)) if isinstance(given, str | os.PathLike) else []
        if folders and (transcoders_too or not TrainConfig.recorded(folders[0]).get("transcode")):
            apart |= {f"{name.rstrip('/')}/{folder.name}": folder for folder in folders}
        else:
            apart[name] = given
    return apart


def opened(given: Given, device: torch.device | str = "cpu", kernels: str = "auto") -> SAE:
    """In float32 on the device. A caller's own object stays as it is."""
    sae = copy.deepcopy(given).to(device, torch.float32) if isinstance(given, SAE) else load(given, device)
    sae.kernels = kernels
    return sae.requires_grad_(False)


class LoadedSaes:
    """Each is loaded once, unless memory cannot hold it beside those before it."""

    def __init__(self, given: Mapping[str, Given], device: torch.device, kernels: str) -> None:
        self._given, self._device, self._kernels = given, device, kernels
        self._kept: dict[str, SAE] = {}
        self._room = KEPT_SHARE * memory_of(device)

    def __getitem__(self, name: str) -> SAE:
        if name in self._kept:
            return self._kept[name]
        sae = opened(self._given[name], self._device, self._kernels)
        if (size := sae.nbytes) <= self._room or not self._kept:
            self._kept[name], self._room = sae, self._room - size
        return sae
