"""The SAEs that SAELens lists: their names there, and what is known of them outside their files."""

import difflib
import gzip
import json
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from isotrope.errors import InputError


@dataclass(frozen=True)
class Listing:
    model: str | None = None
    processing: dict[str, Any] = field(default_factory=dict)  # of the model's weights, by TransformerLens
    normalisation: str | None = None
    scale: float | None = None  # by which inputs were multiplied in training
    unsupported: str | None = None


@cache
def releases() -> dict[str, dict[str, Any]]:
    return json.loads(gzip.decompress(Path(__file__).with_name("releases.json.gz").read_bytes()))


def on_the_hub(source: str) -> str:
    """owner/repository/path for SAELens's release/id. Any other source stays as it is."""
    name, _, sae_id = source.strip("/").partition("/")
    if not (release := releases().get(name)):
        return source
    if sae_id not in (paths := release["paths"]):
        example = next(iter(difflib.get_close_matches(sae_id, paths, n=1, cutoff=0.3) or paths))
        problem = f"has no SAE '{sae_id}'" if sae_id else f"has {len(paths):,} SAEs"
        raise InputError(f"the release {name} {problem}; name one, such as {name}/{example}")
    return f"{release['repository']}/{paths[sae_id]}"


def listing_of(path: Path) -> Listing:
    """By the nearest name above it, which is its repository's in the Hub's cache and in a clone."""
    text = f"{path.as_posix()}/"
    for folder, release in product(reversed(path.parts), releases().values()):
        if release["repository"].partition("/")[2].lower() == folder.rpartition("--")[2].lower():
            known = {
                name: release[name]
                for name in ("model", "processing", "normalisation", "unsupported")
                if name in release
            }
            scale = next(
                (scale for own, scale in release.get("scales", {}).items() if f"/{own}/" in text), None
            )
            return Listing(**known, scale=scale)
    return Listing()
