"""A finished run that goes on to more tokens, from where its data stopped."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from isotrope.activations.batches import Batches, Cursor
from isotrope.activations.source import Source
from isotrope.config import TrainConfig
from isotrope.errors import explained
from isotrope.formats.saelens import FILES
from isotrope.storage import replacing
from isotrope.text.held_out import DOCUMENT_KEYS


def reopened(record: dict[str, Any], config: TrainConfig) -> dict[str, Any]:
    """The record as that of an unfinished run, if the config asks for more tokens than it has had."""
    if not record.get("finished") or config.tokens in (None, record["settings"]["tokens"]):
        return record
    done, batch_size = record["tokens"]["trained_on"], record["recipe"]["batch_size"]
    if (config.tokens or 0) <= done:
        return record
    start = {"step": done // batch_size, "steps": record["recipe"]["steps"], "batch_size": batch_size} | {
        key: record.get(key) for key in ("cursor", "state")
    }
    settings = record["settings"] | {"tokens": config.tokens, "snapshots": list(config.snapshots)}
    kept = {
        key: each for key, each in record.items() if key not in ("trained", "finished", "scores", "caveats")
    }
    return kept | {"settings": settings, "extends": start}


def _snapshot(config: TrainConfig, start: dict[str, Any]) -> Path:
    return config.out / "snapshots" / str(start["step"] * start["batch_size"])


def earlier_sae(config: TrainConfig, start: dict[str, Any]) -> Path:
    """It lies at the top of the folder until it has been copied to its snapshot."""
    snapshot = _snapshot(config, start)
    return snapshot if (snapshot / FILES[-1]).exists() else config.out


def keep_earlier_sae(config: TrainConfig, start: dict[str, Any]) -> None:
    if earlier_sae(config, start) == config.out:
        snapshot = _snapshot(config, start)
        with explained(f"cannot create {snapshot}", OSError):
            snapshot.mkdir(parents=True, exist_ok=True)
        for name in DOCUMENT_KEYS, *FILES:
            if (config.out / name).exists():
                with replacing(snapshot / name) as partial:
                    shutil.copyfile(config.out / name, partial)


def first_cursor(start: dict[str, Any], source: Source, config: TrainConfig, device: torch.device) -> Cursor:
    """Format version 1 did not record where a run ended, so its data is read again up to there."""
    if start["cursor"] is None:
        batches = Batches(source, start["batch_size"], start["steps"], config.order_seed, device)
        for _ in batches.read(Cursor(), start["steps"]):
            pass
        return replace(batches.end, step=start["step"])
    return replace(Cursor.from_dict(start["cursor"]), step=start["step"])
