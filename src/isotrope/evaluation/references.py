"""Rows to hold an SAE against: the raw residual, its principal components, and an untrained SAE."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from isotrope.evaluation.pooling import PooledLatents
from isotrope.sae import SAE, TopK, Transcoder


@dataclass(frozen=True)
class Basis:
    """Latents that are signed coordinates along orthonormal rows. They lose nothing."""

    rows: np.ndarray  # [d, d]
    centre: np.ndarray  # [d]

    def pooled(self, residual: np.ndarray) -> PooledLatents:
        coordinates = sparse.csr_array((residual - self.centre) @ self.rows.T)
        return PooledLatents(coordinates, self.rows, -self.centre @ self.rows.T, np.ones_like(self.centre))


def untrained(like: SAE, k: int, centre: Tensor, seed: int) -> SAE:
    """A TopK SAE of the same width, as the paper's recipe initialises it."""
    generator = torch.Generator().manual_seed(seed)

    def rows(d: int) -> Tensor:
        return torch.nn.functional.normalize(torch.rand(like.width, d, generator=generator) * 2 - 1)

    decoder, biases = rows(like.d_out), torch.zeros(like.width)
    if isinstance(like, Transcoder):
        return Transcoder(TopK(k), rows(like.d_in).T, biases, decoder, centre.float()).to(like.device)
    return SAE(TopK(k), decoder.T, biases, decoder, centre.float()).to(like.device)
