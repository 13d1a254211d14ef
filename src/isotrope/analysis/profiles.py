"""`isotrope.profile`: what latents fire on, and which output tokens they move."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from isotrope.activations.hook_points import ATTN_IN, HOOK_Z, MLP_IN
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.model_and_data import contexts_of, text_identity
from isotrope.activations.store import Store, store_in
from isotrope.analysis import passages
from isotrope.analysis.display import SHOWN_ROWS, Shown, shaded
from isotrope.analysis.observations import BINS_PER_OCTAVE, Examples, Observations, Wanted
from isotrope.analysis.opening import Loaded, name_of, open_with_model
from isotrope.analysis.relations import moved_tokens, nearest
from isotrope.analysis.spelling import Speller, speller_for
from isotrope.commands.given import Given
from isotrope.config import ProfileConfig
from isotrope.config.base import as_tuple
from isotrope.errors import InputError
from isotrope.evaluation.stored import check_origin
from isotrope.evaluation.target import check_layout
from isotrope.media.item import IMAGES, SOUNDS, Item
from isotrope.media.medium import Medium
from isotrope.progress import Progress
from isotrope.resources import check_memory
from isotrope.sae import SAE

NEIGHBOURS, MOVED_TOKENS = 6, 10
# Of a recording, on each side of the strongest.
FRAMES_AROUND = 75
_NOT_IN_STREAM = ATTN_IN, HOOK_Z, MLP_IN


class Context(NamedTuple):
    tokens: list[str]  # those that split a character are joined
    values: list[float]
    document: int  # the number of a text that was given, or else the key of a document
    position: int  # of the strongest token, in its context
    item: Item | None = None  # the image, or the stretch of a recording, that `values` are of

    @property
    def text(self) -> str:
        return self.item.name if self.item else "".join(self.tokens)

    @property
    def strongest(self) -> str:
        return self.tokens[self.values.index(max(self.values))]

    def shown(self, largest: float) -> str:
        return f"{self.text}, {self.strongest}" if self.item else shaded(self.tokens, self.values, largest)


def _strongest_tokens(contexts: list[Context]) -> list[str]:
    """Each context's, once each. An image or a recording goes by its name."""
    return list(
        dict.fromkeys(filter(None, (each.text if each.item else each.strongest for each in contexts)))
    )


@dataclass(repr=False)
class LatentProfile(Shown):
    latent: int
    rate: float  # the share of tokens on which it fires
    top: list[Context]  # strongest first
    sampled: list[Context]
    histogram: tuple[list[int], list[float]]  # counts of its activations, and the bins' edges
    promotes: list[str]
    suppresses: list[str]
    nearest: list[tuple[int, float]]  # latents, with the cosine between decoder rows

    @property
    def largest(self) -> float:
        return max(self.top[0].values) if self.top else 0.0

    @property
    def fires_on(self) -> list[str]:
        return _strongest_tokens(self.top)

    def _parts(self) -> Iterable[Any]:
        yield f"Latent {self.latent} fires on {self.rate:.3%} of tokens."
        for name, tokens in ("Promotes", self.promotes), ("Suppresses", self.suppresses):
            if tokens:
                yield f"{name}: {', '.join(map(repr, tokens))}"
        for name, contexts in ("Top contexts", self.top), ("Sampled contexts", self.sampled):
            if contexts:
                yield [
                    ["Value", name],
                    *([max(each.values), each.shown(self.largest)] for each in contexts),
                ]


