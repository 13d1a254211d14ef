"""A run's log: its figures as it goes, and how often its latents fire."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from isotrope.errors import explained
from isotrope.sae import SAE
from isotrope.storage import stamped, write_json, write_text
from isotrope.training.trackers import TRACKERS

LOG, DENSITY = "log.jsonl", "density.json"
# Of log₁₀ of the share of tokens on which a latent fires.
DENSITY_EDGES = np.linspace(-8, 0, 41)


@dataclass(frozen=True)
class LogLine:
    """What a callback gets. It may return further figures for the log."""

    folder: Path
    figures: dict[str, float]  # step, tokens, explained_variance, l0 and so on
    sae: Callable[[], SAE]  # the SAE as it is now, on raw activations


Callback = Callable[[LogLine], dict[str, float] | None]


def read_log(folder: Path) -> list[dict[str, Any]]:
    """The last line may be cut short."""
    with explained(f"cannot read {folder / LOG}", OSError, ValueError):
        lines = (folder / LOG).read_text().splitlines(keepends=True) if (folder / LOG).exists() else []
        return [json.loads(line) for line in lines if line.endswith("}\n")]


@contextmanager
def open_log(
    folder: Path, record: dict[str, Any], step: int, log_to: tuple[str, ...]
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives the function that adds a line. Steps past the given one are about to be logged again."""
    write_text(
        folder / LOG, "".join(json.dumps(line) + "\n" for line in read_log(folder) if line["step"] <= step)
    )
    with ExitStack() as stack:
        trackers = [stack.enter_context(TRACKERS[name](folder, record, step)) for name in log_to]

        def append(line: dict[str, Any]) -> None:
            with explained(f"cannot write {folder / LOG}", OSError), (folder / LOG).open("a") as log:
                log.write(json.dumps(line) + "\n")
            for track in trackers:
                track(line, line["step"])

        yield append


def write_density(folder: Path, times_fired: np.ndarray, tokens: int) -> None:
    logarithms = np.log10(times_fired[times_fired > 0] / tokens).clip(DENSITY_EDGES[0])
    counts = np.histogram(logarithms, DENSITY_EDGES)[0].tolist()
    content = {
        "tokens": tokens,
        "never": int((times_fired == 0).sum()),
        "edges": DENSITY_EDGES.round(1).tolist(),
        "counts": counts,
    }
    write_json(folder / DENSITY, stamped(content))
