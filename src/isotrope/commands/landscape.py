"""`isotrope landscape`: the paper's simulation, its two figures, and numbers for its claims."""

import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from isotrope.config import LandscapeConfig
from isotrope.jobs import JobFolder
from isotrope.progress import Progress
from isotrope.reports.landscape import draw
from isotrope.reports.text import aligned
from isotrope.simulation.claims import CLAIMS, STARTS, measure
from isotrope.simulation.landscape import Landscape, Mixture, random_dictionary, sparse_sources
from isotrope.storage import replacing


@dataclass(frozen=True)
class Claim:
    measure: str
    plain: list[float]  # quartiles over the dictionaries
    whitened: list[float]
    better: float  # the share of dictionaries on which whitening moves it the way that the paper claims
    worse: float


@dataclass(frozen=True)
class LandscapeResult:
    folder: Path
    seconds: float  # for the four landscapes
    claims: list[Claim]

    def __str__(self) -> str:
        rows = [["Median [quartiles]", "Not whitened", "Whitened", "Better", "Worse"]]
        for each in self.claims:
            sides = ("{1:.3g} [{0:.3g}, {2:.3g}]".format(*side) for side in (each.plain, each.whitened))
            rows.append([each.measure, *sides, f"{each.better:.0%}", f"{each.worse:.0%}"])
        closing = f"The four landscapes took {self.seconds:.2f} s. They and the figures are in {self.folder}."
        return f"{aligned(rows)}\n\n{closing}"


def landscape(config: LandscapeConfig | None = None, /, **options: Any) -> LandscapeResult:
    """Compute and draw the paper's landscapes."""
    config = LandscapeConfig.continued(config, options)
    folder = JobFolder(config.out, "landscape.json", config.as_json(exclude={"out", "quiet"}))
    folder.require("landscapes.npz", "figure-1.png", "figure-2.png")
    with folder.claimed():
        if not folder.finished:
            folder.update()
            _simulate(config, folder)
    return LandscapeResult(
        config.out, folder.record["seconds"], [Claim(**each) for each in folder.record["claims"]]
    )


def _simulate(config: LandscapeConfig, folder: JobFolder) -> None:
    rng, sources = np.random.default_rng(config.seed), sparse_sources(config.points)
    dictionaries = [random_dictionary(rng) for _ in range(config.dictionaries)]
    # The figures show the dictionary of median condition number: neither a kind one nor an extreme one.
    shown = dictionaries[np.argsort(np.linalg.cond(dictionaries))[len(dictionaries) // 2]]
    start = time.perf_counter()
    mixture = Mixture.of(sources, shown)
    plain, whitened = (Landscape.of(each, config.angles) for each in (mixture, mixture.whitened()))
    seconds = time.perf_counter() - start
    with replacing(config.out / "landscapes.npz") as partial, partial.open("wb") as file:
        np.savez(file, **vars(plain), **{f"{name}_whitened": each for name, each in vars(whitened).items()})
    draw(config.out / "figure-1.png", (plain, whitened), "sparsity", "recovery", "magma")
    draw(config.out / "figure-2.png", (plain, whitened), "recovery", "sparsity", "viridis")

    measured = []
    with Progress("measure", len(dictionaries), config.quiet, unit="dictionaries") as progress:
        for dictionary in dictionaries:
            mixture, starts = Mixture.of(sources, dictionary), rng.uniform(0, np.pi, (STARTS, 2))
            measured.append([measure(mixture, starts), measure(mixture.whitened(), starts)])
            progress.show(len(measured))
    claims = []
    for (name, raises), (before, after) in zip(CLAIMS.items(), np.transpose(measured), strict=True):
        gain = (after - before) * (1 if raises else -1)
        quartiles = (np.quantile(side, [0.25, 0.5, 0.75]).tolist() for side in (before, after))
        claims.append(
            Claim(
                name,
                next(quartiles),
                next(quartiles),
                float((gain > 1e-3).mean()),
                float((gain < -1e-3).mean()),
            )
        )
    folder.update(dictionary=shown.tolist(), seconds=seconds, claims=list(map(asdict, claims)), finished=True)
