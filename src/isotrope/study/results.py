"""What a study has measured so far."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from isotrope.evaluation.intervals import Estimate
from isotrope.study.plan import PlannedRun


@dataclass
class RunResult:
    run: PlannedRun
    by_tokens: dict[int, dict[str, Estimate]] = field(
        default_factory=dict
    )  # at each snapshot, and at the end
    final: dict[str, Estimate] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    recipe: dict[str, Any] = field(default_factory=dict)
    spectrum: np.ndarray | None = None
    failure: str | None = None
    # For a trial, the held-out explained variance at each learning rate; None where the run failed.
    trials: dict[float, float | None] = field(default_factory=dict)

    @property
    def place(self) -> str:
        options = self.run.options
        if options.synthetic:
            return f"synthetic, anisotropy {options.anisotropy:g}"
        return (
            f"{str(options.model).rstrip('/').rsplit('/', 1)[-1]}, layer {options.layer}"
            + " output" * options.transcode
        )

    def value(self, key: str) -> float | None:
        return self.final[key]["value"] if key in self.final else None
