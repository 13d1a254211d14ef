"""Train, evaluate and compare sparse autoencoders on whitened activations."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from isotrope.config import (
    BrowseConfig,
    CollectConfig,
    DemoConfig,
    EvalConfig,
    ExportConfig,
    LandscapeConfig,
    PushConfig,
    SpectrumConfig,
    StudyConfig,
    TrainConfig,
)
from isotrope.errors import InputError

if TYPE_CHECKING:
    from isotrope.commands.browse import browse
    from isotrope.commands.collect import collect
    from isotrope.commands.demo import demo
    from isotrope.commands.evaluate import evaluate
    from isotrope.commands.export import export
    from isotrope.commands.landscape import landscape
    from isotrope.commands.push import push
    from isotrope.commands.spectrum import spectrum
    from isotrope.commands.study import run_study
    from isotrope.commands.train import train, train_many
    from isotrope.formats import load
    from isotrope.kernels import SparseCode
    from isotrope.sae import SAE, Transcoder
    from isotrope.splicing import splice

# Imported on first use: torch takes seconds to load, and `isotrope --help` should not wait for it.
_HOMES = {
    "SAE": "sae",
    "SparseCode": "kernels",
    "Transcoder": "sae",
    "browse": "commands.browse",
    "collect": "commands.collect",
    "demo": "commands.demo",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "landscape": "commands.landscape",
    "load": "formats",
    "push": "commands.push",
    "run_study": "commands.study",
    "spectrum": "commands.spectrum",
    "splice": "splicing",
    "train": "commands.train",
    "train_many": "commands.train",
}
__all__ = [
    "SAE",
    "BrowseConfig",
    "CollectConfig",
    "DemoConfig",
    "EvalConfig",
    "ExportConfig",
    "InputError",
    "LandscapeConfig",
    "PushConfig",
    "SparseCode",
    "SpectrumConfig",
    "StudyConfig",
    "TrainConfig",
    "Transcoder",
    "browse",
    "collect",
    "demo",
    "evaluate",
    "export",
    "landscape",
    "load",
    "push",
    "run_study",
    "spectrum",
    "splice",
    "train",
    "train_many",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'isotrope' has no attribute '{name}'")
    return getattr(import_module(f"isotrope.{_HOMES[name]}"), name)
