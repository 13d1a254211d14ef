"""The pages' files. Data comes as scripts, since a page opened from disk may not fetch."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from isotrope.activations.hooked_model import HookedModel
from isotrope.browser.observations import BEFORE, BINS_PER_OCTAVE, Examples, Observations
from isotrope.browser.relations import nearest, promoted
from isotrope.storage import stamped, write_text

LATENTS_PER_FILE = 128
NEIGHBOURS, PROMOTED, IN_INDEX = 6, 10, 5


class _Speller:
    def __init__(self, tokenizer: Any) -> None:
        if tokenizer is None:
            self.spell = cache(lambda *ids: "".join(f" {each}" for each in ids))
            return
        # Some tokenizers drop the space from a text's first token, so another goes before it.
        anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
        skip = len(tokenizer.decode(anchor))
        self.spell = cache(
            lambda *ids: tokenizer.decode([*anchor, *ids], clean_up_tokenization_spaces=False)[skip:]
        )

    def _joined(self, ids: list[int], values: list[float]) -> list[list[Any]]:
        """Tokens that split a character become one, at their largest activation."""
        texts: list[str] = []
        shades: list[float] = []
        run: list[int] = []
        for token, value in zip(ids, values, strict=True):
            if run and texts[-1].endswith("\ufffd") and len(run) < 4:
                run.append(token)
                texts[-1], shades[-1] = self.spell(*run), max(shades[-1], value)
            else:
                run = [token]
                texts.append(self.spell(token))
                shades.append(value)
        return [texts, shades]

    def examples(self, examples: Examples, latents: slice) -> list[list[list[Any]]]:
        """Each latent's contexts, as their texts and activations."""
        priority, order = examples.priority[latents].sort(descending=True)
        ids, values = (
            each[latents].take_along_dim(order[..., None], 1)[priority > 0].cpu().numpy()
            for each in (examples.tokens, examples.values)
        )
        distinct, places = np.unique(ids.clip(0), return_inverse=True)
        places, words = places.reshape(ids.shape), list(map(self.spell, distinct.tolist()))
        texts, shades = np.array(words, object)[places], np.zeros(ids.shape, object)
        shades[values != 0] = list(map(_short, values[values != 0].tolist()))
        splits: Any = np.array([word.endswith("\ufffd") for word in words], bool)[places].any(1)
        contexts = (
            self._joined(ids[i, inside].tolist(), shades[i, inside].tolist())
            if splits[i]
            else [texts[i, inside].tolist(), shades[i, inside].tolist()]
            for i, inside in enumerate(ids >= 0)
        )
        return [list(islice(contexts, count)) for count in (priority > 0).sum(1).tolist()]


def _short(value: float) -> float:
    return float(f"{value:.3g}") if value else 0


def _write_script(path: Path, function: str, content: Any) -> None:
    text = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    write_text(path, f"{function}({text});\n")


def write_site(
    out: Path, names: Sequence[str], observed: Sequence[Observations], hooked: HookedModel
) -> None:
    (out / "data").mkdir(exist_ok=True)
    speller, saes = _Speller(hooked.files.tokenizer), []
    for number, (name, seen) in enumerate(zip(names, observed, strict=True)):
        match = nearest(seen.sae, observed[1 - number].sae, 1) if len(observed) == 2 else None
        saes.append(
            {
                "name": name,
                "latents": _write_latents(
                    out / "data", number, seen, speller, hooked.weights.holding((), head=True)
                ),
                "match": match and [[i, _short(c)] for (i,), (c,) in zip(*match, strict=True)],
            }
        )
    place = f"{Path(hooked.files.name).name}, {hooked.point.name}"
    index = {"place": place, "tokens": observed[0].tokens_seen, "perFile": LATENTS_PER_FILE, "saes": saes}
    _write_script(out / "data" / "index.js", "receiveIndex", stamped(index))
    for file in Path(__file__).with_name("page").iterdir():
        write_text(out / file.name, file.read_text(encoding="utf-8"))


def _write_latents(
    folder: Path, number: int, seen: Observations, speller: _Speller, model: Any
) -> list[list[Any]]:
    """Returns the index's rows: firing rate, largest activation, and the tokens fired on and promoted."""
    sae, rows = seen.sae, []
    promotes, (neighbours, cosines) = promoted(sae, model, PROMOTED), nearest(sae, sae, NEIGHBOURS + 1)
    for first in range(0, sae.width, LATENTS_PER_FILE):
        details, own = [], slice(first, first + LATENTS_PER_FILE)
        top, sampled = speller.examples(seen.top, own), speller.examples(seen.sampled, own)
        for latent in range(first, min(first + LATENTS_PER_FILE, sae.width)):
            counts, priority = seen.histogram[latent].tolist(), seen.top.priority[latent]
            used = [i for i, count in enumerate(counts) if count] or [0]
            edges = [
                (seen.first_edge or 0) * 2 ** (i / BINS_PER_OCTAVE) for i in range(used[0], used[-1] + 2)
            ]
            words = list(map(speller.spell, promotes[latent]))
            near = zip(neighbours[latent], cosines[latent], strict=True)
            details.append(
                {
                    "top": top[latent - first],
                    "sampled": sampled[latent - first],
                    "counts": counts[used[0] : used[-1] + 1],
                    "edges": list(map(_short, edges)),
                    "promotes": words,
                    "nearest": [[other, _short(cosine)] for other, cosine in near if other != latent][
                        :NEIGHBOURS
                    ],
                }
            )
            peaks = Counter(map(speller.spell, seen.top.tokens[latent, priority > 0, BEFORE].tolist()))
            fires_on = [word for word, _ in peaks.most_common(IN_INDEX)]
            rows.append(
                [
                    _short(sum(counts) / max(seen.tokens_seen, 1)),
                    _short(float(priority.max())),
                    fires_on,
                    words[:IN_INDEX],
                ]
            )
        file = first // LATENTS_PER_FILE
        _write_script(
            folder / f"{number}-{file}.js", "receiveLatents", {"key": f"{number}-{file}", "latents": details}
        )
    return rows
