"""Everything that a run needs to continue exactly where it stopped."""

from dataclasses import asdict, fields
from pathlib import Path

from isotrope.activations.batches import Cursor
from isotrope.kernels import PortableKernels
from isotrope.storage import open_tensors, read_notes, write_tensors
from isotrope.training.recipe import Recipe
from isotrope.training.space import Space
from isotrope.training.trainer import Trainer
from isotrope.whitening import Whitener


def save_checkpoint(path: Path, trainer: Trainer, cursor: Cursor) -> None:
    space = trainer.space
    write_tensors(
        path,
        trainer.state() | {f"whitener.{name}": tensor for name, tensor in vars(space.whitener).items()},
        step=trainer.steps_done,
        cursor=asdict(cursor),
        loss_unit=space.loss_unit,
        rounds_well=space.rounds_well,
    )


def load_checkpoint(path: Path, recipe: Recipe, kernels: PortableKernels) -> tuple[Trainer, Cursor]:
    notes = read_notes(path)
    with open_tensors(path) as file:
        whitener = Whitener(
            *(file.get_tensor(f"whitener.{field.name}").clone() for field in fields(Whitener))
        )
    trainer = Trainer(recipe, Space(whitener, notes["loss_unit"], notes["rounds_well"]), kernels)
    for name, tensor in trainer.state().items():
        # Opened per tensor, so that the file is never in memory whole.
        with open_tensors(path) as file:
            tensor.copy_(file.get_tensor(name))
    trainer.steps_done = notes["step"]
    return trainer, Cursor.from_dict(notes["cursor"])
