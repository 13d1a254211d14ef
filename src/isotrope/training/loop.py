"""Several runs fed by one stream of batches."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial, reduce
from operator import add

import torch
from torch import Tensor

from isotrope.activations.batches import Batches, Cursor
from isotrope.devices import model_dtype
from isotrope.errors import InputError
from isotrope.formats import load
from isotrope.kernels import PortableKernels
from isotrope.progress import Progress, note
from isotrope.training.checkpoint import load_checkpoint
from isotrope.training.end_to_end import EndToEnd
from isotrope.training.initialisation import initialise
from isotrope.training.interrupts import Interrupts
from isotrope.training.presets import check_whitener_sample
from isotrope.training.run import Diverged, Run
from isotrope.training.space import Rewhiten, Whiten, WhitenedSpace
from isotrope.training.trainer import STEPS_AHEAD, Trainer
from isotrope.training.warm_start import start_from
from isotrope.whitening import Moments
from isotrope.world import world

Whitening = Callable[[Tensor], Tensor]


def train_together(
    runs: Sequence[Run], batches: Batches, kernels: dict[str, PortableKernels], closing: EndToEnd | None
) -> list[Diverged]:
    """Train and save each run. One that diverges stops alone. `kernels` are by name."""
    config, batch = runs[0].config, batches.batch_size
    with ExitStack() as stack:
        fresh = _fresh_trainers([run for run in runs if not run.has_checkpoint()], batches, kernels)
        for run in runs:
            stack.enter_context(run.folder.claimed())
        # Another command may have trained one in the meantime.
        if not (live := [run for run in runs if not run.folder.record.get("trained")]):
            return []
        for run in live:
            if run in fresh:
                place = fresh.pop(run), batches.first
            else:
                place = load_checkpoint(
                    run.checkpoint_folder, run.recipe, run.source.layout, kernels[run.kernels["name"]]
                )
            stack.enter_context(run.running(*place))
            # The run alone holds its trainer, so that finishing frees it.
            del place
        first = min(live, key=lambda run: run.trainer.steps_done)
        start, failures, interrupts = first.trainer.steps_done, list[Diverged](), Interrupts(world())
        if start:
            note(f"Resuming after {start * batch:,} tokens.", config.quiet)

        def each_live(action: Callable[[Run], None]) -> None:
            for run in list(live):
                try:
                    action(run)
                except Diverged as failure:
                    failures.append(failure)
                    live.remove(run)

        stack.enter_context(interrupts.caught())
        title = "train" if len(runs) == 1 else f"train {len(runs)} SAEs"
        try:
            with Progress(
                title, batches.steps * batch, config.quiet, min(start, batches.steps) * batch
            ) as progress:
                batches.on_fill = partial(_refilling, progress, interrupts)
                whiten_for = _whitening(live, batches)
                for step, x in enumerate(batches.read_as_kept(first.cursor, start), start):
                    with interrupts.held():
                        each_live(_stepper(x, step, batches.start or batches.first, whiten_for))
                    if not live:
                        break
                    if x.is_cpu or step % STEPS_AHEAD == 0:
                        interrupts.agree()
                    progress.show((step + 1) * batch, _details(live[0].figures))
            if closing:
                each_live(partial(_close, closing, interrupts))
        except (KeyboardInterrupt, InputError):
            with interrupts.held():
                each_live(Run.checkpoint)
            raise
        if live and batches.end.step < batches.steps:
            note(f"The activations ended early, after {batches.end.step * batch:,} tokens.")
        with interrupts.held():
            each_live(lambda run: run.finish(batches.end_in_source, batches.repeats))
        interrupts.agree()
        return failures


def _close(closing: EndToEnd, interrupts: Interrupts, run: Run) -> None:
    recipe, trainer = run.recipe, run.trainer
    if not recipe.closing_steps:
        return
    # This phase needs far more memory than the one before, whose work should not be at stake.
    with interrupts.held():
        run.checkpoint()
    total, done = (
        (steps - recipe.steps) * recipe.batch_size for steps in (recipe.all_steps, trainer.steps_done)
    )
    run.closing_text = closing.contexts
    with Progress("close", total, run.config.quiet, done) as progress:
        for z, downstream in closing.steps(trainer, run.config.closing_loss):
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
        if run.trainer.steps_done == step:
            run.step(whitened(whiten_for[run]), cursor)

    return advance


def _details(figures: dict[str, float]) -> str:
    pattern = "L0 {l0:.0f}  explained {explained_variance:.3f}  dead {dead_share:.1%}"
    return pattern.format(**figures) if figures else ""


def _fresh_trainers(
    runs: Sequence[Run], batches: Batches, kernels: dict[str, PortableKernels]
) -> dict[Run, Trainer]:
    """Fit the whiteners on the stream's first tokens, and initialise. Nothing is written yet."""

    layout = batches.source.layout

    @cache
    def moments(tokens: int) -> Moments:
        with _filling(batches, runs[0].config.quiet):
            start = batches.first
            sample = itertools.islice(batches.read(start, start.step), -(-tokens // batches.batch_size))
            first = next(sample, torch.empty(0))
            filled = (batches.end.step - start.step) * batches.batch_size
            distinct = filled if filled < batches.window_rows else batches.end.distinct or tokens
            distinct = min(distinct, batches.repeats.rows) if batches.repeats else distinct
            check_whitener_sample(distinct, max(layout.d_in, layout.d_out))
            # Each process takes a share of the rows.
            own = Moments.of(x[world().share(len(x))] for x in itertools.chain([first], sample))
            return reduce(add, world().gather(own.cpu()))

    spaces: dict[tuple[object, ...], WhitenedSpace] = {}
    trainers = {}
    for run in runs:
        recipe, sae = run.recipe, load(run.starting_sae) if run.starting_sae else None
        kept = sae.whiteners if sae and run.extends and recipe.whiten else None
        key = recipe.whitening, recipe.whitener_tokens, run if kept else None
        if key not in spaces:
            sample = moments(recipe.whitener_tokens), next(batches.first_window())
            # Eigenvectors may differ in sign from one machine to the next.
            spaces[key] = world().by_leader(
                partial(WhitenedSpace.fit, recipe.whitening, layout, *sample, kept)
            )
        trainers[run] = Trainer(recipe, spaces[key], kernels[run.kernels["name"]])
        if sae:
            start_from(trainers[run], sae, run.extends and run.extends["state"])
        else:
            initialise(trainers[run], batches.first_window())
    return trainers


@contextmanager
def _filling(batches: Batches, quiet: bool) -> Iterator[None]:
    with Progress("fill the shuffle buffer", batches.window_rows, quiet) as progress:
        batches.on_fill = lambda filled, _wanted: progress.show(filled)
        yield
    batches.on_fill = lambda _filled, _wanted: None
