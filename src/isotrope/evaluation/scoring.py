"""All metrics for a group of SAEs on one hooked model. Each activation is read once for the group."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from isotrope.activations.exclusion import TokenCounts
from isotrope.errors import cause_of
from isotrope.evaluation.absorption import absorption
from isotrope.evaluation.context import EvalContext
from isotrope.evaluation.intervals import Draws, Estimate, estimates, mean_of
from isotrope.evaluation.metrics import TASK_METRICS, of_tokens
from isotrope.evaluation.model_loss import model_loss
from isotrope.evaluation.pooling import unit_latents
from isotrope.evaluation.reconstruction import TokenFigures
from isotrope.evaluation.references import Basis, untrained
from isotrope.evaluation.sae_probes import sae_probes
from isotrope.evaluation.sae_probes_tasks import LastTokenTask
from isotrope.evaluation.target import sample_contexts
from isotrope.evaluation.tasks import EVERYTHING, Task
from isotrope.progress import note
from isotrope.sae import SAE
from isotrope.sae.normalisation import SCALING
from isotrope.text.pieces import key_of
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


def score(
    context: EvalContext,
    named: dict[str, SAE | Basis],
    tasks: Sequence[Task],
    on_core: Callable[[list[Scores]], None] | None = None,
) -> list[Scores]:
    """`on_core` gets the core figures before the tasks begin. Then a task that fails is only skipped."""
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
        if (layout := context.hooked.layout).is_joint and TASK_METRICS.keys() & {*config.metrics}:
            scores.skipped["the tasks"] = f"their probes read one layer, and this is {layout.kind}"
        elif context.vocabulary.reads != "text" and not tasks and TASK_METRICS.keys() & {*config.metrics}:
            scores.skipped["the tasks"] = f"give --tasks {context.vocabulary.reads} with labels"
        if "recovery" in config.metrics and config.changed("metrics"):
            scores.skipped["recovery"] = "only synthetic data has known features"
    on_core = on_core if of_tokens(config.metrics) else None
    if on_core and (tasks or "absorption" in config.metrics):
        on_core([scores for scores, sae in scored if isinstance(sae, SAE)])
    for scores, sae in scored if "absorption" in config.metrics else ():
        if isinstance(figures := _absorption(context, sae), str):
            scores.skipped[f"absorption on {scores.name}"] = figures
        else:
            scores.metrics |= estimates(figures)
    _add_task_metrics(context, scored, map(context.as_read, tasks), skips_failures=bool(on_core))
    return [scores for scores, _ in scored]


def _absorption(context: EvalContext, sae: SAE | Basis) -> dict[str, Draws] | str:
    if not isinstance(sae, SAE) or sae.normalisation:
        return "it needs latents that add up to the activation"
    if not context.word_prompts:
        return "it needs an SAE on one layer of a causal language model, with words in its vocabulary"
    return absorption(sae, context.first_letters, context.config.seed)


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
    context: EvalContext,
    scored: list[tuple[Scores, SAE | Basis]],
    tasks: Iterable[Task],
    skips_failures: bool,
) -> None:
    wanted = set(context.config.metrics)
    collected: dict[str, dict[str, list[Draws]]] = {scores.name: {} for scores, _ in scored}
    for task in tasks:
        skipped = {
            what: why for what, why in task.skipped.items() if what in wanted or what not in TASK_METRICS
        }
        try:
            found = list(_task_figures(context, scored, task))
        except Exception as error:
            if not skips_failures:
                raise
            found, skipped[EVERYTHING] = [], cause_of(error)
        for scores, _ in scored:
            scores.skipped |= {f"{what} on {task.name}": why for what, why in skipped.items()}
        for scores, metric, part, figures in found:
            if isinstance(figures, str):
                scores.skipped[f"{metric} on {part}"] = figures
                continue
            scores.tasks.setdefault(part, {}).update(estimates(figures))
            for key, draws in figures.items():
                collected[scores.name].setdefault(key, []).append(draws)
    for scores, _ in scored:
        scores.metrics |= estimates({key: mean_of(draws) for key, draws in collected[scores.name].items()})
        if scores.tasks and any(what.startswith(f"{EVERYTHING} on ") for what in scores.skipped):
            scores.notes.append(
                "The probe figures lack some tasks, and do not compare with those of a whole run."
            )


def _task_figures(
    context: EvalContext, scored: list[tuple[Scores, SAE | Basis]], task: Task
) -> Iterator[tuple[Scores, str, str, dict[str, Draws] | str]]:
    """For each SAE, metric and part of the task: its figures, or why it has none."""
    if not (metrics := [name for name in TASK_METRICS if name in task.metrics & {*context.config.metrics}]):
        return
    note(f"Scoring on {task.name}.", context.config.quiet)
    if isinstance(task, LastTokenTask):
        yield from _last_token_figures(context, scored, task)
        return
    prepared, pooled = context.pooled(task, [sae for _, sae in scored if isinstance(sae, SAE)])
    for scores, sae in scored:
        latents = pooled.pop(0) if isinstance(sae, SAE) else sae.pooled(prepared.residual)
        for name in metrics:
            if name in ("scr", "tpp") and isinstance(sae, SAE) and sae.normalisation in SCALING:
                yield scores, name, scores.name, "what a latent adds varies with each token's scale"
            else:
                yield from ((scores, name, *each) for each in TASK_METRICS[name](prepared, latents))


def _last_token_figures(
    context: EvalContext, scored: list[tuple[Scores, SAE | Basis]], task: LastTokenTask
) -> Iterator[tuple[Scores, str, str, dict[str, Draws]]]:
    (x, kept), layout = context.cache.last_tokens(context.texts_of(task), task.name), context.hooked.layout
    for scores, sae in scored:
        if isinstance(sae, SAE):
            latents = unit_latents(sae, layout.inputs(x))
        else:
            latents = sae.pooled(layout.targets(x).cpu().numpy()).pooled
        rng = np.random.default_rng([context.config.seed, key_of(task.name)])
        figures = sae_probes((latents * kept[:, None]).tocsr(), task.labels, task.training, rng)
        yield scores, "sparse_probing", task.name, figures


def references(context: EvalContext, like: SAE) -> dict[str, SAE | Basis]:
    """The untrained SAE has the width and the L0 of `like`."""
    hooked, d = context.hooked, like.d_out

    def rows() -> Iterator[Tensor]:
        if of_tokens(context.config.metrics):
            batches = ((tokens, x) for tokens, x, _ in context.core_batches())
        else:
            hooked.files.check_causal("--references without the core figures")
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
