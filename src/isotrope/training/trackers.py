"""Optional copies of the training log, in TensorBoard or Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from isotrope.errors import InputError, explained

Track = Callable[[dict[str, Any], int], None]


def check_installed(names: tuple[str, ...]) -> None:
    for name in names:
        if not find_spec(name):
            raise InputError(f"--log-to {name} needs that package: pip install {name}")


@contextmanager
def _tensorboard(folder: Path, _record: dict[str, Any], first_step: int) -> Iterator[Track]:
    from torch.utils.tensorboard import SummaryWriter

    with closing(SummaryWriter(str(folder / "tensorboard"), purge_step=first_step + 1)) as writer:

        def track(figures: dict[str, Any], step: int) -> None:
            for name, value in figures.items():
                writer.add_scalar(name, value, step)

        yield track


@contextmanager
def _wandb(folder: Path, record: dict[str, Any], _first_step: int) -> Iterator[Track]:
    """Its own variables, such as WANDB_PROJECT and WANDB_MODE, apply."""
    import wandb

    with explained("cannot start Weights & Biases", wandb.Error):
        run = wandb.init(
            id=record["id"],
            name=folder.name,
            dir=folder,
            config=record["recipe"],
            resume="allow",
            reinit="create_new",
        )
    with run:
        yield lambda figures, step: run.log(figures, step=step)


TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}
