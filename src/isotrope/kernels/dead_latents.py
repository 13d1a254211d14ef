"""Which latents have stopped firing, listed so that a step's shapes stay fixed."""

import torch
from torch import Tensor

from isotrope.world import World

# Per process, the longest dead first. This bounds the memory that copies of their rows take.
MOST_CANDIDATES = 16_384


class DeadLatents:
    def __init__(
        self, width: int, dead_after: int, device: torch.device, world: World, layers: int = 1
    ) -> None:
        """Each of the `layers` has an equal part of the latents, and of the candidates."""
        self.dead_after, self._world, self._layers = dead_after, world, layers
        self.tokens_since_fired = torch.zeros(width, dtype=torch.int64, device=device)
        self.candidates = torch.empty(0, dtype=torch.int64)
        self.all_candidates = 0  # the number that a layer has in all processes

    def list_candidates(self, tokens_ahead: int) -> None:
        """All that could be dead within this many tokens. This waits for the device."""
        silent = self.tokens_since_fired.view(self._layers, -1)
        most = max(self._world.gather(int((silent + tokens_ahead >= self.dead_after).sum(1).max())))
        if most and not silent.is_cpu:
            # Round numbers change seldom, so a captured step lasts.
            most = 1 << max(most - 1, 63).bit_length()
        count = min(most, silent.shape[1], MOST_CANDIDATES // self._layers)
        firsts = torch.arange(0, silent.numel(), silent.shape[1], device=silent.device)
        rows = (silent.topk(count).indices.sort().values + firsts[:, None]).flatten()
        self.all_candidates = sum(self._world.gather(count))
        self.candidates = self.candidates.copy_(rows) if len(self.candidates) == len(rows) else rows

    @property
    def per_layer(self) -> int:
        """This process's candidates."""
        return len(self.candidates) // self._layers

    def are_dead(self, counts: Tensor, tokens: int) -> Tensor:
        """For each candidate, after a batch of this many tokens with these firing counts."""
        rows = self.candidates
        return (self.tokens_since_fired[rows] + tokens >= self.dead_after) & (counts[rows] == 0)

    def update(self, counts: Tensor, tokens: int) -> None:
        self.tokens_since_fired.add_(tokens).masked_fill_(counts > 0, 0)
