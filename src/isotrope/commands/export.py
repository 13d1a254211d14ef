"""`isotrope export`: write an SAE in a peer library's format."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from isotrope.commands.given import Given, opened
from isotrope.config import ExportConfig
from isotrope.errors import explained
from isotrope.formats import write_sae
from isotrope.jobs import check_unoccupied


def export(sae: Given, config: ExportConfig | None = None, /, **options: Any) -> Path:
    """The peer's loader gives the same latents and reconstruction."""
    config = ExportConfig.of(config, options)
    check_unoccupied(config.out)
    sae = opened(sae)
    # Written aside first, so that a refusal leaves nothing behind.
    with explained(f"cannot write {config.out}", OSError), tempfile.TemporaryDirectory() as aside:
        write_sae(sae, Path(aside), config.format)
        config.out.mkdir(parents=True, exist_ok=True)
        for file in Path(aside).iterdir():
            shutil.move(file, config.out)
    return config.out
