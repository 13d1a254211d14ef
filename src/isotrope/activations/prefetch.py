"""Reading, tokenising and copying in a thread, while the GPU computes."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial

import torch
from torch import Tensor


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """From the pool of high priority, so that it is never the one on which a graph is being captured."""
    return torch.cuda.Stream(device, priority=-1)


def prefetched[Item: tuple](items: Iterator[Item], depth: int, device: torch.device) -> Iterator[Item]:
    """Keeps up to `depth` items ready. On CUDA they are made on a stream of their own."""
    if not depth:
        yield from items
        return
    stream = _side_stream(device) if device.type == "cuda" else None

    def make() -> Item | None:
        with torch.cuda.stream(stream) if stream else nullcontext():
            item = next(items, None)
        if stream:
            stream.synchronize()
        return item

    # One worker takes the calls in order. Left on its default device, it would open a context on GPU 0.
    pool = ThreadPoolExecutor(1, initializer=partial(torch.cuda.set_device, device) if stream else None)
    ready = deque(pool.submit(make) for _ in range(depth))
    try:
        while (item := ready.popleft().result()) is not None:
            ready.append(pool.submit(make))
            for part in item:
                if isinstance(part, Tensor) and part.is_cuda:
                    # Otherwise the thread could reuse its memory while the main stream still reads it.
                    part.record_stream(torch.cuda.current_stream(part.device))
            yield item
    finally:
        # Not by `cancel_futures`, which fails while Python exits.
        for each in ready:
            each.cancel()
        pool.shutdown(wait=False)


def depth_for(device: torch.device, items: int) -> int:
    """On a CPU, the thread would only take cores from the trainer."""
    return items if device.type == "cuda" else 0
