"""The training text in numbered chunks of contexts."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.prefetch import depth_for, prefetched
from isotrope.text.contexts import Contexts

# [2, contexts, positions] ids and the keys of their documents, and the epoch.
TokenChunk = tuple[Tensor, int]
REMEMBERED = 8


class TokenChunks:
    """Readers that keep step with each other, as a model's layers do, share one pass of the tokenizer."""

    def __init__(self, contexts: Contexts, rows: int) -> None:
        self._contexts, self._rows, self._readers = contexts, rows, 0
        # By the number of a chunk, the stride and the epochs. A stream waits at the chunk that it gives next.
        self._recent: dict[tuple[int, int, int | None], TokenChunk | None] = {}
        self._streams: dict[tuple[int, int, int | None], Iterator[TokenChunk]] = {}

    def read(self, start: int, stride: int, device: torch.device, epochs: int | None) -> Iterator[TokenChunk]:
        self._readers += 1
        try:
            for number in itertools.count(start, stride):
                if (key := (number, stride, epochs)) not in self._recent:
                    stream = self._streams.pop(key, None) or self._stream(*key, device)
                    self._recent[key] = next(stream, None)
                    self._streams[number + stride, stride, epochs] = stream
                    self._recent = dict(list(self._recent.items())[-REMEMBERED:])
                if (chunk := self._recent[key]) is None:
                    return
                yield chunk
        finally:
            self._readers -= 1
            if not self._readers:
                self._streams.clear()

    def _stream(
        self, start: int, stride: int, epochs: int | None, device: torch.device
    ) -> Iterator[TokenChunk]:
        own, vocabulary = itertools.islice(self._all(epochs), start, None, stride), self._contexts.vocabulary
        return prefetched(map(self._prepared, own), vocabulary.chunks_ahead or depth_for(device, 32), device)

    def _prepared(self, chunk: TokenChunk) -> TokenChunk:
        self._contexts.vocabulary.prepare(chunk[0][0])
        return chunk

    def _all(self, epochs: int | None) -> Iterator[TokenChunk]:
        for epoch in itertools.islice(itertools.count(), epochs):
            rows = self._contexts.training_with_documents(epoch)
            while group := self._contexts.first_rows(rows, self._rows):
                yield torch.from_numpy(np.stack(group, 1)), epoch
