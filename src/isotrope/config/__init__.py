"""The options of every command: one definition for Python, flags, TOML and the saved run.

This package must stay free of heavy imports, because `--help` loads it.
"""

from isotrope.config.base import WHITENING_OPTIONS, Config, Runtime, flag, parse_count
from isotrope.config.commands import (
    AttributeConfig,
    BrowseConfig,
    ContrastConfig,
    DemoConfig,
    EncodeConfig,
    EvalConfig,
    ExportConfig,
    LabelConfig,
    LandscapeConfig,
    ProfileConfig,
    PushConfig,
    ReportConfig,
    StudyConfig,
    UseOptions,
)
from isotrope.config.sources import (
    MODEL_ONLY,
    NOT_SYNTHETIC,
    PILE,
    CollectConfig,
    LayerJobs,
    ModelOptions,
    SourceOptions,
    SpectrumConfig,
    SyntheticOptions,
)
from isotrope.config.training import INCIDENTAL, DiffConfig, RecipeOptions, SaeOptions, TrainConfig

__all__ = [
    "INCIDENTAL",
    "MODEL_ONLY",
    "NOT_SYNTHETIC",
    "PILE",
    "WHITENING_OPTIONS",
    "AttributeConfig",
    "BrowseConfig",
    "CollectConfig",
    "Config",
    "ContrastConfig",
    "DemoConfig",
    "DiffConfig",
    "EncodeConfig",
    "EvalConfig",
    "ExportConfig",
    "LabelConfig",
    "LandscapeConfig",
    "LayerJobs",
    "ModelOptions",
    "ProfileConfig",
    "PushConfig",
    "RecipeOptions",
    "ReportConfig",
    "Runtime",
    "SaeOptions",
    "SourceOptions",
    "SpectrumConfig",
    "StudyConfig",
    "SyntheticOptions",
    "TrainConfig",
    "UseOptions",
    "flag",
    "parse_count",
]
