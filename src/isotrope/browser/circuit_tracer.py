"""The feature files from which circuit-tracer's pages show a latent's contexts."""

import gzip
import itertools
import json
from pathlib import Path
from typing import Any

from isotrope.analysis.profiles import Context, LatentProfile, Profiles
from isotrope.progress import Progress


def write_features(folder: Path, profiles: Profiles, starts: list[int], quiet: bool) -> None:
    """`starts` are each layer's first latent, and the end. A record is its length, then compressed JSON."""
    folder.mkdir()
    index: dict[str, Any] = {}
    with Progress("write features", starts[-1], quiet, unit="latents") as progress:
        for layer, (start, stop) in enumerate(itertools.pairwise(starts)):
            name, offsets = f"layer_{layer}.bin", [0]
            with (folder / name).open("wb") as file:
                for latent in range(start, stop):
                    record = _compressed(_feature(profiles[latent], layer, latent - start))
                    offsets.append(offsets[-1] + file.write(len(record).to_bytes(4, "little") + record))
            index[str(layer)] = {"filename": name, "offsets": offsets}
            progress.show(stop)
    (folder / "index.json.gz").write_bytes(_compressed(index))


def _compressed(content: Any) -> bytes:
    return gzip.compress(json.dumps(content, separators=(",", ":")).encode(), compresslevel=3, mtime=0)


def _feature(profile: LatentProfile, layer: int, number: int) -> dict[str, Any]:
    counts, edges = profile.histogram
    groups = {"Top": profile.top, "Sampled": profile.sampled}
    return {
        "transcoder_id": f"layer_{layer}",
        "index": number,
        "examples_quantiles": [
            {"quantile_name": name, "examples": list(map(_example, contexts))}
            for name, contexts in groups.items()
        ],
        "top_logits": profile.promotes,
        "bottom_logits": profile.suppresses,
        "act_min": 0.0,
        "act_max": profile.largest,
        "quantile_values": edges,
        "histogram": counts,
        "activation_frequency": profile.rate,
    }


def _example(context: Context) -> dict[str, Any]:
    return {
        "tokens": context.tokens,
        "tokens_acts_list": [value and float(f"{value:.4g}") for value in context.values],
        "train_token_ind": context.values.index(max(context.values)),
        "is_repeated_datapoint": False,
    }
