"""Everything that a run needs to continue exactly where it stopped, on any number of processes.

Each process writes a part with its own latents. The index names the parts once all are whole.
"""

from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from isotrope.activations.batches import Cursor
from isotrope.errors import InputError, explained
from isotrope.kernels import PortableKernels
from isotrope.layout import Layout, Span
from isotrope.recipe import Recipe
from isotrope.storage import check_version, entries_of, read_json, stamped, write_json
from isotrope.tensor_files import read_tensors, tensor_names, write_tensors
from isotrope.training.space import WhitenedSpace
from isotrope.training.trainer import Trainer
from isotrope.whitening import Whitener
from isotrope.world import world

INDEX = "index.json"


def _state(trainer: Trainer) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The live tensors under their stored keys: those with a row per latent, and those that are shared."""
    by_latent, shared = {"idle": trainer.dead.tokens_since_fired}, dict[str, Tensor]()
    if trainer.coupling:
        by_latent["coupling.decoder"] = trainer.coupling.decoder
    groups = {
        "weights": trainer.weights,
        "mean": trainer.optimiser.exp_avg,
        "square": trainer.optimiser.exp_avg_sq,
    }
    for group, tensors in groups.items():
        for name, tensor in tensors.named().items():
            is_split = name in ("encoder", "decoder", *trainer.per_latent)
            (by_latent if is_split else shared)[f"{group}.{name}"] = tensor
    for name, tensor in trainer.architecture.state_dict().items():
        if name not in trainer.weights.small:
            shared[f"objective.{name.removeprefix('penalty.')}"] = tensor
    # A cross-layer transcoder's are several blocks, each with a row per latent.
    blocks = {
        f"{name}.{i}" if i else name: block
        for name, tensor in by_latent.items()
        for i, block in enumerate(tensor.split(trainer.own_width))
    }
    return blocks, shared


def _prefix(span: Span) -> str:
    return "whitener." if span.name == "output" else f"{span.name}_whitener."


def save_checkpoint(folder: Path, trainer: Trainer, cursor: Cursor) -> None:
    space, own, processes = trainer.space, trainer.own_latents, world()
    tensors, shared = _state(trainer)
    if processes.leads:
        tensors |= shared
        for span, whitener in space.whiteners.items():
            tensors |= whitener.tensors(_prefix(span))

    def write_part() -> tuple[str, int, int]:
        with explained(f"cannot create {folder}", OSError):
            folder.mkdir(exist_ok=True)
        name = f"step-{trainer.steps_done}-latents-{own.start}.safetensors"
        write_tensors(folder / name, tensors)
        return name, own.start, own.stop

    def write_index() -> None:
        place = {"step": trainer.steps_done, "cursor": asdict(cursor), "parts": parts}
        write_json(
            folder / INDEX, stamped(place | {"loss_unit": space.loss_unit, "rounds_well": space.rounds_well})
        )
        for old in (*folder.glob("step-*.safetensors"), *folder.glob(".*.partial"), *folder.glob(".tmp*")):
            if old.name not in (part[0] for part in parts):
                old.unlink()

    parts = processes.each(write_part) if trainer.world.size > 1 else [processes.by_leader(write_part)]
    processes.by_leader(write_index)


def load_checkpoint(
    folder: Path, recipe: Recipe, layout: Layout, backend: PortableKernels
) -> tuple[Trainer, Cursor]:
    try:
        with entries_of(folder / INDEX):
            return _load(folder, recipe, layout, backend)
    except InputError as error:
        raise InputError(f"{error}; restore {folder}, or delete it to start over") from None


def _load(folder: Path, recipe: Recipe, layout: Layout, backend: PortableKernels) -> tuple[Trainer, Cursor]:
    index = check_version(read_json(folder / INDEX), folder / INDEX)
    first = folder / index["parts"][0][0]
    saved = read_tensors(first, [name for name in tensor_names(first) if "whitener." in name])
    whiteners = {span: Whitener.from_tensors(saved, _prefix(span)) for span in layout.spans}
    trainer = Trainer(
        recipe, WhitenedSpace(layout, whiteners, index["loss_unit"], index["rounds_well"]), backend
    )
    by_latent, shared = _state(trainer)
    for name, tensor in shared.items():
        tensor.copy_(read_tensors(first, [name])[name])

    def load_latents() -> None:
        own = trainer.own_latents
        for part, start, stop in index["parts"]:
            low, high = max(start, own.start), min(stop, own.stop)
            # A tensor at a time, so that the file is never in memory whole.
            for name, tensor in by_latent.items() if low < high else ():
                rows = read_tensors(folder / part, [name])[name]
                tensor[low - own.start : high - own.start] = rows[low - start : high - start]

    world().each(load_latents)
    trainer.steps_done = index["step"]
    return trainer, Cursor.from_dict(index["cursor"])