class Profiles(Shown, Mapping[int, LatentProfile]):
    """A `LatentProfile` for each latent, by its number."""

    def __init__(
        self, seen: Observations, hooked: HookedModel, speller: Speller, items: dict[int, Item]
    ) -> None:
        self.vocabulary, self.items_by_id = hooked.files.vocabulary, items
        self.seen, self.tokens, self._hooked, self.speller = seen, seen.tokens_seen, hooked, speller
        self.neighbours = NEIGHBOURS  # Finding them takes time in the square of the width.

    def __len__(self) -> int:
        return len(self.seen.latents)

    def __iter__(self) -> Iterator[int]:
        return iter(self.seen.latents)

    @cached_property
    def rates(self) -> np.ndarray:
        """[width] firing rates; NaN for latents that were not asked for."""
        return self._by_latent(self.seen.histogram.sum(1) / max(self.tokens, 1))

    @cached_property
    def typical_top(self) -> np.ndarray:
        """[width]: the median of each latent's activations in its top contexts; NaN if it never fired."""
        priority = self.seen.top.priority
        return self._by_latent(priority.where(priority > 0, torch.nan).nanmedian(1).values)

    def _by_latent(self, values: torch.Tensor) -> np.ndarray:
        return torch.where(self.seen.row_of >= 0, values[self.seen.row_of], torch.nan).cpu().numpy()

    @cached_property
    def _moved(self) -> Any:
        rows, moved = self.seen.sae.directions[list(self.seen.latents)], None
        # Only what is added to the residual stream reaches the unembedding as it is.
        if self.vocabulary.is_causal and self._hooked.point.hook not in _NOT_IN_STREAM:
            model = self._hooked.weights.holding((), head=True)
            moved = moved_tokens(rows, model, self.speller.readable, MOVED_TOKENS)
        return moved or [([[]] * len(rows),) * 2] * 2

    @cached_property
    def _nearest(self) -> Any:
        if not self.neighbours:
            return ([[]] * len(self),) * 2
        directions = self.seen.sae.directions
        return nearest(directions[list(self.seen.latents)], directions, self.neighbours + 1)

    def contexts(self, examples: Examples, latent: int) -> list[Context]:
        """By falling priority."""
        row = int(self.seen.row_of[latent])
        fields = examples.tokens, examples.values, examples.documents, examples.positions, examples.ids
        found, rows = [], zip(*(each[row].tolist() for each in (examples.priority, *fields)), strict=True)
        for priority, ids, values, document, position, key in sorted(rows, reverse=True):
            if priority <= 0:
                break
            inside = [i for i, token in enumerate(ids) if token >= 0]
            own = slice(inside[0], inside[-1] + 1)
            if not isinstance(medium := self.vocabulary, Medium):
                found.append(Context(*self.speller.joined(ids[own], values[own]), document, position))
                continue
            item, first, values = self.items_by_id[key], 0, values[own]
            if not self.seen.wanted.whole:
                item = item[position - self.seen.wanted.before + own.start :][: len(values)]
                first, values = item.start, values[: len(item)]
            labels = list(map(medium.label, range(first, first + len(values))))
            found.append(Context(labels, values, document, position, item))
        return found

    def fires_on(self, latent: int) -> list[str]:
        return _strongest_tokens(self.contexts(self.seen.top, latent))

    def __getitem__(self, latent: int) -> LatentProfile:
        seen, latent = self.seen, int(latent)
        if not 0 <= latent < seen.sae.width or (row := int(seen.row_of[latent])) < 0:
            raise KeyError(f"latent {latent} is not among those profiled")
        counts, moved, (neighbours, cosines) = seen.histogram[row].tolist(), self._moved, self._nearest
        used = [i for i, count in enumerate(counts) if count] or [0]
        edges = [(seen.first_edge or 0) * 2 ** (i / BINS_PER_OCTAVE) for i in range(used[0], used[-1] + 2)]
        promotes, suppresses = (
            [self.speller.spell(i) for i, gain in zip(ids[row], gains[row], strict=True) if gain > 0]
            for ids, gains in moved
        )
        return LatentProfile(
            latent,
            sum(counts) / max(self.tokens, 1),
            self.contexts(seen.top, latent),
            self.contexts(seen.sampled, latent),
            (counts[used[0] : used[-1] + 1], edges),
            promotes,
            suppresses,
            [pair for pair in zip(neighbours[row], cosines[row], strict=True) if pair[0] != latent][
                : self.neighbours
            ],
        )

    def _parts(self) -> Iterable[Any]:
        if len(self) == 1:
            yield from self[next(iter(self))]._parts()
            return
        yield f"{len(self):,} latents over {self.tokens:,} tokens; {(self.rates == 0).sum():,} never fired"
        shown = [self[latent] for latent in itertools.islice(self, SHOWN_ROWS // 2)]
        rows = (
            [each.latent, f"{each.rate:.3%}", str(each.fires_on[:4]), str(each.promotes[:4])]
            for each in shown
        )
        yield [["Latent", "Firing rate", "Fires on", "Promotes"], *rows]


def passages_for(
    saes: Sequence[SAE], hooked: HookedModel, config: ProfileConfig, texts: Any = None
) -> Iterator[passages.Passages]:
    if (texts is not None) + len(config.changed("data", "activations")) > 1:
        raise InputError("give only one of texts, --data and --activations")
    if isinstance(texts, str | os.PathLike):
        raise InputError("give texts as a list, and a file or data set as data=")
    if texts is not None:
        if config.changed("tokens"):
            raise InputError("all the given texts are read; tokens= is for data= and activations=")
        return passages.from_texts(hooked, texts, config.context)
    if not config.activations:
        return passages.from_corpus(hooked, contexts_of(hooked.files, config), config.tokens)
    if isinstance(medium := hooked.files.vocabulary, Medium):
        raise InputError(f"a store keeps no {medium.reads} to show; give --data")
    if not (folder := store_in([config.activations])):
        raise InputError(f"--activations {config.activations} is no folder that collect wrote")
    store = Store(folder)
    for sae in saes:
        check_layout(sae, "the SAE", store.layout, str(folder))
        check_origin(sae, "the SAE", store, config.transfer)
    stored = as_tuple(store.provenance.hook_name)[-1]
    if not config.transfer and stored not in (hooked.point.hook_name, hooked.point.output_name):
        raise InputError(f"{folder} is from {store.provenance.module}, not {hooked.name}")
    return passages.from_store(store, config.tokens, hooked.device)


def source_identity(config: ProfileConfig, hooked: HookedModel) -> dict[str, Any]:
    """For a job's record: the model and the data, by content where they are local."""
    if folder := config.activations and store_in([config.activations]):
        return {"activations": {"content": Store(folder).fingerprint()}}
    return text_identity(config.model_copy(update={"model": config.model or hooked.files.name}))


def observe(
    saes: Sequence[SAE],
    hooked: HookedModel,
    source: Iterable[passages.Passages],
    config: ProfileConfig,
    wanted: Wanted | None = None,
) -> list[Profiles]:
    """The SAEs share one pass."""
    if outside := [each for each in config.latents if each >= min(sae.width for sae in saes)]:
        raise InputError(f"there is no latent {outside[0]}; the SAE has {min(sae.width for sae in saes)}")
    vocabulary, items = hooked.files.vocabulary, dict[int, Item]()
    by_kind = {
        IMAGES: Wanted(whole=vocabulary.longest),
        SOUNDS: Wanted(before=FRAMES_AROUND, after=FRAMES_AROUND),
    }
    wanted = wanted or by_kind.get(vocabulary.reads, Wanted())
    size = 8 * (wanted.top + wanted.sampled) * ((wanted.whole or wanted.before + wanted.after) + 5) + 640
    check_memory(
        hooked.device,
        size * sum(len(config.latents) or sae.width for sae in saes),
        "keeping every latent's contexts",
    )
    observed = [Observations(sae, config.seed, config.latents, wanted) for sae in saes]
    with Progress("read", config.tokens, config.quiet) as progress:
        for each in source:
            for seen in observed:
                seen.add(each)
            if isinstance(vocabulary, Medium):
                # Only those that are examples stay.
                ids = torch.cat([own.ids.flatten() for seen in observed for own in (seen.top, seen.sampled)])
                items = {key: items.get(key) or vocabulary.item(key) for key in ids.unique().tolist() if key}
            progress.show(min(observed[0].tokens_seen, config.tokens))
    if not observed[0].tokens_seen:
        raise InputError(f"the data holds no {vocabulary.reads}")
    speller = speller_for(vocabulary)
    return [Profiles(seen, hooked, speller, items) for seen in observed]


def profile(
    sae: Given, texts: Any = None, config: ProfileConfig | None = None, /, **options: Any
) -> Profiles:
    """Each latent's contexts, firing rate and promoted tokens, from `texts`, `data` or stored `activations`.

    `model` may be a loaded one.
    """
    loaded = Loaded.taken_from(options)
    config = ProfileConfig.of(config, options)
    saes, hooked = open_with_model([(name_of(sae), sae)], config, loaded)
    return observe(saes, hooked, passages_for(saes, hooked, config, texts), config)[0]
