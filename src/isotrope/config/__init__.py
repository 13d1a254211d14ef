"""The options of every command: one definition for Python, flags, TOML and the saved run.

This package must stay free of heavy imports, because `--help` loads it.
"""

from isotrope.config.base import Config, Runtime, flag, parse_count
from isotrope.config.commands import (
    BrowseConfig,
    DemoConfig,
    EvalConfig,
    ExportConfig,
    LandscapeConfig,
    PushConfig,
    StudyConfig,
)
from isotrope.config.sources import (
    MODEL_ONLY,
    NOT_SYNTHETIC,
    PILE,
    CollectConfig,
    ModelOptions,
    SourceOptions,
    SpectrumConfig,
    SyntheticOptions,
)
from isotrope.config.training import ARCHITECTURES, INCIDENTAL, WHITENING_OPTIONS, SaeOptions, TrainConfig

__all__ = [
    "ARCHITECTURES",
    "INCIDENTAL",
    "MODEL_ONLY",
    "NOT_SYNTHETIC",
    "PILE",
    "WHITENING_OPTIONS",
    "BrowseConfig",
    "CollectConfig",
    "Config",
    "DemoConfig",
    "EvalConfig",
    "ExportConfig",
    "LandscapeConfig",
    "ModelOptions",
    "PushConfig",
    "Runtime",
    "SaeOptions",
    "SourceOptions",
    "SpectrumConfig",
    "StudyConfig",
    "SyntheticOptions",
    "TrainConfig",
    "flag",
    "parse_count",
]
