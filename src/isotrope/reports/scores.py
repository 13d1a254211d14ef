"""Evaluation results as a table and as JSON."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from isotrope.evaluation.intervals import OF_PART, Estimate
from isotrope.evaluation.metrics import TOKEN_METRICS
from isotrope.evaluation.scoring import Scores
from isotrope.evaluation.tasks import EVERYTHING
from isotrope.reports.text import aligned
from isotrope.storage import stamped

# First the paper's five, in the forms that have no artefacts, with the rise in loss.
HEADLINES = {
    "ce_loss_score": "CE loss score",
    "ce_loss_increase": "Rise in loss, nats",
    "explained_variance": "Explained variance",
    "sae_top_1_test_accuracy_scale_free": "Sparse probing, top 1",
    "scr_metric_threshold_20_corrected": "SCR, top 20",
    "tpp_threshold_20_total_metric_corrected": "TPP, top 20",
    "sae_probes_top_1_test_accuracy": "sae-probes, top 1",
    "mean_absorption_fraction_score": "Absorption",
    "output_explained_variance": "Final output explained",
    "decoder_cosine": "Decoder cosine",
    "firing_f1": "Firing F1",
}
_FURTHER = {
    "sae_probes_top_5_test_accuracy": "sae-probes, top 5",
    "mean_full_absorption_score": "Full absorption",
    "mean_num_split_features": "Latents for each first letter",
    "output_cosine": "Final output, cosine",
    "class_token_cosine": "Final class token, cosine",
    "decoder_cosine_unmixed": "Decoder cosine, unmixed",
    "l0": "L0",
    "frac_alive": "Share of latents alive",
}
AS_IN_SAEBENCH = {
    "explained_variance_legacy": "SAEBench's legacy explained variance",
    "sae_top_1_test_accuracy": "SAEBench's sparse probing",
    "scr_metric_threshold_20": "SAEBench's SCR",
    "tpp_threshold_20_total_metric": "SAEBench's TPP",
}
LABELS = HEADLINES | _FURTHER | AS_IN_SAEBENCH
# Which way is better, and what each measures.
MEANINGS = {
    "ce_loss_score": (
        "Higher",
        "The share of the model's performance that is left with the SAE in place; 0 is as with zeros.",
    ),
    "ce_loss_increase": ("Lower", "How much the SAE raises the model's next-token loss."),
    "explained_variance": ("Higher", "The share of the activations' variance that the SAE reconstructs."),
    "sae_top_1_test_accuracy_scale_free": (
        "Higher",
        "How well the best single latent tells a class of texts from the rest.",
    ),
    "scr_metric_threshold_20_corrected": (
        "Higher",
        "Spurious correlation removal: how much of a biased probe's error goes when 20 latents are ablated.",
    ),
    "tpp_threshold_20_total_metric_corrected": (
        "Higher",
        "Targeted probe perturbation: how much more ablating 20 latents hurts one class's probe than others.",
    ),
    "sae_probes_top_1_test_accuracy": (
        "Higher",
        "How well the best single latent at a text's last token solves the tasks of sae-probes.",
    ),
    "mean_absorption_fraction_score": (
        "Lower",
        "How much of a word's first letter is carried by other latents than that letter's own.",
    ),
    "output_explained_variance": (
        "Higher",
        "The share of the variance of an encoder's final output that is left with the SAE in place.",
    ),
    "decoder_cosine": ("Higher", "How close each true feature is to its nearest decoder row."),
    "firing_f1": ("Higher", "How well that latent's firing follows the true feature's."),
    "l0": (
        "Equal",
        "The mean number of latents that fire on a token. Other metrics compare only at equal L0.",
    ),
    "frac_alive": ("Higher", "The share of latents that fired at all."),
}
ARTEFACTS = (
    "SAEBench's rows are for comparison with published figures: its probing depends on the latents' scale, "
    "and its SCR and TPP on padding."
)
SAES_PER_BLOCK = 3


def label_of(key: str) -> str:
    """A user's metric goes by its name."""
    name, _, part = key.partition(OF_PART)
    return LABELS.get(name, name) + (f", {part}" if part else "")


class Evaluation(list[Scores]):
    """One `Scores` per SAE, in the order given, then any reference rows. It prints as a table."""

    def as_json(self) -> dict[str, Any]:
        return stamped({"results": [asdict(scores) for scores in self]})

    @property
    def tables(self) -> str:
        starts = range(0, len(self), SAES_PER_BLOCK)
        return "\n\n".join(_table(self[start : start + SAES_PER_BLOCK]) for start in starts)

    def __str__(self) -> str:
        notes = ["Brackets hold 95% intervals."]
        if any(
            each["low"] is None for scores in self for key, each in scores.metrics.items() if key in LABELS
        ):
            notes[0] += " A figure has none where it rests on too few documents, test texts or probe seeds."
        if any(scores.metrics.keys() & [*AS_IN_SAEBENCH][1:] for scores in self):
            notes.append(ARTEFACTS)
        notes += dict.fromkeys(note for scores in self for note in scores.notes)
        notes += _skipped(self)
        return "\n\n".join(
            [self.tables, "\n".join(textwrap.fill(note, 110, subsequent_indent="  ") for note in notes)]
        )

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))


def _skipped(results: Sequence[Scores]) -> Iterator[str]:
    """Tasks that failed for one reason share a line."""
    failed: dict[str, list[str]] = {}
    for what, why in dict.fromkeys(each for scores in results for each in scores.skipped.items()):
        if what.startswith(EVERYTHING):
            failed.setdefault(why, []).append(what)
        else:
            yield f"Skipped {what}: {why}."
    for why, (first, *others) in failed.items():
        more = f" and {len(others)} more" if others else ""
        yield f"Skipped {first}{more}: {why.rstrip('.')}."


def _cell(key: str, estimate: Estimate | None) -> str:
    digits = 1 if key.partition(OF_PART)[0] == "l0" else 3
    if not estimate:
        return "–"
    interval = (
        "too few" if estimate["low"] is None else "{low:.{n}f}, {high:.{n}f}".format(**estimate, n=digits)
    )
    return f"{estimate['value']:.{digits}f} [{interval}]"


def _table(results: Sequence[Scores]) -> str:
    def rows(labels: dict[str, str]) -> list[list[str]]:
        return [
            [label, *(_cell(key, scores.metrics.get(key)) for scores in results)]
            for key, label in labels.items()
            if any(key in scores.metrics for scores in results)
        ]

    of_parts = {key: label_of(key) for scores in results for key in scores.metrics if OF_PART in key}
    header, below = ["", *(scores.name for scores in results)], rows(AS_IN_SAEBENCH | of_parts)
    gap = [[""] * len(header)] if below else []
    return aligned(
        [header, *rows(HEADLINES | _FURTHER | {name: label_of(name) for name in TOKEN_METRICS}), *gap, *below]
    )
