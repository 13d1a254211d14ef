"""What a finished run reports."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from isotrope.activations.exclusion import TokenCounts
from isotrope.formats import load
from isotrope.jobs import JobFolder
from isotrope.recipe import Recipe
from isotrope.reports.text import aligned
from isotrope.sae import SAE
from isotrope.storage import entries_of
from isotrope.training.log import read_log

# Shares past which the summary says that L0 missed its target, or that many tokens were left out.
L0_TOLERANCE, MOST_LEFT_OUT = 0.15, 0.05
# Of the unexplained variance, held out and in training, past which it says that they part.
OVERFIT_RATIO = 1.15
_COLUMNS = {
    "explained_variance": ("Explained variance", ".4f"),
    "l0": ("L0", ".1f"),
    "dead_share": ("Dead share", ".2%"),
    "ce_loss_score": ("CE loss score", ".4f"),
    "output_explained_variance": ("Final output explained", ".4f"),
}


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    scores: dict[str, Any]  # on held-out activations
    tokens: dict[str, Any]  # how many were trained on, read and left out
    caveats: list[str]  # what a reader of the scores should know

    @classmethod
    def of(cls, folder: JobFolder) -> Self:
        with entries_of(folder.record_path):
            return cls(
                folder.path,
                {**folder.record["scores"]},
                {**folder.record["tokens"]},
                folder.record.get("caveats", []),
            )

    @property
    def sae(self) -> SAE:
        return load(self.folder)

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        scores, passes = self.scores, self.tokens["epochs"]
        ce = scores["ce_loss_score"]
        ce_text = f"skipped: {scores['ce_skipped']}" if ce is None else f"{ce:.4f}"
        if (rise := scores.get("ce_loss_increase")) is not None:
            ce_text += f", a rise in loss of {rise:.3f} nats"
        in_model = f"  CE loss score       {ce_text}"
        if (output := scores.get("output_explained_variance")) is not None:
            in_model = f"  final output        {output:.4f} of its variance is left with the SAE in place"
        repeats = f", each activation up to {self.tokens['passes']} times" if "passes" in self.tokens else ""
        return "\n".join(
            [
                f"Saved in {self.folder}. On {scores['held_out_tokens']:,} held-out tokens:",
                f"  explained variance  {scores['explained_variance']:.4f}",
                f"  L0                  {scores['l0']:.1f}",
                f"  dead share          {scores['dead_share']:.2%}",
                in_model,
                *([_table(scores["parts"])] if "parts" in scores else []),
                f"Trained on {self.tokens['trained_on']:,} tokens{repeats}"
                + (f", in {passes} passes over the data." if passes > 1 else "."),
                f"The data gave {TokenCounts(**self.tokens['read'])}.",
                *self.caveats,
            ]
        )


@dataclass(frozen=True)
class LayerResults(TrainResult, Mapping[Any, TrainResult]):
    """A result for each layer. `scores` and `tokens` are by layer too."""

    layers: dict[Any, TrainResult]

    @classmethod
    def of_each(cls, folder: Path, layers: dict[Any, TrainResult]) -> Self:
        scores, tokens = (
            {key: getattr(each, name) for key, each in layers.items()} for name in ("scores", "tokens")
        )
        caveats = [f"Layer {layer}: {text}" for layer, each in layers.items() for text in each.caveats]
        return cls(folder, scores, tokens, caveats, layers)

    def __getitem__(self, layer: Any) -> TrainResult:
        return self.layers[layer]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __str__(self) -> str:
        table = _table({each.folder.name: each.scores for each in self.values()})
        unscored = (each for each in self.scores.values() if "output_explained_variance" not in each)
        skipped = {each["ce_skipped"] for each in unscored if each["ce_loss_score"] is None}
        return "\n".join(
            [
                f"Saved in {self.folder}. On held-out tokens:",
                table,
                f"Each was trained on {min(each['trained_on'] for each in self.tokens.values()):,} tokens.",
                *(f"The CE loss score was skipped: {why}" for why in skipped),
                *self.caveats,
            ]
        )


def _table(by_name: dict[str, dict[str, Any]]) -> str:
    columns = {
        key: each
        for key, each in _COLUMNS.items()
        if any(own.get(key) is not None for own in by_name.values())
    }
    rows = [
        [
            name,
            *("–" if own.get(key) is None else format(own[key], form) for key, (_, form) in columns.items()),
        ]
        for name, own in by_name.items()
    ]
    return textwrap.indent(aligned([["", *(title for title, _ in columns.values())], *rows]), "  ")


def final_explained_variance(folder: Path, recipe: Recipe) -> float | None:
    """On the batches that were logged in the last twentieth of the schedule."""
    start = recipe.steps - (recipe.steps - recipe.first_step) / 20
    last = [line["explained_variance"] for line in read_log(folder) if start <= line["step"] <= recipe.steps]
    return fmean(last) if last else None


def caveats_of(recipe: Recipe, scores: dict[str, Any], tokens: dict[str, Any]) -> Iterator[str]:
    l0, read = scores["l0"] / recipe.layers, TokenCounts(**tokens["read"])
    held_out, training = scores["explained_variance"], scores["training_explained_variance"]
    repeated = tokens["epochs"] > 1 or "passes" in tokens
    if repeated and training is not None and 1 - held_out > OVERFIT_RATIO * (1 - training):
        yield (
            f"Explained variance is {training:.4f} on the training data and {held_out:.4f} held out, "
            "so further passes would add little. Use more text or fewer passes."
        )
    if recipe.l0 and abs(l0 - recipe.l0) > L0_TOLERANCE * recipe.l0:
        yield f"L0 missed its target: it is {l0:.1f}, not {recipe.l0:g}. Try more --tokens or a higher --lr."
    if read.high_norm > MOST_LEFT_OUT * read.kept:
        share = read.high_norm / (read.high_norm + read.kept)
        yield f"{share:.0%} of tokens were left out for their norm. To keep them, raise --max-norm-ratio."
