"""A model that holds only the weights that are about to run."""

import copy
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from isotrope.activations.mixed_precision import FLOAT32, Precision, set_precision, with_mixed_layers
from isotrope.activations.model_parts import bytes_of, is_within, path_of, tower_paths
from isotrope.activations.models import ModelFiles
from isotrope.activations.placement import device_map, fetch_inputs, other_gpus
from isotrope.activations.stored_weights import StoredWeight
from isotrope.resources import check_memory, collect_garbage

# For converted copies of weights, which spare a small model converting them in every pass.
COPY_BYTES = 2**29 + 2**27
# What a process takes besides weights: its libraries, or a CUDA context, and a pass's activations.
WORKING_BYTES = 10**9
# Blocks are read in groups of this share of them, since the files' pages count until a group is done.
GROUP_SHARE, SMALLEST_GROUP_BYTES = 1 / 12, 2**28


class ResidentModel:
    """Parts that are not held are on the meta device. Embeddings and the final norm are always held."""

    model: Any = None

    def __init__(self, files: ModelFiles, device: torch.device) -> None:
        self.files, self.device = files, device
        self.blocks, self.has_head = set[int](), False
        self.head_path = path_of(files.skeleton, files.skeleton.get_output_embeddings())
        self._precisions = FLOAT32, 0, FLOAT32

    @cached_property
    def _skeleton(self) -> Any:
        with torch.inference_mode(False):
            self.files.narrow(self.files.skeleton)
        return self.files.skeleton

    @cached_property
    def _apart(self) -> list[str | None]:
        return [self.files.blocks, self.head_path, *tower_paths(self.files.skeleton)]

    def _in_base(self, path: str) -> bool:
        return not any(is_within(path, part) for part in self._apart)

    def _block(self, model: Any, index: int) -> nn.Module:
        return model.get_submodule(self.files.blocks)[index]

    def block_bytes(self, blocks: Iterable[int]) -> int:
        return bytes_of(each for index in blocks for each in self._block(self._skeleton, index).parameters())

    def weight_bytes(self, blocks: Collection[int], head: bool = False) -> int:
        named = self._skeleton.named_parameters(remove_duplicate=False)
        others = (
            each for name, each in named if self._in_base(name) or (head and is_within(name, self.head_path))
        )
        return self.block_bytes(blocks) + bytes_of(others)

    def memory_needed(self, blocks: Collection[int], head: bool = False) -> int:
        copies = min(2 * self.block_bytes(blocks), COPY_BYTES)
        return self.weight_bytes(blocks, head) + copies + WORKING_BYTES

    def held_bytes(self) -> int:
        return self.weight_bytes(self.blocks, self.has_head) if self.model else 0

    def check(self, blocks: Collection[int], head: bool = False) -> None:
        """With other GPUs at hand, it is the device map that may not fit."""
        if not other_gpus(self.device):
            # A GPU's free memory is already short of what is held.
            held = self.held_bytes() * (self.device.type == "cuda")
            check_memory(self.device, self.memory_needed(blocks, head) - held, "the model")

    def use(self, precision: Precision, blocks: int, later: Precision) -> None:
        """`precision` is for that many blocks, and `later` for the others and the head."""
        self._precisions, room = (precision, blocks, later), COPY_BYTES
        for index in sorted(self.blocks):
            room = set_precision(self._block(self.model, index), precision if index < blocks else later, room)
        if self.has_head and self.head_path:
            set_precision(self.model.get_submodule(self.head_path), later, room)

    def holding(self, blocks: Collection[int], head: bool = False) -> Any:
        """The model with at least these parts."""
        missing, adds_head = sorted(set(blocks) - self.blocks), head and not self.has_head
        if self.model is not None and not missing and not adds_head:
            return self.model
        wanted = self.blocks | set(blocks), head or self.has_head
        self.check(*wanted)
        named = {str(index): self._block(self._skeleton, index) for index in missing}
        places = device_map(named, self.weight_bytes(*wanted) - self.held_bytes(), self.device)
        size = max(GROUP_SHARE * self.block_bytes(wanted[0]), SMALLEST_GROUP_BYTES)
        for group in list(self.in_groups(missing, size)) or [[]]:
            self._load({index: places[str(index)] for index in group}, head and not self.has_head)
            collect_garbage(self.block_bytes(group))
        self.use(*self._precisions)
        return self.model

    def in_groups(self, blocks: Iterable[int], size: float) -> Iterator[list[int]]:
        """Of at most that many bytes, or one block."""
        group: list[int] = []
        for index in blocks:
            if group and self.block_bytes([*group, index]) > size:
                yield group
                group = []
            group.append(index)
        if group:
            yield group

    def _load(self, places: dict[int, torch.device], head: bool) -> None:
        with torch.inference_mode(False):
            loaded = self.files.load(places)
            # Before they are replaced in `loaded`, which may become the model.
            blocks = {index: self._block(loaded, index) for index in places}
            loaded_head = loaded.get_output_embeddings()
            tied = (
                hasattr(loaded_head, "weight") and loaded_head.weight is loaded.get_input_embeddings().weight
            )
            if self.model is None:
                self._adopt(loaded)
            for index, block in blocks.items():
                self._install(index, with_mixed_layers(_moved(block, places[index])), places[index])
            if head and self.head_path:
                if tied:
                    del loaded_head.weight
                _moved(loaded_head, self.device)
                if tied:
                    loaded_head.weight = nn.Parameter(self.model.get_input_embeddings().weight.stored, False)
                self.model.set_submodule(self.head_path, with_mixed_layers(loaded_head))
            self.has_head |= head

    def _adopt(self, model: Any) -> None:
        for path in filter(None, self._apart):
            model.set_submodule(path, nn.Identity())
        with_mixed_layers(_moved(model, self.device))
        for path in filter(None, self._apart):
            model.set_submodule(path, copy.deepcopy(self._skeleton.get_submodule(path)))
        self.model = model

    def _install(self, index: int, block: nn.Module, device: torch.device) -> None:
        if other_gpus(self.device):
            back_to = self.device if index == self.files.depth - 1 else None
            fetch_inputs(block, device, self.model._skip_keys_device_placement, back_to)
        self.model.get_submodule(self.files.blocks)[index] = block
        self.blocks.add(index)

    def release(self, kept: Collection[int] = ()) -> None:
        """Frees the head and all blocks but these."""
        for index in self.blocks - set(kept):
            self.model.get_submodule(self.files.blocks)[index] = copy.deepcopy(
                self._block(self._skeleton, index)
            )
        if self.has_head and self.head_path:
            self.model.set_submodule(self.head_path, copy.deepcopy(self._skeleton.get_output_embeddings()))
        held, self.blocks, self.has_head = self.held_bytes(), self.blocks & set(kept), False
        collect_garbage(held - self.held_bytes())


class LoadedModel(ResidentModel):
    """The user's own, which runs as it is."""

    def __init__(self, files: ModelFiles, device: torch.device) -> None:
        super().__init__(files, device)
        self.model, self.has_head = files.skeleton, True

    def holding(self, blocks: Collection[int], head: bool = False) -> Any:
        return self.model

    def use(self, precision: Precision, blocks: int, later: Precision) -> None:
        pass


def _moved(module: nn.Module, device: torch.device) -> nn.Module:
    """Parts of mapped files, which cannot be resized, are copied even on the CPU, to let the files go."""

    def move(tensor: Tensor) -> Tensor:
        if isinstance(tensor, StoredWeight):
            return tensor
        return tensor.to(device, copy=not tensor.untyped_storage().resizable())

    return module._apply(move)
