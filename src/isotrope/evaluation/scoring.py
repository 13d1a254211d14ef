"""All metrics for a group of SAEs on one bench."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from isotrope.evaluation.bench import Bench
from isotrope.evaluation.intervals import Draws, Estimate, estimates, mean_of
from isotrope.evaluation.model_loss import model_loss
from isotrope.evaluation.pooling import Latents, pool_latents
from isotrope.evaluation.prepared import PreparedTask
from isotrope.evaluation.reconstruction import reconstruction
from isotrope.evaluation.references import Basis, untrained
from isotrope.evaluation.scr import scr
from isotrope.evaluation.sparse_probing import sparse_probing
from isotrope.evaluation.tasks import Task
from isotrope.evaluation.tpp import tpp
from isotrope.progress import note
from isotrope.sae import SAE
from isotrope.whitening import Moments, Whitener

PROBE_METRICS = "sparse_probing", "scr", "tpp"


@dataclass
class Scores:
    """One SAE's figures, under SAEBench's keys."""

    name: str
    about: dict[str, Any]
    metrics: dict[str, Estimate] = field(default_factory=dict)
    tasks: dict[str, dict[str, Estimate]] = field(default_factory=dict)  # the same for each task and SCR pair
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason
    notes: list[str] = field(default_factory=list)

    def __getitem__(self, key: str) -> float:
        return self.metrics[key]["value"]


def describe(sae: SAE) -> dict[str, Any]:
    return {"architecture": sae.architecture, "width": sae.width}


def score(bench: Bench, saes: Sequence[tuple[str, SAE | Basis]], tasks: Sequence[Task]) -> Iterator[Scores]:
    config = bench.config
    trained = [sae for _, sae in saes if isinstance(sae, SAE)] if "core" in config.metrics else []
    about = bench.describe(with_core="core" in config.metrics)
    losses: Iterator[dict[str, Draws]] = iter(())
    if trained:
        note("Splicing SAEs into the model.", config.quiet)
        batches = bench.core_batches(config.ce_tokens)
        losses = iter(model_loss(trained, bench.tap, bench.exclusion, batches, config.seed))
    for name, sae in saes:
        note(f"Scoring {name}.", config.quiet)
        scores = Scores(
            name,
            about | (describe(sae) if isinstance(sae, SAE) else {}),
        )
        if "core" in config.metrics and isinstance(sae, SAE):
            core = reconstruction(sae, bench.core_rows(), np.random.default_rng([config.seed, 0]))
            scores.metrics |= estimates(next(losses) | core)
            scores.notes += bench.notes(sae)
        elif "core" in config.metrics:
            scores.skipped[f"core on {name}"] = "a change of basis loses nothing"
        if "recovery" in config.metrics and config.changed("metrics"):
            scores.skipped["recovery"] = "only synthetic data has known features"
        _add_probe_metrics(scores, bench, sae, tasks)
        yield scores


def _add_probe_metrics(scores: Scores, bench: Bench, sae: SAE | Basis, tasks: Sequence[Task]) -> None:
    wanted = set(bench.config.metrics)
    collected: dict[str, list[Draws]] = {}
    for task in map(bench.as_read, tasks):
        scores.skipped |= {
            f"{what} on {task.name}": why
            for what, why in task.skipped.items()
            if what in wanted | {"classes", "rows"}
        }
        if not task.metrics & wanted:
            continue
        prepared = bench.prepared(task)
        latents = (
            pool_latents(sae, bench.shards(task), bench.exclusion)
            if isinstance(sae, SAE)
            else sae.pooled(prepared.residual)
        )
        for part, figures in task_figures(prepared, latents, task.metrics & wanted):
            if isinstance(figures, str):
                scores.skipped[f"scr on {part}"] = figures
                continue
            scores.tasks.setdefault(part, {}).update(estimates(figures))
            for key, draws in figures.items():
                collected.setdefault(key, []).append(draws)
    scores.metrics |= estimates({key: mean_of(draws) for key, draws in collected.items()})


def task_figures(
    prepared: PreparedTask, latents: Latents, metrics: set[str]
) -> Iterator[tuple[str, dict[str, Draws] | str]]:
    task = prepared.task
    if "sparse_probing" in metrics:
        yield task.name, sparse_probing(prepared, latents)
    if "tpp" in metrics:
        yield task.name, tpp(prepared, latents)
    if "scr" in metrics:
        for pair, probes in zip(task.pairs, prepared.pair_probes, strict=True):
            yield (
                task.name if pair.name in task.name else f"{task.name}: {pair.name}",
                scr(prepared, latents, probes),
            )


def references(bench: Bench, like: SAE) -> list[tuple[str, SAE | Basis]]:
    """The untrained SAE has the width and the L0 of `like`."""

    def rows() -> Iterator[Tensor]:
        return (x for x, _ in bench.core_rows()) if "core" in bench.config.metrics else bench.sample_rows()

    pca = Whitener.pca(Moments.of(like.sides(each)[1] for each in rows()), strength=0)
    x, d = like.sides(next(rows()))[0], like.d_out
    k = max(round(int(like.encode(x, sparse=True).values.count_nonzero()) / len(x)), 1)
    bases: list[tuple[str, SAE | Basis]] = [
        ("raw residual", Basis(np.eye(d, dtype=np.float32), np.zeros(d, np.float32))),
        ("PCA", Basis(pca.basis.float().numpy(), pca.mean.float().numpy())),
    ]
    return [*bases, ("random SAE", untrained(like, k, pca.mean, bench.config.seed))]
