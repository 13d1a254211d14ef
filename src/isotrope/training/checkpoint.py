"""Everything that a run needs to continue exactly where it stopped, on any number of processes.

Each process writes a part with its own latents. The index names the parts once all are whole.
"""

from dataclasses import asdict
from pathlib import Path

from isotrope.activations.batches import Cursor
from isotrope.errors import InputError, explained
from isotrope.kernels import PortableKernels
from isotrope.storage import check_version, entries_of, read_json, stamped, write_json
from isotrope.tensor_files import read_tensors, tensor_names, write_tensors
from isotrope.training.recipe import Recipe
from isotrope.training.space import Space
from isotrope.training.trainer import Trainer
from isotrope.whitening import Whitener

INDEX = "index.json"


def save_checkpoint(folder: Path, trainer: Trainer, cursor: Cursor) -> None:
    space, own, world = trainer.space, trainer.latents, trainer.world
    tensors = trainer.latent_state()
    if world.leads:
        tensors |= trainer.shared_state() | space.whitener.tensors("whitener.")
        tensors |= space.input_whitener.tensors("input_whitener.") if space.input_whitener else {}

    def write_part() -> tuple[str, int, int]:
        with explained(f"cannot create {folder}", OSError):
            folder.mkdir(exist_ok=True)
        write_tensors(
            folder / (name := f"step-{trainer.steps_done}-latents-{own.start}.safetensors"), tensors
        )
        return name, own.start, own.stop

    def write_index() -> None:
        place = {"step": trainer.steps_done, "cursor": asdict(cursor), "parts": parts}
        write_json(
            folder / INDEX, stamped(place | {"loss_unit": space.loss_unit, "rounds_well": space.rounds_well})
        )
        for old in (*folder.glob("step-*.safetensors"), *folder.glob(".*.partial"), *folder.glob(".tmp*")):
            if old.name not in (part[0] for part in parts):
                old.unlink()

    parts = world.each(write_part)
    world.by_leader(write_index)


def load_checkpoint(folder: Path, recipe: Recipe, kernels: PortableKernels) -> tuple[Trainer, Cursor]:
    try:
        with entries_of(folder / INDEX):
            return _load(folder, recipe, kernels)
    except InputError as error:
        raise InputError(f"{error}; restore {folder}, or delete it to start over") from None


def _load(folder: Path, recipe: Recipe, kernels: PortableKernels) -> tuple[Trainer, Cursor]:
    index = check_version(read_json(folder / INDEX), folder / INDEX)
    first = folder / index["parts"][0][0]
    saved = read_tensors(first, [name for name in tensor_names(first) if "whitener." in name])
    inputs = Whitener.from_tensors(saved, "input_whitener.") if recipe.transcode else None
    space = Space(Whitener.from_tensors(saved, "whitener."), inputs, index["loss_unit"], index["rounds_well"])
    trainer = Trainer(recipe, space, kernels)
    for name, tensor in trainer.shared_state().items():
        tensor.copy_(read_tensors(first, [name])[name])
    trainer.world.each(lambda: _load_latents(trainer, folder, index["parts"]))
    trainer.steps_done = index["step"]
    return trainer, Cursor.from_dict(index["cursor"])


def _load_latents(trainer: Trainer, folder: Path, parts: list[tuple[str, int, int]]) -> None:
    own = trainer.latents
    for part, start, stop in parts:
        first, last = max(start, own.start), min(stop, own.stop)
        for name, tensor in trainer.latent_state().items() if first < last else ():
            # Opened per tensor, so that the file is never in memory whole.
            saved = read_tensors(folder / part, [name])[name]
            tensor[first - own.start : last - own.start] = saved[first - start : last - start]
