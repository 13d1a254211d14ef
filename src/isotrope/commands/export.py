"""`isotrope export`: write an SAE in a peer library's format."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from isotrope.analysis.opening import Loaded, name_of, open_with_model
from isotrope.analysis.profiles import Profiles, observe, passages_for
from isotrope.browser.circuit_tracer import write_features
from isotrope.commands.given import Given, opened
from isotrope.config import ExportConfig
from isotrope.errors import InputError, explained
from isotrope.formats import check_writable, write_sae
from isotrope.jobs import check_unoccupied
from isotrope.sae import SAE, CrossLayerTranscoder


def export(sae: Given, config: ExportConfig | None = None, /, **options: Any) -> Path:
    """The peer's loader gives the same latents and reconstruction."""
    config = ExportConfig.of(config, options)
    check_unoccupied(config.out)
    name, sae = name_of(sae), opened(sae)
    check_writable(sae, config.format)
    # Written aside first, so that a refusal leaves nothing behind.
    with explained(f"cannot write {config.out}", OSError), tempfile.TemporaryDirectory() as aside:
        if config.format == "circuit-tracer" and config.tokens and isinstance(sae, CrossLayerTranscoder):
            write_features(Path(aside, "features"), _profiles(sae, name, config), sae.starts, config.quiet)
        write_sae(sae, Path(aside), config.format)
        config.out.mkdir(parents=True, exist_ok=True)
        for file in Path(aside).iterdir():
            shutil.move(file, config.out)
    return config.out


def _profiles(sae: SAE, name: str, config: ExportConfig) -> Profiles:
    try:
        saes, hooked = open_with_model([(name, sae)], config, Loaded())
        hooked.files.check_causal("circuit-tracer")
    except InputError as error:
        raise InputError(f"{error}. The feature pages need the model; --tokens 0 leaves them out") from None
    (profiles,) = observe(saes, hooked, passages_for(saes, hooked, config), config)
    profiles.neighbours = 0
    return profiles
