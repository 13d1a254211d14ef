"""`isotrope train`: from a model or from activations to a scored SAE on disk."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from isotrope.activations.batches import WINDOW_BYTES, Batches
from isotrope.activations.exclusion import TokenCounts
from isotrope.activations.from_iterables import IterableSource
from isotrope.activations.source import Source
from isotrope.activations.store import Store
from isotrope.commands.supply import Supply, closing_for, is_paths
from isotrope.config import INCIDENTAL, MODEL_ONLY, SaeOptions, TrainConfig
from isotrope.devices import fast_dtype, use_device
from isotrope.errors import InputError
from isotrope.evaluation.held_out import held_out_scores
from isotrope.formats import load
from isotrope.formats.saelens import WEIGHTS
from isotrope.jobs import JobFolder
from isotrope.kernels import PortableKernels, kernels_for
from isotrope.progress import note
from isotrope.resources import check_disk, check_memory, memory_of
from isotrope.sae import SAE
from isotrope.storage import digest, entries_of
from isotrope.training.loop import train_together
from isotrope.training.recipe import make_recipe
from isotrope.training.run import RECORD, Diverged, Run
from isotrope.training.trackers import check_installed
from isotrope.training.trainer import memory_needed
from isotrope.training.warm_start import inherited, with_options_of_init
from isotrope.world import world

# The rest is left for the model and the shuffle buffer.
MEMORY_SHARE = 0.6
# Shares past which the summary says that L0 missed its target, or that many tokens were left out.
L0_TOLERANCE, MOST_LEFT_OUT = 0.15, 0.05
_PER_SAE = {"seed", "snapshots", *SaeOptions.model_fields} - {"batch_size", "tokens", "recipe"}


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    scores: dict[str, Any]  # on held-out activations
    tokens: dict[str, Any]  # how many were trained on, read and left out
    caveats: list[str]  # what a reader of the scores should know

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
        return "\n".join(
            [
                f"Saved in {self.folder}. On {scores['held_out_tokens']:,} held-out tokens:",
                f"  explained variance  {scores['explained_variance']:.4f}",
                f"  L0                  {scores['l0']:.1f}",
                f"  dead share          {scores['dead_share']:.2%}",
                f"  CE loss score       {ce_text}",
                f"Trained on {self.tokens['trained_on']:,} tokens"
                + (f", in {passes} passes over the data." if passes > 1 else "."),
                f"The data gave {TokenCounts(**self.tokens['read'])}.",
                *self.caveats,
            ]
        )


def train(config: TrainConfig | None = None, /, **options: Any) -> TrainResult:
    """Train an SAE, or continue an interrupted run. The options are those of `TrainConfig`.

    `activations` may also be an [n, d] tensor or array, or an iterable of batches.
    """
    return train_many([config or {}], **options)[0]


def train_many(variants: Iterable[TrainConfig | dict[str, Any]], /, **shared: Any) -> list[TrainResult]:
    """Train several SAEs. Those with the same data, data seed, batch size and length share one pass."""
    given = shared.get("activations")
    given = None if is_paths(given) else shared.pop("activations", None)
    # A dict holds what differs from the shared options. A config is whole, and they change it.
    configs = [
        TrainConfig.continued(shared, each) if isinstance(each, dict) else TrainConfig.continued(each, shared)
        for each in variants
    ]
    if given is not None:
        # They take the place of any files that a folder has recorded.
        configs = [TrainConfig.of(each, {"activations": ()}) for each in configs]
    return train_configs(configs, given)


def train_configs(
    configs: Sequence[TrainConfig], given: Any = None, with_model: bool = True
) -> list[TrainResult]:
    """`given` is activations from Python. Without the model, the closing scores have no CE loss score."""
    if len({config.out.resolve() for config in configs}) < len(configs):
        raise InputError("each SAE needs an --out of its own")

    supplies: dict[str, Supply] = {}
    groups: dict[Supply, list[tuple[TrainConfig, JobFolder]]] = {}
    folders = []
    for config in configs:
        if config.init and not (config.out / RECORD).exists():
            config = with_options_of_init(config, from_python=given is not None)
        stream = config.as_json(exclude=INCIDENTAL | _PER_SAE) | {"data_seed": config.order_seed}
        if (key := digest([stream, config.device])) not in supplies:
            if supplies and isinstance(given, Iterator):
                raise InputError(
                    "an iterator is read once, so its SAEs must share seed, batch size and tokens"
                )
            supplies[key] = Supply(config, given)
        supply = supplies[key]
        settings = config.as_json(exclude=INCIDENTAL) | stream | supply.identity(config.out)
        if not supply.reads_text:
            settings = {name: value for name, value in settings.items() if name not in MODEL_ONLY}
        if config.init:
            settings["init"] = {"content": load(config.init).checksum()}
        check_installed(config.log_to)
        folders.append(JobFolder(config.out, RECORD, settings, config.defaults()))
        folders[-1].require(WEIGHTS, "cfg.json")
        if not folders[-1].finished:
            groups.setdefault(supply, []).append((config, folders[-1]))

    failures = [
        failure
        for supply, jobs in groups.items()
        for failure in _train_group(supply.open(), jobs, with_model)
    ]
    if failures:
        raise Diverged({folder: why for failure in failures for folder, why in failure.reasons.items()})
    return list(map(_result, folders))


def _result(folder: JobFolder) -> TrainResult:
    with entries_of(folder.record_path):
        record = folder.record
        return TrainResult(folder.path, record["scores"], record["tokens"], record.get("caveats", []))


def _train_group(
    source: Source, jobs: Sequence[tuple[TrainConfig, JobFolder]], with_model: bool
) -> list[Diverged]:
    config, ranks, inputs = jobs[0][0], world(), source.exclusion.input_columns
    device = use_device(config.device)
    # Runs on one back end share its scratch memory.
    kernels: dict[str, PortableKernels] = {
        each.kernels: kernels_for(device, fast_dtype(device, config.precision), each.kernels)
        for each, _ in jobs
    }
    sample = cache(lambda: source.held_out()[:2048])
    jobs = [
        (inherited(each, load(each.init), sample(), inputs) if each.init else each, folder)
        for each, folder in jobs
    ]
    runs = [
        Run(each, folder, make_recipe(each, source.d, source.size, inputs), source) for each, folder in jobs
    ]
    untrained = [run for run in runs if not run.folder.record.get("trained")]
    budget = MEMORY_SHARE * ranks.size * min(ranks.gather(memory_of(device)))
    passes = list(_as_memory_allows(untrained, budget))
    for together in passes:
        ranks.each(partial(_check_room, together, device, ranks.size))
    closing = closing_for(source, config) if any(run.recipe.closing_steps for run in untrained) else None

    failures = []
    for together in passes:
        # An iterable cannot go back, so the whitener's sample has to fit in the first window.
        least = max(run.recipe.whitener_tokens for run in runs) if isinstance(source, IterableSource) else 1
        steps, seed = runs[0].recipe.steps, config.order_seed
        failures += train_together(
            together, Batches(source, config.batch_size, steps, seed, device, least), kernels, closing
        )
        gc.collect()
    del kernels, closing

    if trained := [run for run in runs if run.folder.record.get("trained")]:
        note("Scoring on held-out activations.", config.quiet)
        # An SAE that was split because no one GPU could train it may not fit on one either.
        fits = 8 * source.d * max(run.recipe.width for run in trained) < MEMORY_SHARE * memory_of(device)
        folders, place = [run.config.out for run in trained], device if fits else torch.device("cpu")
        scored = ranks.by_leader(lambda: list(held_out_scores(folders, source, place, with_model)))
        for run, (scores, caveats) in zip(trained, scored, strict=True):
            tokens = run.folder.record["tokens"]
            if isinstance(source, Store):
                tokens["read"] = asdict(source.counts)
            caveats += _caveats(run, scores["l0"], TokenCounts(**tokens["read"]))
            with run.folder.claimed():
                run.folder.update(scores=scores, tokens=tokens, caveats=caveats, finished=True)
    return failures


def _caveats(run: Run, l0: float, read: TokenCounts) -> Iterator[str]:
    if (target := run.recipe.l0) and run.recipe.arch != "topk" and abs(l0 - target) > L0_TOLERANCE * target:
        yield f"L0 missed its target: it is {l0:.1f}, not {target:g}. Train for longer, or at a higher --lr."
    if read.high_norm > MOST_LEFT_OUT * read.kept:
        share = read.high_norm / (read.high_norm + read.kept)
        yield f"{share:.0%} of tokens were left out for their norm. To keep them, raise --max-norm-ratio."


def _check_room(runs: Sequence[Run], device: torch.device, processes: int) -> None:
    widths, d = [run.recipe.width for run in runs], (runs[0].recipe.d_in + runs[0].recipe.d_out) // 2
    check_memory(device, sum(memory_needed(run.recipe, processes) for run in runs) + WINDOW_BYTES)
    # At the end, the leader holds both folded matrices and a copy of one.
    check_memory(torch.device("cpu"), 12 * d * max(widths), shared=False)
    # A checkpoint holds both matrices with their moments, and for a moment there are two of one run's.
    saved = sum(part.stat().st_size for run in runs for part in run.checkpoint_folder.glob("*.safetensors"))
    check_disk(runs[0].config.out, 24 * d * (sum(widths) + max(widths)) - saved)


def _as_memory_allows(runs: Sequence[Run], budget: float) -> Iterator[list[Run]]:
    together: list[Run] = []
    for run in runs:
        if together and sum(memory_needed(each.recipe) for each in (*together, run)) > budget:
            yield together
            together = []
        together.append(run)
    if together:
        yield together
