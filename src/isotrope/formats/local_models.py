"""Where the local model of an SAE is. The SAE's own files do not say, since they are shared."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from isotrope.errors import InputError
from isotrope.migrations import read_record
from isotrope.paths import cache_folder, found_again
from isotrope.sae import SAE
from isotrope.storage import write_text


def _entry(origin: dict[str, Any]) -> Path | None:
    """In the user's own cache, under the model's content."""
    content = origin.get("model_content")
    return cache_folder() / f"model-{content}" if content and re.fullmatch(r"[0-9a-f-]+", content) else None


def _origins(sae: SAE) -> dict[str, dict[str, Any]]:
    """What is known of each of its models, by the key of that one's folder in a run's record."""
    ours = sae.metadata.get("isotrope", {})
    return {"model_folder": ours, "second_model_folder": ours.get("second") or {}}


def remember_model(sae: SAE) -> None:
    for origin in _origins(sae).values():
        model = Path(origin.get("model") or "")
        if (entry := _entry(origin)) and model.is_absolute() and model.is_dir():
            # Without it, the user has only to give --model.
            with suppress(InputError):
                write_text(entry, str(model))


def run_folder(sae_folder: Path) -> Path:
    return sae_folder.parents[1] if sae_folder.parent.name == "snapshots" else sae_folder


def find_model(sae: SAE, folder: Path) -> None:
    """Put its folder in the metadata, if the run's record or the cache knows one."""
    for key, origin in _origins(sae).items():
        if not (entry := _entry(origin)):
            continue
        run, known = run_folder(folder), []
        # The SAE is whole without its run's record.
        with suppress(InputError):
            known = read_record(run / "run.json").get(key, [])
        remembered = [entry.read_text(encoding="utf-8")] if entry.exists() else []
        if model := found_again([*known, *remembered], run):
            origin["model"] = model
            sae.metadata |= {"model_name": model} if key == "model_folder" else {}
