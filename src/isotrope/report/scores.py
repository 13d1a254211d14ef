"""Evaluation results as a table and as JSON."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from isotrope.evaluation.intervals import Estimate
from isotrope.evaluation.scoring import Scores
from isotrope.report.text import aligned
from isotrope.storage import stamped

# The paper's five, and the two of synthetic data.
HEADLINES = {
    "ce_loss_score": "CE loss score",
    "explained_variance": "Explained variance",
    "sae_top_1_test_accuracy": "Sparse probing, top 1",
    "scr_metric_threshold_20": "SCR, top 20",
    "tpp_threshold_20_total_metric": "TPP, top 20",
    "decoder_cosine": "Decoder cosine",
    "firing_f1": "Firing F1",
}
LABELS = HEADLINES | {
    "decoder_cosine_unmixed": "Decoder cosine, unmixed",
    "l0": "L0",
    "frac_alive": "Share of latents alive",
    "explained_variance_legacy": "Explained variance, SAEBench legacy",
    "sae_top_1_test_accuracy_scale_free": "Sparse probing, top 1, scale-free",
    "sae_top_1_test_accuracy_training_scale": "Sparse probing, top 1, training scale",
    "scr_metric_threshold_20_corrected": "SCR, top 20, corrected",
    "tpp_threshold_20_total_metric_corrected": "TPP, top 20, corrected",
}
SAES_PER_BLOCK = 3


class Evaluation(list[Scores]):
    """One `Scores` per SAE, in the order given, then any reference rows. It prints as a table."""

    def as_json(self) -> dict[str, Any]:
        return stamped({"results": [asdict(scores) for scores in self]})

    def __str__(self) -> str:
        blocks = [
            _table(self[start : start + SAES_PER_BLOCK]) for start in range(0, len(self), SAES_PER_BLOCK)
        ]
        notes = ["Brackets hold 95% intervals."]
        if any(scores.tasks for scores in self):
            notes[0] += " Probing scales latents to unit decoder rows in raw space."
        notes += dict.fromkeys(
            f"Skipped {what}: {why}." for scores in self for what, why in scores.skipped.items()
        )
        return "\n\n".join(
            [*blocks, "\n".join(textwrap.fill(note, 110, subsequent_indent="  ") for note in notes)]
        )

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))


def _cell(key: str, estimate: Estimate | None) -> str:
    digits = 1 if key == "l0" else 3
    return "{value:.{n}f} [{low:.{n}f}, {high:.{n}f}]".format(**estimate, n=digits) if estimate else "–"


def _table(results: Sequence[Scores]) -> str:
    rows = [["", *(scores.name for scores in results)]]
    for key, label in LABELS.items():
        if any(key in scores.metrics for scores in results):
            rows.append([label, *(_cell(key, scores.metrics.get(key)) for scores in results)])
    return aligned(rows)
