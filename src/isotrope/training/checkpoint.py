"""Everything that a run needs to continue exactly where it stopped, on any number of processes.

Each process writes a part with its own latents. The index names the parts once all are whole.
"""

from dataclasses import asdict, fields
from pathlib import Path

from isotrope.activations.batches import Cursor
from isotrope.errors import InputError, explained
from isotrope.kernels import PortableKernels
from isotrope.storage import check_version, open_tensors, read_json, stamped, write_json, write_tensors
from isotrope.training.recipe import Recipe
from isotrope.training.space import Space
from isotrope.training.trainer import Trainer
from isotrope.whitening import Whitener

INDEX = "index.json"


def save_checkpoint(folder: Path, trainer: Trainer, cursor: Cursor) -> None:
    space, own, world = trainer.space, trainer.latents, trainer.world
    tensors = trainer.latent_state()
    if world.leads:
        tensors |= trainer.shared_state() | {
            f"whitener.{name}": each for name, each in vars(space.whitener).items()
        }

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
        return _load(folder, recipe, kernels)
    except InputError as error:
        raise InputError(f"{error}; restore {folder}, or delete it to start over") from None


def _load(folder: Path, recipe: Recipe, kernels: PortableKernels) -> tuple[Trainer, Cursor]:
    index = check_version(read_json(folder / INDEX), folder / INDEX)
    with open_tensors(folder / index["parts"][0][0]) as file:
        whitener = Whitener(
            *(file.get_tensor(f"whitener.{field.name}").clone() for field in fields(Whitener))
        )
        trainer = Trainer(recipe, Space(whitener, index["loss_unit"], index["rounds_well"]), kernels)
        for name, tensor in trainer.shared_state().items():
            tensor.copy_(file.get_tensor(name))
    trainer.world.each(lambda: _load_latents(trainer, folder, index["parts"]))
    trainer.steps_done = index["step"]
    return trainer, Cursor.from_dict(index["cursor"])


def _load_latents(trainer: Trainer, folder: Path, parts: list[tuple[str, int, int]]) -> None:
    own = trainer.latents
    for part, start, stop in parts:
        first, last = max(start, own.start), min(stop, own.stop)
        for name, tensor in trainer.latent_state().items() if first < last else ():
            # Opened per tensor, so that the file is never in memory whole.
            with open_tensors(folder / part) as file:
                tensor[first - own.start : last - own.start] = file.get_slice(name)[
                    first - start : last - start
                ]
