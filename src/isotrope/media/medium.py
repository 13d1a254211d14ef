"""What stands in for a tokenizer when a model reads images or sounds.

An item, or one window of a recording, fills a row with its id. As in text, a position that the model reads
but that does not count holds ~id. So whatever shuffles, holds out, caches or scores text does so for these.
"""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.encoders import input_device
from isotrope.devices import sent
from isotrope.errors import InputError, cause_of
from isotrope.media.item import Item
from isotrope.progress import note
from isotrope.text.chats import ChatOptions, Chats
from isotrope.text.padding import token_ids
from isotrope.text.pieces import key_of
from isotrope.text.vocabulary import Vocabulary

# Items that are decoded ahead of the model, and that stay decoded.
AHEAD, DECODED = 64, 256
# Items of a stream can be found by their ids until this many others, and this many bytes, have come.
RECENT_ITEMS, RECENT_BYTES = 1024, 2**28
MOST_NAMED = 100


class Medium(Vocabulary):
    is_causal, most_rows, chunks_ahead = False, RECENT_ITEMS // 2, 1
    input_name: str  # the model's argument
    longest: int

    def __init__(self, processor: Any) -> None:
        self.processor, self.tokenizer, self.chats = processor, None, Chats(None, ChatOptions())
        self.size, self.opener, self.special, self.padding = 1, None, [], -1
        self.damaged, self.causes = set[int](), dict[str, str]()  # their ids, and by name why
        self._kept: dict[int, Item] = {}
        self._recent, self._recent_bytes = OrderedDict[int, Item](), 0
        self._decoded, self._lock = OrderedDict[int, Future[Tensor | None]](), threading.RLock()
        self._pool = ThreadPoolExecutor(max(torch.get_num_threads() // 2, 1))

    def measured(self, item: Item) -> Item:
        """With its length."""
        raise NotImplementedError

    def _counted(self, item: Item) -> np.ndarray:
        """Which positions of its row count."""
        raise NotImplementedError

    def _positions(self, item: Item) -> int:
        """How many the model gives it."""
        return self.longest

    def _processed(self, item: Item) -> Tensor:
        """The model's input."""
        raise NotImplementedError

    def _noise(self) -> Item:
        raise NotImplementedError

    def label(self, position: int) -> str:
        raise NotImplementedError

    def windows(self, item: Item, length: int) -> Iterator[Item]:
        return (item[start : start + length] for start in range(0, len(item), length))

    def row(self, item: Item) -> np.ndarray:
        key = key_of(item)
        with self._lock:
            self._recent_bytes += _bytes_of(item) - _bytes_of(self._recent.pop(key, None))
            self._recent[key] = item
            while self._recent_bytes > RECENT_BYTES and len(self._recent) > RECENT_ITEMS:
                self._recent_bytes -= _bytes_of(self._recent.popitem(last=False)[1])
        return np.where(self._counted(item), key, ~key)

    def contexts(self, documents: Sequence[Any], length: int) -> Iterator[Iterable[np.ndarray]]:
        return (map(self.row, self.windows(self.measured(each), length)) for each in documents)

    def item(self, key: int) -> Item:
        if (item := self._kept.get(key) or self._recent.get(key)) is None:
            raise InputError(f"the {self.reads} behind these activations are not at hand")
        return item

    def items(self, tokens: Any) -> list[Item]:
        """Of [rows, positions] ids."""
        return list(map(self.item, _keys(tokens)))

    def keep(self, items: Iterable[Item]) -> None:
        """Their rows can be read at any later time."""
        self._kept |= {key_of(item): item for item in items}

    def usable(self, rows: Iterable[np.ndarray]) -> Iterator[bool]:
        """Decodes each row's item, and keeps it."""
        rows = iter(rows)
        while keys := [_keys(np.atleast_2d(row))[0] for row in itertools.islice(rows, AHEAD)]:
            self.keep(map(self.item, keys))
            yield from (each.result() is not None for each in list(map(self._decoding, keys)))

    def _decoding(self, key: int) -> Future[Tensor | None]:
        with self._lock:
            if key not in self._decoded:
                self._decoded[key] = self._pool.submit(self._decode, self.item(key))
            self._decoded.move_to_end(key)
            if len(self._decoded) > DECODED:
                self._decoded.popitem(last=False)
            return self._decoded[key]

    def _decode(self, item: Item) -> Tensor | None:
        try:
            if not (values := self._processed(item)).isfinite().all():
                raise ValueError("it holds NaN or infinite values")
            return values
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Decoders raise all kinds.
            cause = cause_of(error)
        with self._lock:
            self.damaged.add(key_of(item))
            if item.name not in self.causes and len(self.causes) < MOST_NAMED:
                self.causes[item.name] = cause
                note(f"Left out, as it cannot be read: {item.name}: {cause}")
        return None

    def prepare(self, tokens: Tensor) -> None:
        for key in _keys(tokens[:AHEAD]):
            self._decoding(key)

    def batches(self, tokens: Tensor, size: int) -> Iterator[tuple[Tensor, slice]]:
        """Only rows of one size, since padding would change what some models give."""
        tokens = tokens.cpu()
        sizes, order = torch.tensor(list(map(self._positions, self.items(tokens)))).sort(stable=True)
        while len(order):
            self.prepare(tokens[order[:AHEAD]])
            rows = min(max(size // int(sizes[0]), 1), int((sizes == sizes[0]).sum()), AHEAD)
            yield order[:rows], slice(None)
            sizes, order = sizes[rows:], order[rows:]

    def inputs(self, tokens: Tensor) -> dict[str, Any]:
        """A damaged item is read as noise, which `without_damaged` then leaves out."""
        decoded = [each.result() for each in list(map(self._decoding, _keys(tokens)))]
        stand_ins = (replace(self._probe, length=len(item)) for item in self.items(tokens))
        values = [
            self._processed(other) if x is None else x for x, other in zip(decoded, stand_ins, strict=True)
        ]
        return {self.input_name: sent(torch.stack(values), tokens.device)}

    def positions(self, tokens: Tensor) -> int:
        return self._positions(self.items(tokens[:1])[0])

    def without_damaged(self, tokens: Tensor) -> tuple[Tensor, int]:
        if not (keys := list(self.damaged)):
            return tokens, 0
        is_damaged = torch.isin(tokens, tokens.new_tensor(keys))
        return torch.where(is_damaged, ~tokens, tokens), len(tokens[is_damaged].unique())

    @cached_property
    def _probe(self) -> Item:
        self.keep([item := next(self.windows(self.measured(self._noise()), self.longest))])
        return item

    def is_like(self, other: Any) -> bool:
        own, theirs = (each._processed(self._probe) for each in (self, other))
        return self.longest == other.longest and own.shape == theirs.shape and torch.allclose(own, theirs)

    def probe(self, model: Any) -> Tensor:
        return torch.from_numpy(np.stack([self.row(self._probe)] * 2)).to(input_device(model))


def _keys(tokens: Any) -> list[int]:
    return token_ids(torch.as_tensor(tokens)[:, 0]).tolist()


def _bytes_of(item: Item | None) -> int:
    """A path counts for something too, so that their number is bounded."""
    return 0 if item is None else max(item.held_bytes, 2**14)
