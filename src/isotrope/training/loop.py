"""Several runs fed by one pass: a stream of batches, or one for each layer of a model."""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from isotrope.activations.batches import Batches, Cursor, in_turns
from isotrope.devices import model_dtype
from isotrope.errors import InputError
from isotrope.kernels import PortableKernels
from isotrope.progress import Progress, note
from isotrope.training.checkpoint import load_checkpoint
from isotrope.training.end_to_end import EndToEnd
from isotrope.training.fresh import fresh_trainers
from isotrope.training.interrupts import Interrupts
from isotrope.training.run import Diverged, Run
from isotrope.training.space import Rewhiten, Whiten, WhitenedSpace
from isotrope.training.trainer import STEPS_AHEAD
from isotrope.world import world

Whitening = Callable[[Tensor], Tensor]


class Feed(NamedTuple):
    """What the runs of one source share."""

    batches: Batches
    end_to_end: EndToEnd | None


def train_together(runs: Mapping[Run, Feed], kernels: dict[str, PortableKernels]) -> list[Diverged]:
    """Train and save each run. One that diverges stops alone. `kernels` are by name."""
    with ExitStack() as stack:
        if not (live := _running(runs, kernels, stack)):
            return []
        failures, interrupts = list[Diverged](), Interrupts(world())

        def each_live(action: Callable[[Run], None]) -> None:
            for run in list(live):
                try:
                    action(run)
                except Diverged as failure:
                    failures.append(failure)
                    del live[run]

        stack.enter_context(interrupts.caught())
        try:
            with closing(_steps(live, interrupts)) as steps:
                for advance in steps:
                    with interrupts.held():
                        each_live(advance)
            each_live(lambda run: _close(live[run].end_to_end, interrupts, run))
        except (KeyboardInterrupt, InputError):
            with interrupts.held():
                each_live(Run.checkpoint)
            raise
        for batches in dict.fromkeys(feed.batches for feed in live.values()):
            if batches.end.step < batches.steps:
                note(f"The activations ended early, after {batches.end.step * batches.batch_size:,} tokens.")
        with interrupts.held():
            each_live(lambda run: run.finish(live[run].batches.end_in_source, live[run].batches.repeats))
        interrupts.agree()
        return failures


def _running(
    runs: Mapping[Run, Feed], kernels: dict[str, PortableKernels], stack: ExitStack
) -> dict[Run, Feed]:
    """Each alone holds its trainer, so that finishing frees it."""
    fresh = fresh_trainers(
        {run: feed.batches for run, feed in runs.items() if not run.has_checkpoint()}, kernels
    )
    for run in runs:
        stack.enter_context(run.folder.claimed())
    # Another command may have trained one in the meantime.
    live = {run: feed for run, feed in runs.items() if not run.folder.record.get("trained")}
    for run, feed in live.items():
        if run in fresh:
            place = fresh.pop(run), feed.batches.first
        else:
            backend = kernels[run.kernels["name"]]
            place = load_checkpoint(run.checkpoint_folder, run.recipe, run.source.layout, backend)
        stack.enter_context(run.running(*place))
    return live


def _steps(live: Mapping[Run, Feed], interrupts: Interrupts) -> Generator[Callable[[Run], None], None, None]:
    """For each batch, what a run is to do with it. Runs leave `live` as they diverge."""
    fed: dict[Batches, list[Run]] = {}
    for run, feed in live.items():
        fed.setdefault(feed.batches, []).append(run)
    last = {batches: min(own, key=lambda run: run.trainer.steps_done) for batches, own in fed.items()}
    done = {batches: run.trainer.steps_done for batches, run in last.items()}
    whiten_for = {batches: _whitening(own, batches) for batches, own in fed.items()}
    first = next(iter(live))
    size, quiet = first.recipe.batch_size, first.config.quiet

    def reader(batches: Batches) -> Iterator[Tensor | None]:
        stream = batches.read_as_kept(last[batches].cursor, done[batches])
        return itertools.takewhile(lambda _: any(run in live for run in fed[batches]), stream)

    def tokens_done() -> int:
        return sum(min(step, batches.steps) for batches, step in done.items()) * size // len(done)

    if any(done.values()):
        note(f"Resuming after {min(done.values()) * size:,} tokens.", quiet)
    title = "train" if len(live) == 1 else f"train {len(live)} SAEs"
    with Progress(title, max(each.steps for each in fed) * size, quiet, tokens_done()) as progress:
        for batches in fed:
            batches.on_fill = partial(_refilling, progress, interrupts)
        for batches, x in in_turns({batches: reader(batches) for batches in fed}):
            yield _stepper(x, done[batches], batches.start or batches.first, whiten_for[batches])
            if x.is_cpu or done[batches] % STEPS_AHEAD == 0:
                interrupts.agree()
            done[batches] += 1
            progress.show(tokens_done(), _details(next(iter(live), first).figures))


def _close(end_to_end: EndToEnd | None, interrupts: Interrupts, run: Run) -> None:
    recipe, trainer = run.recipe, run.trainer
    if not end_to_end or not recipe.closing_steps:
        return
    # This phase needs far more memory than the one before, whose work should not be at stake.
    with interrupts.held():
        run.checkpoint()
    total, done = (
        (steps - recipe.steps) * recipe.batch_size for steps in (recipe.all_steps, trainer.steps_done)
    )
    run.closing_text = end_to_end.contexts
    with Progress("close", total, run.config.quiet, done) as progress:
        for z, downstream in end_to_end.steps(trainer, run.config.closing_loss):
            with interrupts.held():
                run.step(z, run.cursor, downstream)
            interrupts.agree()
            progress.show(done := done + recipe.batch_size, _details(run.figures))


def _refilling(progress: Progress, interrupts: Interrupts, filled: int, wanted: int) -> None:
    progress.remark(f"reading {filled / wanted:.0%}")
    interrupts.agree()


def _whitening(runs: Sequence[Run], batches: Batches) -> dict[Run, Whitening]:
    """Runs in the same space share one."""
    shared: dict[WhitenedSpace, Whitening] = {}
    for run in runs:
        if (space := run.trainer.space) not in shared:
            device, before = run.trainer.device, batches.whitener
            dtype = torch.float32 if run.config.precision == "float32" else model_dtype(device)
            shared[space] = Rewhiten(space, before, device, dtype) if before else Whiten(space, device, dtype)
    return {run: shared[run.trainer.space] for run in runs}


def _stepper(x: Tensor, step: int, cursor: Cursor, whiten_for: dict[Run, Whitening]) -> Callable[[Run], None]:
    whitened = cache(lambda whiten: whiten(x))

    def advance(run: Run) -> None:
        # A run that resumed from a later checkpoint waits for the others.
        if run in whiten_for and run.trainer.steps_done == step:
            run.step(whitened(whiten_for[run]), cursor)

    return advance


def _details(figures: dict[str, float]) -> str:
    pattern = "L0 {l0:.0f}  explained {explained_variance:.3f}  dead {dead_share:.1%}"
    return pattern.format(**figures) if figures else ""
