"""Held-out rows, known by their content, so that no copy of one is trained on."""

import numpy as np
import torch
from torch import Tensor

from isotrope.errors import InputError
from isotrope.text.pieces import key_of_bytes

# Of the training rows, at most this share is given up as copies of held-out ones.
MOST_GIVEN_UP = 0.1
# An SAE records about this many of the rows that it was trained on, in 16 MB.
MOST_RECORDED = 2**21


def row_keys(rows: Tensor) -> Tensor:
    bits = rows.contiguous().view(torch.int32).cpu().long()
    return (bits * torch.randint(2**62, bits.shape[1:], generator=torch.Generator().manual_seed(0))).sum(1)


def as_documents(rows: Tensor) -> np.ndarray:
    """Keys under which an SAE records rows that are from no documents. They may never change."""
    return np.array([key_of_bytes(row.data) for row in rows.cpu().contiguous().numpy()], np.int64)


def _sums(rows: Tensor) -> Tensor:
    """Weaker than a key, but several times as fast."""
    return rows.contiguous().view(torch.int32).sum(1, dtype=torch.int32).cpu()


def _places(known: Tensor, keys: Tensor) -> Tensor:
    """In sorted `known`, or −1."""
    places = torch.searchsorted(known, keys).clamp_max(len(known) - 1)
    return torch.where(known[places] == keys, places, -1)


class HeldOutRows:
    def __init__(self, rows: Tensor) -> None:
        """`rows` stays as it is given, until `keep_rarest`."""
        self.rows = rows
        keys = torch.cat([row_keys(part) for part in rows.split(8192)])
        self._keys, self._of_row, self.counts = keys.unique(return_inverse=True, return_counts=True)
        self._sums = _sums(rows).unique()

    def find(self, rows: Tensor) -> Tensor:
        """Each row's place in `counts`, or −1."""
        places = _places(self._sums, _sums(rows))
        suspects = places >= 0
        places[suspects] = _places(self._keys, row_keys(rows[suspects.to(rows.device)]))
        return places

    def without(self, rows: Tensor) -> Tensor:
        others = self.find(rows) < 0
        return rows if others.all() else rows[others.to(rows.device)]

    def keep_rarest(self, shares: Tensor) -> "HeldOutRows":
        """`shares` is how much of the training data each distinct row makes up.

        A row that keeps coming back, such as a common token's embedding, has to be trained on.
        """
        order = shares.argsort(stable=True)
        affordable = max(int((shares[order].cumsum(0) <= MOST_GIVEN_UP).sum()), 2)
        if shares[order[:affordable]].sum() > 0.5:
            raise InputError("the activations are constant, or repeat too few distinct rows to hold any out")
        if affordable >= len(order):
            return self
        return HeldOutRows(self.rows[torch.isin(self._of_row, order[:affordable])])
