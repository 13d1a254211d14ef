"""All metrics for a group of SAEs on one hooked model. Each activation is read once for the group."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from isotrope.activations.exclusion import TokenCounts
from isotrope.evaluation.context import EvalContext
from isotrope.evaluation.intervals import Draws, Estimate, estimates, mean_of
from isotrope.evaluation.metrics import TASK_METRICS, of_tokens
from isotrope.evaluation.model_loss import model_loss
from isotrope.evaluation.reconstruction import TokenFigures
from isotrope.evaluation.references import Basis, untrained
from isotrope.evaluation.target import sample_contexts
from isotrope.evaluation.tasks import Task
from isotrope.progress import note
from isotrope.sae import SAE
from isotrope.sae.normalisation import SCALING
from isotrope.whitening import Moments, Whitener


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


def describe(sae: SAE | Basis) -> dict[str, Any]:
    return {"architecture": sae.architecture, "width": sae.width} if isinstance(sae, SAE) else {}


def score(context: EvalContext, named: dict[str, SAE | Basis], tasks: Sequence[Task]) -> list[Scores]:
    config = context.config
    about = context.describe(with_text=bool(of_tokens(config.metrics))) | {
        "core_tokens": asdict(TokenCounts())
    }
    scored = [(Scores(name, about | describe(sae)), sae) for name, sae in named.items()]
    if of_tokens(config.metrics):
        _add_token_metrics(context, [(scores, sae) for scores, sae in scored if isinstance(sae, SAE)])
    for scores, sae in scored:
        if "core" in config.metrics and isinstance(sae, Basis):
            scores.skipped[f"core on {scores.name}"] = "a change of basis loses nothing"
        if "recovery" in config.metrics and config.changed("metrics"):
            scores.skipped["recovery"] = "only synthetic data has known features"
    _add_task_metrics(context, scored, map(context.as_read, tasks))
    return [scores for scores, _ in scored]


def _add_token_metrics(context: EvalContext, scored: list[tuple[Scores, SAE]]) -> None:
    config, saes = context.config, [sae for _, sae in scored]
    losses: list[dict[str, Draws]] = [{}] * len(saes)
    if "core" in config.metrics:
        note("Splicing SAEs into the model.", config.quiet)
        losses = model_loss(saes, context.hooked, context.core_batches(config.ce_tokens), config.seed)
    note("Scoring on the text.", config.quiet)
    figures, counts = [TokenFigures(sae, config.metrics) for sae in saes], TokenCounts()
    for tokens, x, documents in context.core_batches():
        kept, in_batch = context.hooked.kept(x, tokens)
        rows, counts = x[kept], counts + in_batch
        for each in figures:
            each.add(rows, documents[kept])
    for (scores, sae), own, loss in zip(scored, figures, losses, strict=True):
        scores.metrics |= estimates(own.draws(np.random.default_rng([config.seed, 0])) | loss)
        scores.about["core_tokens"] = asdict(counts)
        scores.notes += context.notes(sae)


def _add_task_metrics(
    context: EvalContext, scored: list[tuple[Scores, SAE | Basis]], tasks: Iterable[Task]
) -> None:
    wanted = set(context.config.metrics)
    collected: dict[str, dict[str, list[Draws]]] = {scores.name: {} for scores, _ in scored}
    for task in tasks:
        skipped = {
            what: why for what, why in task.skipped.items() if what in wanted or what not in TASK_METRICS
        }
        for scores, _ in scored:
            scores.skipped |= {f"{what} on {task.name}": why for what, why in skipped.items()}
        if not (metrics := [name for name in TASK_METRICS if name in task.metrics & wanted]):
            continue
        note(f"Scoring on {task.name}.", context.config.quiet)
        prepared, pooled = context.pooled(task, [sae for _, sae in scored if isinstance(sae, SAE)])
        for scores, sae in scored:
            latents = pooled.pop(0) if isinstance(sae, SAE) else sae.pooled(prepared.residual)
            for name in metrics:
                if name in ("scr", "tpp") and isinstance(sae, SAE) and sae.normalisation in SCALING:
                    scores.skipped[f"{name} on {scores.name}"] = (
                        "what a latent adds varies with each token's scale"
                    )
                    continue
                for part, figures in TASK_METRICS[name](prepared, latents):
                    if isinstance(figures, str):
                        scores.skipped[f"{name} on {part}"] = figures
                        continue
                    scores.tasks.setdefault(part, {}).update(estimates(figures))
                    for key, draws in figures.items():
                        collected[scores.name].setdefault(key, []).append(draws)
    for scores, _ in scored:
        scores.metrics |= estimates({key: mean_of(draws) for key, draws in collected[scores.name].items()})


def references(context: EvalContext, like: SAE) -> dict[str, SAE | Basis]:
    """The untrained SAE has the width and the L0 of `like`."""
    hooked, d = context.hooked, like.d_out

    def rows() -> Iterator[Tensor]:
        if of_tokens(context.config.metrics):
            batches = ((tokens, x) for tokens, x, _ in context.core_batches())
        else:
            batches = ((tokens, hooked.read(tokens)) for tokens in sample_contexts(hooked.files).split(16))
        return (x[hooked.kept(x, tokens)[0]] for tokens, x in batches)

    pca = Whitener.pca(Moments.of(map(like.layout.targets, rows())), strength=0)
    x = like.layout.inputs(next(rows()))
    k = max(round(int(like.encode(x, sparse=True).values.count_nonzero()) / len(x)), 1)
    return {
        "raw residual": Basis(np.eye(d, dtype=np.float32), np.zeros(d, np.float32)),
        "PCA": Basis(pca.basis.float().numpy(), pca.mean.float().numpy()),
        "random SAE": untrained(like, k, pca.mean, context.config.seed),
    }
