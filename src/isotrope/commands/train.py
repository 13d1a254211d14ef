"""`isotrope train`: from a model or from activations to a scored SAE on disk."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import torch

from isotrope.activations.batches import Batches, Cursor
from isotrope.activations.coding import Coding
from isotrope.activations.from_iterables import IterableSource
from isotrope.activations.from_model import ModelSource, share_passes
from isotrope.activations.model_and_data import with_layers_listed
from isotrope.activations.repeats import Repeats, Room, Rounds
from isotrope.activations.source import Source
from isotrope.activations.store import Store
from isotrope.architectures import architecture_for
from isotrope.commands.source_spec import SourceSpec, end_to_end_for, is_paths, open_together
from isotrope.config import INCIDENTAL, MODEL_ONLY, SaeOptions, TrainConfig
from isotrope.devices import fast_dtype, use_device
from isotrope.errors import InputError
from isotrope.evaluation.held_out import held_out_scores
from isotrope.formats import load
from isotrope.formats.saelens import WEIGHTS
from isotrope.jobs import JobFolder
from isotrope.kernels import kernels_for
from isotrope.progress import note
from isotrope.resources import collect_garbage, memory_of
from isotrope.storage import digest
from isotrope.tensor_files import read_tensors
from isotrope.training.extension import first_cursor, reopened
from isotrope.training.kernel_trial import choose_kernels
from isotrope.training.log import Callback
from isotrope.training.loop import Feed, train_together
from isotrope.training.presets import check_layout_options, make_recipe, passes_of
from isotrope.training.result import LayerResults, TrainResult, caveats_of, final_explained_variance
from isotrope.training.room import MEMORY_SHARE, as_memory_allows, check_room
from isotrope.training.run import RECORD, Diverged, Run
from isotrope.training.trackers import check_installed
from isotrope.training.trainer import memory_needed
from isotrope.training.warm_start import inherited, with_options_of_init
from isotrope.world import world

# Runs that differ only in these get the same batches.
_PER_SAE = {"seed", "snapshots", *SaeOptions.model_fields} - {
    "batch_size",
    "tokens",
    "passes",
    "recipe",
    "shuffle_tokens",
}


class _Pass(NamedTuple):
    """Sources that differ in their layer alone, and the unfinished runs on each. Both are by a key."""

    specs: dict[str, SourceSpec]
    jobs: dict[str, list[tuple[TrainConfig, JobFolder]]]


def train(
    config: TrainConfig | None = None, /, *, callbacks: Sequence[Callback] = (), **options: Any
) -> TrainResult:
    """Train an SAE, continue an interrupted run, or extend a finished one.

    With several layers, the result holds one for each: `result[8].sae`.
    `activations` may also be an [n, d] tensor or array, or an iterable of batches.
    Each of `callbacks` is called with every `LogLine`.
    """
    return train_many([config or {}], callbacks=callbacks, **options)[0]


def train_many(
    variants: Iterable[TrainConfig | dict[str, Any]], /, *, callbacks: Sequence[Callback] = (), **shared: Any
) -> list[TrainResult]:
    """Train several SAEs. Those with the same data, data seed, batch size and length share one pass."""
    given = None if is_paths(shared.get("activations")) else shared.pop("activations", None)
    # A dict holds what differs from the shared options. A config is whole, and they change it.
    configs = [
        TrainConfig.continued(shared, each) if isinstance(each, dict) else TrainConfig.continued(each, shared)
        for each in variants
    ]
    configs = list(map(with_layers_listed, configs))
    jobs = [config.per_layer() for config in configs]
    results = iter(train_configs(list(itertools.chain(*jobs)), given, callbacks=callbacks))
    return [
        LayerResults.of_each(config.out, {each.layer: next(results) for each in own})
        if config.is_per_layer
        else next(results)
        for config, own in zip(configs, jobs, strict=True)
    ]


def train_configs(
    configs: Sequence[TrainConfig],
    given: Any = None,
    with_model: bool = True,
    callbacks: Sequence[Callback] = (),
) -> list[TrainResult]:
    """`given` is activations from Python. Without the model, the closing scores have no CE loss score."""
    if len({config.out.resolve() for config in configs}) < len(configs):
        raise InputError("each SAE needs an --out of its own")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks should be a list of functions")
    folders, passes = list[JobFolder](), dict[str, _Pass]()
    for config in configs:
        check_layout_options(config, config.is_joint, config.cross_layer)
        init = load(config.init) if config.init else None
        if init and not (config.out / RECORD).exists():
            config = with_options_of_init(config, init, from_python=given is not None)
        if given is not None:
            # They take the place of any files that a folder has recorded.
            config = TrainConfig.of(config, {"activations": ()})
        stream = config.as_json(exclude=INCIDENTAL | _PER_SAE) | {"data_seed": config.order_seed}
        # A closing phase raises the default batch size.
        stream["closes"] = bool(config.closing_tokens and not config.batch_size)
        any_layer = stream if config.is_joint else stream | {"layer": None, "input_layer": None}
        specs, jobs = passes.setdefault(digest([any_layer, config.device]), _Pass({}, {}))
        if (key := digest(stream)) not in specs:
            if folders and isinstance(given, Iterator):
                raise InputError(
                    "an iterator is read once, so its SAEs must share seed, batch size and tokens"
                )
            specs[key] = SourceSpec(config, given)
        folders.append(folder := _folder(config, specs[key], init.checksum() if init else None))
        if not folder.finished:
            jobs.setdefault(key, []).append((config, folder))

    failures = []
    for specs, jobs in (each for each in passes.values() if each.jobs):
        # Finished layers are opened too, so that the precision is the one that they were given.
        sources = dict(zip(specs, open_together(list(specs.values())), strict=True))
        runs = [_run(*job, sources[key], callbacks) for key, own in jobs.items() for job in own]
        for together in _by_start([run for run in runs if not run.folder.record.get("trained")]):
            failures += _train(together)
        _score([run for run in runs if run.folder.record.get("trained")], with_model)
    if failures:
        raise Diverged({folder: why for failure in failures for folder, why in failure.reasons.items()})
    return list(map(TrainResult.of, folders))


def _by_source(runs: Iterable[Run]) -> dict[Source, list[Run]]:
    grouped: dict[Source, list[Run]] = {}
    for run in runs:
        grouped.setdefault(run.source, []).append(run)
    return grouped


def _by_start(runs: Sequence[Run]) -> Iterator[list[Run]]:
    """Groups in which the runs of a source start at one place in it. Extended runs may not."""
    layers = []
    for own in _by_source(runs).values():
        starts: dict[str, list[Run]] = {}
        for run in own:
            start = [(run.extends or {}).get(name) for name in ("step", "batch_size", "cursor")]
            starts.setdefault(digest(start), []).append(run)
        layers.append(starts.values())
    for groups in itertools.zip_longest(*layers, fillvalue=()):
        by_size: dict[int, list[Run]] = {}
        for run in itertools.chain(*groups):
            by_size.setdefault(run.recipe.batch_size, []).append(run)
        yield from by_size.values()


def _folder(config: TrainConfig, spec: SourceSpec, init_checksum: int | None) -> JobFolder:
    """All that can be checked before the source is opened."""
    settings = config.as_json(exclude=INCIDENTAL | set(() if spec.reads_text else MODEL_ONLY))
    settings |= {"data_seed": config.order_seed} | spec.identity(config.out)
    if config.init:
        settings["init"] = {"content": init_checksum}
    folder = JobFolder(config.out, RECORD, settings, config.defaults(), partial(reopened, config=config))
    if not config.init:
        architecture_for(config)
    check_installed(config.log_to)
    folder.require(WEIGHTS, "cfg.json")
    if folder.finished:
        read_tensors(config.out / WEIGHTS)  # for its checksums
    return folder


def _run(config: TrainConfig, folder: JobFolder, source: Source, callbacks: Sequence[Callback]) -> Run:
    if config.init:
        config = inherited(config, load(config.init), source.held_out()[:2048], source.layout)
    options, first_step = config, 0
    if start := folder.record.get("extends"):
        # The new length goes by --tokens, and must not change the size of a step.
        kept = {"batch_size": start["batch_size"], "passes": None}
        options, first_step = config.model_copy(update=kept), start["step"]
    recipe = make_recipe(options, source.layout, source.size, first_step, config.seed)
    return Run(config, folder, recipe, source, callbacks)


def _train(runs: Sequence[Run]) -> list[Diverged]:
    """Runs that read the same text or activations, in as few passes as memory allows."""
    config, ranks, failures = runs[0].config, world(), []
    device = use_device(config.device)
    dtype = fast_dtype(device, config.precision)
    groups = list(as_memory_allows(runs, min(ranks.gather(memory_of(device))), ranks.size))
    rooms = [ranks.each(partial(check_room, each, device, ranks.size))[ranks.rank] for each in groups]
    for run in runs:
        run.kernels = ranks.by_leader(partial(_kernels_of, run, device, dtype, ranks.size))
    # Runs on one back end share its scratch memory.
    names, exact = {run.kernels["name"] for run in runs}, config.precision == "float32"
    kernels = {name: kernels_for(device, dtype, name, exact) for name in names}
    of_source = _by_source(runs)
    for together, room in zip(groups, rooms, strict=True):
        with ExitStack() as stack:
            feeds = {source: _feed(of_source[source], device, room, stack) for source in _by_source(together)}
            share_passes(list(feeds))
            failures += train_together({run: feeds[run.source] for run in together}, kernels)
        windows = sum(4 * source.layout.columns * feed.batches.window_rows for source, feed in feeds.items())
        del feeds
        collect_garbage(windows + sum(memory_needed(run.recipe) for run in together))
    return failures


def _feed(runs: Sequence[Run], device: torch.device, room: Room, stack: ExitStack) -> Feed:
    """For all the runs of one source."""
    config, recipe, source = runs[0].config, runs[0].recipe, runs[0].source
    closes = any(run.recipe.closing_steps for run in runs)
    end_to_end = end_to_end_for(source, config, recipe.batch_size) if closes else None
    first = first_cursor(runs[0].extends, source, config, device) if runs[0].extends else Cursor()
    # An iterable cannot go back, so the whitener's sample has to fit in the first window.
    least = max(run.recipe.whitener_tokens for run in runs) if isinstance(source, IterableSource) else 1
    size, repeats = (recipe.batch_size, recipe.steps), stack.enter_context(_repeats(runs[0], first, room))
    batches = Batches(source, *size, config.order_seed, device, least, config.shuffle_tokens, first, repeats)
    return Feed(batches, end_to_end)


def _repeats(run: Run, first: Cursor, taken: Room) -> AbstractContextManager[Repeats | None]:
    """Stored activations are simply read again."""
    source, recipe = run.source, run.recipe
    tokens = (recipe.steps - recipe.first_step) * recipe.batch_size
    from_model = isinstance(source, ModelSource)
    if source.size or (passes := passes_of(run.config, tokens * source.layout.columns, from_model)) == 1:
        return nullcontext()
    coding = source.calibration.codings[0][0] if isinstance(source, ModelSource) else Coding(torch.float32)
    rounds = Rounds.of(tokens, passes, source, first.chunk)
    return Repeats(source, rounds, coding, run.config.out, from_model, taken)


def _kernels_of(run: Run, device: torch.device, dtype: torch.dtype, processes: int) -> dict[str, Any]:
    if run.config.kernels != "auto":
        return {"name": run.config.kernels, "reason": "it was asked for"}
    if device.type == "cuda":
        return choose_kernels(run.recipe, device, dtype, processes)
    return {
        "name": "numba" if device.type == "cpu" else "portable",
        "reason": f"it is {device.type}'s default",
    }


def _score(runs: Sequence[Run], with_model: bool) -> None:
    if not runs:
        return
    note("Scoring on held-out activations.", runs[0].config.quiet)
    device = use_device(runs[0].config.device)
    # An SAE that was split because no one GPU could train it may not fit on one either.
    if 8 * max(run.recipe.numbers for run in runs) > MEMORY_SHARE * memory_of(device):
        device = torch.device("cpu")
    folders = {source: [run.config.out for run in own] for source, own in _by_source(runs).items()}
    scored = world().by_leader(lambda: dict(held_out_scores(folders, device, with_model)))
    for run in runs:
        (scores, caveats), tokens = scored[run.config.out], run.folder.record["tokens"]
        if isinstance(run.source, Store):
            tokens["read"] = asdict(run.source.counts)
        scores["training_explained_variance"] = final_explained_variance(run.config.out, run.recipe)
        caveats += caveats_of(run.recipe, scores, tokens)
        with run.folder.claimed():
            run.folder.update(scores=scores, tokens=tokens, caveats=caveats, finished=True)
