"""Runs of tokens with their latents: what every analysis reads, from texts, a corpus or a store."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.source import Origins
from isotrope.activations.store import Store
from isotrope.errors import InputError
from isotrope.kernels import SparseCode
from isotrope.media.item import Item, item_of
from isotrope.media.medium import Medium
from isotrope.paths import expanded
from isotrope.sae import SAE
from isotrope.text.contexts import Contexts
from isotrope.text.padding import token_ids
from isotrope.text.pieces import Document, characters

# Activations are held this many numbers at a time. With more texts, a batch's lengths are closer.
NUMBERS_AT_ONCE = 2**25
LONGEST_CONTEXT = 1024


class Passages(NamedTuple):
    """Contexts one after another, and the activations of the tokens that count."""

    origins: Origins
    x: Tensor  # [rows, columns], for `origins.places`

    def code(self, sae: SAE) -> SparseCode:
        """[rows, width], without padding."""
        code = sae.encode(sae.layout.inputs(self.x), sparse=True)
        return code if code.values.all() else code.where(code.values != 0)


def _read(hooked: HookedModel, rows: Sequence[np.ndarray], documents: Sequence[Any]) -> Passages:
    sizes, vocabulary = torch.tensor(list(map(len, rows))), hooked.files.vocabulary
    tokens, starts = torch.from_numpy(np.concatenate(rows)), sizes.cumsum(0) - sizes
    x, order = (
        torch.empty(len(tokens), hooked.layout.columns, device=hooked.device),
        sizes.argsort(descending=True, stable=True),
    )
    while len(order):
        length = int(sizes[order[0]])
        vocabulary.prepare(tokens[starts[order], None])
        # At most a fifth of a row is padding.
        count = min(max(hooked.batch_tokens // length, 1), int((10 * sizes[order] >= 8 * length).sum()))
        which, order = order[:count], order[count:]
        inside = torch.arange(length) < sizes[which, None]
        places = starts[which, None] + torch.arange(length).minimum(sizes[which, None] - 1)
        x[places[inside]] = hooked.read(tokens[places].where(inside, vocabulary.padding))[inside]
    kept, _ = hooked.kept(x, tokens)
    positions = torch.arange(len(tokens)) - starts.repeat_interleave(sizes)
    of_tokens = torch.from_numpy(
        np.concatenate([np.broadcast_to(each, len(row)) for each, row in zip(documents, rows, strict=True)])
    )
    return Passages(Origins(token_ids(tokens), positions, of_tokens, kept.nonzero()[:, 0].cpu()), x[kept])


def checked_texts(texts: Any) -> Iterator[Document]:
    """One text or conversation, or any iterable of texts, conversations or rows of token ids."""
    is_chat = isinstance(texts, list) and bool(texts) and isinstance(texts[0], dict) and "role" in texts[0]
    if isinstance(texts, Mapping) or not isinstance(texts, Iterable) or hasattr(texts, "columns"):
        raise InputError(f"give texts as a list or another iterable, not as a {type(texts).__name__}")
    for number, text in enumerate([texts] if isinstance(texts, str) or is_chat else texts):
        match text.tolist() if isinstance(text, Tensor | np.ndarray) else text:
            case str(plain):
                yield plain
            case [{"role": _}, *_] as messages:
                yield list(messages)
            case [int(), *_] as ids if set(map(type, ids)) == {int}:
                yield np.array(ids)
            case _:
                raise InputError(
                    f"text {number} is a {type(text).__name__}, not a string, a chat or one row of token ids"
                )


def checked_items(items: Any) -> Iterator[Item]:
    """One image or recording, or any iterable of them."""
    is_pair = isinstance(items, tuple) and len(items) == 2 and isinstance(items[1], Real)
    is_one = isinstance(items, str | bytes | Mapping) or (getattr(items, "ndim", 4) < 4) or is_pair
    for number, item in enumerate([items] if is_one or not isinstance(items, Iterable) else items):
        if isinstance(item, str | os.PathLike) and not expanded(item).is_file():
            raise InputError(
                f"there is no file {item}; give a list of files, images or (samples, rate) pairs"
            )
        yield item_of(item, f"item {number}")


def context_rows(
    hooked: HookedModel, texts: Sequence[Document], context: int | None
) -> Iterator[Iterable[np.ndarray]]:
    """For each text, its contexts. A long one goes on in further contexts, so that none of it is lost."""
    vocabulary = hooked.files.vocabulary
    hooked.files.check_context(context or 0)
    if isinstance(vocabulary, Medium):
        yield from vocabulary.contexts(texts, context or vocabulary.default_context)
        return
    for text, ids in zip(texts, vocabulary.encode(texts), strict=True):
        default = min(vocabulary.longest, 2 * LONGEST_CONTEXT if isinstance(text, list) else LONGEST_CONTEXT)
        yield vocabulary.rows(text, ids, context or default)


def from_texts(hooked: HookedModel, texts: Any, context: int | None) -> Iterator[Passages]:
    """A token's document is its text's number."""
    vocabulary, most, done = hooked.files.vocabulary, NUMBERS_AT_ONCE // hooked.layout.columns, 0
    texts = checked_items(texts) if isinstance(vocabulary, Medium) else checked_texts(texts)
    least = most // vocabulary.most_rows

    def numbered_rows() -> Iterator[tuple[np.ndarray, int]]:
        nonlocal done
        while group := _first(texts, 4 * most, lambda text: characters(text) + 16 + 32 * least):
            for number, rows in enumerate(context_rows(hooked, group, context), done):
                yield from ((row, number) for row in rows)
            done += len(group)

    rows = numbered_rows()
    while group := _first(rows, most, lambda row: max(len(row[0]), least)):
        yield _read(hooked, *zip(*group, strict=True))  # type: ignore[arg-type]


def _first(items: Iterator[Any], total: int, size: Any) -> list[Any]:
    taken = []
    while total > 0 and (item := next(items, None)) is not None:
        taken.append(item)
        total -= size(item)
    return taken


def from_corpus(hooked: HookedModel, contexts: Contexts, tokens: int) -> Iterator[Passages]:
    rows, most = (
        contexts.training_with_documents(epoch=0),
        min(NUMBERS_AT_ONCE // hooked.layout.columns, 16_384),
    )
    while group := contexts.first_rows(
        itertools.islice(rows, contexts.vocabulary.most_rows), min(most, tokens)
    ):
        sizes = hooked.unpadded(torch.from_numpy(np.stack([ids for ids, _ in group]))).sum(1).tolist()
        cut = [row[:, :size] for row, size in zip(group, sizes, strict=True)]
        yield _read(hooked, [ids for ids, _ in cut], [documents for _, documents in cut])
        tokens -= sum(int((ids >= 0).sum()) for ids, _ in cut)


def from_store(store: Store, tokens: int, device: torch.device) -> Iterator[Passages]:
    for array, origins in store.shards():
        if tokens <= 0:
            return
        places = origins.places[:tokens].long()
        yield Passages(origins._replace(places=places), array.read(0, len(places)).to(device))
        tokens -= len(places)
