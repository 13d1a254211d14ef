"""Records of jobs, brought up to today's format as they are read. The files stay as they are."""

import os
from pathlib import Path
from typing import Any

from isotrope.storage import check_version, entries_of, read_json

# What options that were left out meant in format version 1.
VERSION_1_DEFAULTS = {"whitening": "pca", "max_norm_ratio": 10.0, "data_version": 1, "batch_size": 2048}


def read_record(path: Path) -> dict[str, Any]:
    record = check_version(read_json(path), path)
    if "settings" not in record:
        return record
    with entries_of(path):
        record["settings"] = {**record["settings"]}
        return _from_version_1(record) if record.get("format_version") == 1 else record


def _from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    for options in record["settings"], record.get("config", {}):
        if "held_out_tokens" in options:
            options.setdefault("data_version", 1)
    config = record.get("config", {})
    if isinstance(record["settings"].get("model"), dict) and config:
        record.setdefault("model_folder", [os.path.relpath(config["model"], config["out"])])
    if not record["settings"]:  # a study
        record.setdefault("defaults", VERSION_1_DEFAULTS)
        record.setdefault("whitenings", ["none", "pca"])
    return record
