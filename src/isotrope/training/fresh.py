"""Trainers at their first step: whiteners fitted on the first tokens, and weights initialised."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial, reduce
from operator import add

from torch import Tensor

from isotrope.activations.batches import Batches, in_turns
from isotrope.activations.coding import raw
from isotrope.formats import load
from isotrope.kernels import PortableKernels
from isotrope.layout import Span
from isotrope.progress import Progress
from isotrope.training.initialisation import initialise
from isotrope.training.presets import check_whitener_sample
from isotrope.training.run import Run
from isotrope.training.space import WhitenedSpace, span_moments
from isotrope.training.trainer import Trainer
from isotrope.training.warm_start import start_from
from isotrope.whitening import Moments
from isotrope.world import world


def fresh_trainers(runs: Mapping[Run, Batches], kernels: dict[str, PortableKernels]) -> dict[Run, Trainer]:
    """Nothing is written yet."""

    @cache
    def moments(tokens: int) -> dict[Batches, dict[Span, Moments]]:
        alike = [run for run in runs if run.recipe.whitener_tokens == tokens]
        with _filling(streams := list(dict.fromkeys(runs[run] for run in alike)), alike[0].config.quiet):
            return _first_moments(streams, tokens)

    spaces: dict[tuple[object, ...], WhitenedSpace] = {}
    trainers = {}
    for run, batches in runs.items():
        recipe, sae = run.recipe, load(run.starting_sae) if run.starting_sae else None
        kept = sae.whiteners if sae and run.extends and recipe.whiten else None
        key = batches, recipe.whitening, recipe.whitener_tokens, run if kept else None
        if key not in spaces:
            sample = moments(recipe.whitener_tokens)[batches], next(batches.first_window())
            # Eigenvectors may differ in sign from one machine to the next.
            spaces[key] = world().by_leader(
                partial(WhitenedSpace.fit, recipe.whitening, batches.source.layout, *sample, kept)
            )
        trainers[run] = Trainer(recipe, spaces[key], kernels[run.kernels["name"]])
        if sae:
            start_from(trainers[run], sae, run.extends and run.extends["state"])
        else:
            initialise(trainers[run], batches.first_window())
    return trainers


def _first_moments(streams: list[Batches], tokens: int) -> dict[Batches, dict[Span, Moments]]:
    """Each stream is left holding its first window."""

    def first_steps(count: int) -> Iterator[tuple[Batches, Tensor]]:
        return in_turns({each: each.read_as_kept(each.first, 0, each.first.step + count) for each in streams})

    sums: dict[Batches, dict[Span, Moments]] = {each: {} for each in streams}
    for batches, x in first_steps(-(-tokens // streams[0].batch_size)):
        # Each process takes a share of the rows.
        rows = raw(x[world().share(len(x))], batches.whitener)
        for span, part in span_moments(batches.source.layout, [rows]).items():
            sums[batches][span] = sums[batches][span] + part if span in sums[batches] else part
    for batches in streams:
        check_whitener_sample(_distinct_rows(batches, tokens), batches.source.layout.widest_span)
    list(first_steps(0))
    return {
        batches: {span: reduce(add, world().gather(part.cpu())) for span, part in own.items()}
        for batches, own in sums.items()
    }


def _distinct_rows(batches: Batches, tokens: int) -> int:
    """Among the first, which have just been read."""
    filled = (batches.end.step - batches.first.step) * batches.batch_size
    distinct = filled if filled < batches.window_rows else batches.end.distinct or tokens
    return min(distinct, batches.repeats.rows) if batches.repeats else distinct


@contextmanager
def _filling(streams: list[Batches], quiet: bool) -> Iterator[None]:
    with Progress("fill the shuffle buffer", streams[0].window_rows, quiet) as progress:
        streams[0].on_fill = lambda filled, _wanted: progress.show(filled)
        yield
    streams[0].on_fill = lambda _filled, _wanted: None
