"""Which runs fit in memory together, and whether they fit at all."""

from collections.abc import Iterator, Sequence

import torch

from isotrope.activations.batches import default_window
from isotrope.activations.from_model import ModelSource
from isotrope.activations.repeats import Room
from isotrope.resources import check_disk, check_memory
from isotrope.training.run import Run
from isotrope.training.trainer import memory_needed

# The rest is left for the model and a shuffle buffer.
MEMORY_SHARE = 0.6


def _buffers(runs: Sequence[Run]) -> list[int]:
    """For each source, the bytes of its shuffle buffer and of the chunks on their way there."""
    sizes = {}
    for run in runs:
        shuffled = run.config.shuffle_tokens or default_window(run.source)
        rows = min(shuffled, run.recipe.steps * run.recipe.batch_size) + 2 * run.source.chunk_rows
        sizes[run.source] = 4 * run.source.layout.columns * rows
    return list(sizes.values())


def check_room(runs: Sequence[Run], device: torch.device, processes: int) -> Room:
    first, numbers, buffers = runs[0], [run.recipe.numbers for run in runs], _buffers(runs)
    needed = sum(memory_needed(run.recipe, processes) for run in runs) + sum(buffers)
    # A GPU's free memory is already short of the model.
    if isinstance(first.source, ModelSource) and device.type != "cuda":
        needed += first.source.hooked.memory_needed()
    check_memory(device, needed)
    # At the end, the leader holds both folded matrices and a copy of one.
    check_memory(torch.device("cpu"), (8 if first.recipe.layers > 1 else 6) * max(numbers), shared=False)
    # A checkpoint holds both matrices with their moments, and for a moment there are two of one run's.
    saved = sum(part.stat().st_size for run in runs for part in run.checkpoint_folder.glob("*.safetensors"))
    check_disk(first.config.out, disk := 12 * (sum(numbers) + max(numbers)) - saved)
    return Room(0 if device.type == "cuda" else needed, disk, len(buffers))


def as_memory_allows(runs: Sequence[Run], memory: float, processes: int) -> Iterator[list[Run]]:
    """`memory` is what each process has."""

    def fit(some: list[Run]) -> bool:
        weights = sum(memory_needed(run.recipe) for run in some) / processes
        return weights + sum(_buffers(some)[1:]) <= MEMORY_SHARE * memory

    together: list[Run] = []
    for run in runs:
        if together and not fit([*together, run]):
            yield together
            together = []
        together.append(run)
    if together:
        yield together
