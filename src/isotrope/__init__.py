"""Train, evaluate and compare sparse autoencoders on whitened activations."""

from importlib import import_module
from typing import Any

# Imported on first use: torch takes seconds to load, and `isotrope --help` should not wait for it.
# scripts/write_stubs.py makes __init__.pyi from this, so that editors know every name and option.
_EXPORTS = {
    "analysis.attribution": "attribute",
    "analysis.contrast": "contrast",
    "analysis.encoding": "encode",
    "analysis.profiles": "profile",
    "architectures": "Architecture Batch register",
    "commands.browse": "browse",
    "commands.collect": "collect",
    "commands.demo": "demo",
    "commands.diff": "diff",
    "commands.evaluate": "evaluate",
    "commands.export": "export",
    "commands.label": "label",
    "commands.landscape": "landscape",
    "commands.push": "push",
    "commands.report": "report",
    "commands.spectrum": "spectrum",
    "commands.study": "run_study",
    "commands.train": "train train_many",
    "config": "BrowseConfig CollectConfig DemoConfig EvalConfig ExportConfig LandscapeConfig PushConfig "
    "ReportConfig SpectrumConfig StudyConfig TrainConfig "
    "AttributeConfig ContrastConfig DiffConfig EncodeConfig LabelConfig ProfileConfig",
    "errors": "InputError",
    "evaluation.metrics": "Encoded register_metric",
    "formats": "load",
    "kernels": "SparseCode",
    "sae": "SAE Transcoder Crosscoder CrossLayerTranscoder",
    "splicing": "splice",
    "training.log": "LogLine",
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("isotrope")
    if name == "architectures":
        return import_module("isotrope.architectures")
    if name not in _HOMES:
        raise AttributeError(f"module 'isotrope' has no attribute '{name}'")
    found = getattr(import_module(f"isotrope.{_HOMES[name]}"), name)
    if _HOMES[name].startswith(("commands.", "analysis.")) and not hasattr(found, "__signature__"):
        import_module("isotrope.config.signatures").spell_out_options(found)
    return found


def __dir__() -> list[str]:
    return __all__
