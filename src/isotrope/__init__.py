"""Train, evaluate and compare sparse autoencoders on whitened activations."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from isotrope.config import (
    CollectConfig,
    DemoConfig,
    EvalConfig,
    ExportConfig,
    LandscapeConfig,
    StudyConfig,
    TrainConfig,
)
from isotrope.errors import InputError

if TYPE_CHECKING:
    from isotrope.commands.collect import collect
    from isotrope.commands.demo import demo
    from isotrope.commands.evaluate import evaluate
    from isotrope.commands.export import export
    from isotrope.commands.landscape import landscape
    from isotrope.commands.study import run_study
    from isotrope.commands.train import train, train_many
    from isotrope.formats import load
    from isotrope.kernels import SparseCode
    from isotrope.sae import SAE

# Imported on first use: torch takes seconds to load, and `isotrope --help` should not wait for it.
_HOMES = {
    "SAE": "sae",
    "SparseCode": "kernels",
    "collect": "commands.collect",
    "demo": "commands.demo",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "landscape": "commands.landscape",
    "load": "formats",
    "run_study": "commands.study",
    "train": "commands.train",
    "train_many": "commands.train",
}
__all__ = [
    "SAE",
    "CollectConfig",
    "DemoConfig",
    "EvalConfig",
    "ExportConfig",
    "InputError",
    "LandscapeConfig",
    "SparseCode",
    "StudyConfig",
    "TrainConfig",
    "collect",
    "demo",
    "evaluate",
    "export",
    "landscape",
    "load",
    "run_study",
    "train",
    "train_many",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'isotrope' has no attribute '{name}'")
    return getattr(import_module(f"isotrope.{_HOMES[name]}"), name)
