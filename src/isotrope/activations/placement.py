"""Spreading a model's blocks over several GPUs."""

import os
from typing import Any

import torch
from torch import nn

from isotrope.activations.model_parts import bytes_of
from isotrope.errors import InputError
from isotrope.progress import note
from isotrope.resources import memory_of

# Shares of a GPU's free memory that weights may take: with the whole model, with the SAE, and on any other.
ALONE, BESIDE_THE_SAE, ELSEWHERE = 0.75, 0.5, 0.85


def other_gpus(device: torch.device) -> list[torch.device]:
    """Under torchrun they belong to other processes."""
    count = torch.cuda.device_count() if device.type == "cuda" and "LOCAL_RANK" not in os.environ else 0
    return [torch.device("cuda", index) for index in range(count) if index != device.index]


def device_map(blocks: dict[str, nn.Module], needed: int, device: torch.device) -> dict[str, torch.device]:
    """Where each block goes. `needed` is their bytes and those of the parts that stay on `device`."""
    if not blocks or not (others := other_gpus(device)) or needed <= ALONE * memory_of(device):
        return dict.fromkeys(blocks, device)
    from accelerate import infer_auto_device_map

    holder = nn.ModuleDict(blocks)
    staying = needed - bytes_of(holder.parameters())
    room = {each.index: int(ELSEWHERE * memory_of(each)) for each in others}
    room[device.index] = max(int(BESIDE_THE_SAE * memory_of(device)) - staying, 0)
    whole = list({type(block).__name__ for block in blocks.values()})
    places = infer_auto_device_map(holder, room, no_split_module_classes=whole, clean_result=False)
    indices = {name: places.get(name, places.get("")) for name in blocks}
    if not set(indices.values()) <= room.keys():
        raise InputError(
            f"the model needs {needed / 1e9:,.1f} GB of memory, "
            f"and the {len(room)} GPUs have room for {(sum(room.values()) + staying) / 1e9:,.1f} GB"
        )
    note(f"The model is spread over GPUs {', '.join(map(str, sorted(set(indices.values()))))}.")
    return {name: torch.device("cuda", index) for name, index in indices.items()}


def fetch_inputs(block: nn.Module, device: torch.device, kept: Any, back_to: torch.device | None) -> None:
    """From now on the block moves its inputs, but for the keywords `kept`, to its device."""
    from accelerate.utils import send_to_device

    forward = block.forward

    def moved(*args: Any, **keywords: Any) -> Any:
        output = forward(*send_to_device(args, device), **send_to_device(keywords, device, skip_keys=kept))
        return send_to_device(output, back_to) if back_to else output

    block.forward = moved
