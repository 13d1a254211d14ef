"""What `diff` found, for Python, the terminal and its pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from isotrope.analysis.latent_scaling import (
    BASE,
    CHANGED,
    KINDS,
    RARE,
    SHARED,
    TUNED,
    UNCONFIRMED,
    LatentDifference,
)
from isotrope.errors import InputError
from isotrope.reports.text import aligned
from isotrope.sae import SAE
from isotrope.storage import check_version, entries_of, read_json
from isotrope.training.result import TrainResult

LATENTS = "latents.json"
DIFFERENT = TUNED, BASE, CHANGED
SHOWN_OF_A_KIND = 5


def _titles(models: Sequence[str]) -> dict[str, str]:
    return {
        TUNED: f"Only in {models[1]}",
        BASE: f"Only in {models[0]}",
        CHANGED: "In both, but changed",
        SHARED: "Shared",
        UNCONFIRMED: "Unequal rows that the activations do not confirm",
        RARE: "Too rare to tell",
    }


def groups_of(differences: Sequence[LatentDifference], models: Sequence[str]) -> dict[str, Any]:
    """For the pages, which list the first `listed` groups until the reader asks for others."""
    titles = _titles(models)
    figures = {
        "Weight": "weight",
        "Δ": "delta",
        "ν error": "error_ratio",
        "ν reconstruction": "reconstruction_ratio",
    }
    return {
        "titles": list(titles.values()),
        "listed": len(DIFFERENT),
        "of": [list(titles).index(each.kind) for each in differences],
        "figures": {title: [getattr(each, name) for each in differences] for title, name in figures.items()},
    }


@dataclass(frozen=True, repr=False)
class DiffResult:
    folder: Path
    models: list[str]
    latents: list[LatentDifference]  # by their numbers
    fires_on: list[list[str]]  # the same
    run: TrainResult  # the crosscoder's

    @classmethod
    def of(cls, folder: Path, run: TrainResult) -> Self:
        with entries_of(path := folder / LATENTS):
            saved = check_version(read_json(path), path)
            fires_on = [each.pop("fires_on") for each in saved["latents"]]
            return cls(
                folder,
                saved["models"],
                [LatentDifference(**each) for each in saved["latents"]],
                fires_on,
                run,
            )

    def of_kind(self, *kinds: str) -> list[LatentDifference]:
        """The weightiest first. Without kinds, all that tell the models apart."""
        if unknown := set(kinds) - set(KINDS):
            raise InputError(f"there is no kind '{min(unknown)}'; there are {', '.join(KINDS)}")
        found = (each for each in self.latents if each.kind in (kinds or DIFFERENT))
        return sorted(found, key=lambda each: -each.weight)

    @property
    def crosscoder(self) -> SAE:
        return self.run.sae

    @property
    def directions(self) -> Tensor:
        """[width, d]: what each latent adds to the tuned model, less what it adds to the base model."""
        base, tuned = self.crosscoder.W_dec.chunk(2, 1)
        return tuned - base

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        titles = _titles(self.models)
        lines = [
            str(self.run),
            "",
            aligned([[title, f"{len(self.of_kind(kind)):,}"] for kind, title in titles.items()]),
        ]
        for kind in DIFFERENT:
            rows = [
                [
                    str(each.latent),
                    f"{each.rate:.3%}",
                    f"{each.delta:.2f}",
                    str(self.fires_on[each.latent][:5]),
                ]
                for each in self.of_kind(kind)[:SHOWN_OF_A_KIND]
            ]
            if rows:
                lines += [
                    "",
                    f"{titles[kind]}:",
                    aligned([["Latent", "Firing rate", "Δ", "Fires on"], *rows]),
                ]
        return "\n".join([*lines, "", f"The pages are at {self.folder / 'index.html'}."])
