"""Writes formats/releases.json.gz: where each SAE that SAELens lists is, and what its files do not say.

Give it the path of SAELens's pretrained_saes.yaml.
"""

import gzip
import json
import sys
from pathlib import Path

import yaml

TABLE = Path(__file__).parents[1] / "src/isotrope/formats/releases.json.gz"
UNSUPPORTED = {
    "temporal": "a temporal SAE's attention over earlier tokens",
    "befond": "BeFOND's iterative inference",
    "mntss_clt_layer_transcoder": "a cross-layer transcoder",
}


def entry(release):
    overrides = release.get("config_overrides") or {}
    facts = {
        "repository": release["repo_id"],
        # Gemma Scope's paths name the model, and one of its releases is listed under another.
        "model": None if "gemma-scope" in release["repo_id"] else release["model"],
        "processing": overrides.get("model_from_pretrained_kwargs"),
        "normalisation": overrides.get("normalize_activations"),
        "unsupported": UNSUPPORTED.get(release.get("conversion_func")),
        "paths": {each["id"]: each["path"] for each in release["saes"]},
        "scales": {
            each["path"]: each["norm_scaling_factor"]
            for each in release["saes"]
            if each.get("norm_scaling_factor")
        },
    }
    return {name: value for name, value in facts.items() if value}


if __name__ == "__main__":
    listed = yaml.safe_load(Path(sys.argv[1]).read_text(encoding="utf-8"))
    text = json.dumps({name: entry(release) for name, release in listed.items()}, separators=(",", ":"))
    TABLE.write_bytes(gzip.compress(text.encode(), mtime=0))
