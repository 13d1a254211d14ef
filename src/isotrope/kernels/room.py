"""How many entries a step sets aside for a code whose size only the device knows."""

import torch
from torch import Tensor

HEADROOM, SPARE_ENTRIES = 2, 4096


class EntryRoom:
    """At least twice as many as any step took since the last `read`. Past that, a batch loses its weakest."""

    def __init__(self, device: torch.device) -> None:
        self.entries: int | None = None  # until a step has shown how many are needed
        self._most = torch.full((), -1, device=device)

    def observe(self, count: Tensor) -> None:
        torch.maximum(self._most, count, out=self._most)

    def fit(self, count: int) -> None:
        # Round numbers change seldom, so a captured step lasts.
        wanted = HEADROOM * count + SPARE_ENTRIES
        unit = 1 << (wanted.bit_length() - 2)
        self.entries = -(-wanted // unit) * unit

    def read(self) -> None:
        """This waits for the device."""
        if self.entries is not None and (most := int(self._most)) >= 0:
            self.fit(most)
        else:
            self.entries = None
        self._most.fill_(-1)
