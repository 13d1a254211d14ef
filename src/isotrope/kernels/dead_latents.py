"""Which latents have stopped firing, listed so that a step's shapes stay fixed."""

import torch
from torch import Tensor

from isotrope.world import World

# Per process, the longest dead first. This bounds the memory that copies of their rows take.
MOST_CANDIDATES = 16_384


class DeadLatents:
    def __init__(self, width: int, dead_after: int, device: torch.device, world: World) -> None:
        self.dead_after, self._world = dead_after, world
        self.tokens_since_fired = torch.zeros(width, dtype=torch.int64, device=device)
        self.candidates = torch.empty(0, dtype=torch.int64)
        self.all_candidates = 0  # the number in all processes

    def list_candidates(self, tokens_ahead: int) -> None:
        """All that could be dead within this many tokens. This waits for the device."""
        silent = self.tokens_since_fired
        most = max(self._world.gather(int((silent + tokens_ahead >= self.dead_after).sum())))
        if most and not silent.is_cpu:
            # Round numbers change seldom, so a captured step lasts.
            most = 1 << max(most - 1, 63).bit_length()
        rows = silent.topk(min(most, len(silent), MOST_CANDIDATES)).indices.sort().values
        self.all_candidates = sum(self._world.gather(len(rows)))
        self.candidates = self.candidates.copy_(rows) if len(self.candidates) == len(rows) else rows

    def are_dead(self, counts: Tensor, tokens: int) -> Tensor:
        """For each candidate, after a batch of this many tokens with these firing counts."""
        rows = self.candidates
        return (self.tokens_since_fired[rows] + tokens >= self.dead_after) & (counts[rows] == 0)

    def update(self, counts: Tensor, tokens: int) -> None:
        self.tokens_since_fired.add_(tokens).masked_fill_(counts > 0, 0)
