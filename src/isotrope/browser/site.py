"""The pages' files. Data comes as scripts, since a page opened from disk may not fetch."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isotrope.analysis.labels import BASELINE, Labels
from isotrope.analysis.profiles import Context, LatentProfile, Profiles
from isotrope.analysis.relations import nearest
from isotrope.browser.media_files import MediaFiles
from isotrope.media.medium import Medium
from isotrope.storage import stamped, write_text

LATENTS_PER_FILE = 128
PROMOTED_IN_INDEX, PICTURES_IN_INDEX = 5, 5


def _short(value: float) -> float:
    return float(f"{value:.3g}") if value else 0


def _write_script(path: Path, function: str, content: Any) -> None:
    text = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    write_text(path, f"{function}({text});\n")


def write_site(
    out: Path,
    names: Sequence[str],
    all_profiles: Sequence[Profiles],
    all_labels: Sequence[Labels | None],
    place: str,
    groups: dict[str, Any] | None = None,
) -> None:
    """`groups` sorts one SAE's latents into kinds, and gives further `figures` for each."""
    if groups:
        groups = groups | {
            "figures": {name: list(map(_short, each)) for name, each in groups["figures"].items()}
        }
    (out / "data").mkdir(exist_ok=True)
    saes, decoders = [], [profiles.seen.sae.directions for profiles in all_profiles]
    for number, (name, profiles, labels) in enumerate(zip(names, all_profiles, all_labels, strict=True)):
        match = nearest(decoders[number], decoders[1 - number], 1) if len(decoders) == 2 else None
        if media := MediaFiles(profiles) if isinstance(profiles.vocabulary, Medium) else None:
            media.write(out / "media")
        saes.append(
            {
                "name": name,
                "latents": _write_latents(out / "data", number, profiles, media),
                "match": match and [[i, _short(c)] for (i,), (c,) in zip(*match, strict=True)],
                "labels": dict(labels) if labels else None,
                "judge": labels.judge if labels else None,
                "groups": groups,
            }
        )
    index = {
        "place": place,
        "tokens": all_profiles[0].tokens,
        "perFile": LATENTS_PER_FILE,
        "baseline": BASELINE,
        "media": media and media.about(),
        "promotes": all_profiles[0].vocabulary.is_causal,
    }
    _write_script(out / "data" / "index.js", "receiveIndex", stamped(index | {"saes": saes}))
    for file in Path(__file__).with_name("page").iterdir():
        write_text(out / file.name, file.read_text(encoding="utf-8"))


def _contexts(contexts: list[Context], media: MediaFiles | None) -> list[Any]:
    if media:
        return list(map(media.example, contexts))
    return [[each.tokens, list(map(_short, each.values))] for each in contexts]


def _details(profile: LatentProfile, media: MediaFiles | None) -> dict[str, Any]:
    return {
        "top": _contexts(profile.top, media),
        "sampled": _contexts(profile.sampled, media),
        "counts": profile.histogram[0],
        "edges": list(map(_short, profile.histogram[1])),
        "promotes": profile.promotes,
        "suppresses": profile.suppresses,
        "nearest": [[other, _short(cosine)] for other, cosine in profile.nearest],
    }


def _write_latents(
    folder: Path, number: int, profiles: Profiles, media: MediaFiles | None
) -> list[list[Any]]:
    """Returns the index's rows: firing rate, largest activation, and the tokens fired on and promoted."""
    rows = []
    for first in range(0, len(profiles), LATENTS_PER_FILE):
        own = [profiles[latent] for latent in range(first, min(first + LATENTS_PER_FILE, len(profiles)))]
        for each in own:
            rows.append(
                [_short(each.rate), _short(each.largest), each.fires_on, each.promotes[:PROMOTED_IN_INDEX]]
            )
            if media:
                rows[-1].append([media.example(context)["file"] for context in each.top[:PICTURES_IN_INDEX]])
        key = f"{number}-{first // LATENTS_PER_FILE}"
        _write_script(
            folder / f"{key}.js",
            "receiveLatents",
            {"key": key, "latents": [_details(each, media) for each in own]},
        )
    return rows
