"""Seeded mixing of streams, in bounded memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np


def shuffled[Item](
    items: Iterable[Item], capacity: int, size: Callable[[Item], int], rng: np.random.Generator
) -> Iterator[Item]:
    """Draw at random from a buffer whose items' sizes add up to about `capacity`."""
    buffer: list[Item] = []
    held = 0
    for item in items:
        buffer.append(item)
        held += size(item)
        while held > capacity:
            i = rng.integers(len(buffer))
            buffer[i], buffer[-1] = buffer[-1], buffer[i]
            held -= size(buffer[-1])
            yield buffer.pop()
    yield from (buffer[i] for i in rng.permutation(len(buffer)))


def interleaved[Item](
    streams: Iterator[Iterator[Item]], at_once: int, rng: np.random.Generator
) -> Iterator[Item]:
    """Draw each item from a random one of `at_once` open streams."""
    running = list(itertools.islice(streams, at_once))
    while running:
        i = rng.integers(len(running))
        try:
            yield next(running[i])
        except StopIteration:
            running[i : i + 1] = itertools.islice(streams, 1)
