"""Which text is kept from training, and which an SAE may be scored on."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isotrope.tensor_files import read_tensors, write_tensors
from isotrope.text.pieces import BEGINNING, END, Piece, beginning_and_end, first, key_of, total_size

DOCUMENT_KEYS = "training_documents.safetensors"


def set_aside(sample: list[Piece], wanted: int) -> list[Piece]:
    """About `wanted` characters, from documents that make up at most a tenth of those in a random sample.

    Where all are too long for that, one may be up to a third. Failing that too, there are none.
    """
    sizes = {piece.document: piece.document_size for piece in sample}
    total, wanted = sum(sizes.values()), min(wanted, total_size(sample) // 10)
    chosen, room = set(), total / 10
    for document, size in sizes.items():
        if size <= room:
            chosen.add(document)
            room -= size
    if total_size(piece for piece in sample if piece.document in chosen) < wanted / 2:
        shortest = min(sizes.keys() - chosen, key=lambda document: (sizes[document], document))
        if sizes[shortest] > total / 3:
            return []
        chosen.add(shortest)
    distinct = {key_of(piece.content): piece for piece in sample if piece.document in chosen}
    return list(first(distinct.values(), wanted))


class TrainedOn:
    """The documents that some SAEs were trained on."""

    def __init__(self, keys: Iterable[np.ndarray | None]) -> None:
        known = [each for each in keys if each is not None]
        self.keys = np.unique(np.concatenate([np.empty(0, np.int64), *known]))
        self.met: set[int] = set()  # those that `unseen` has come across

    def _has(self, keys: Any) -> np.ndarray:
        return np.searchsorted(self.keys, keys, "right") > np.searchsorted(self.keys, keys)

    def unseen(self, document: Piece) -> list[Piece]:
        """What is left of a whole document."""
        whole, beginning, end = self._has(document.document + np.array([0, BEGINNING, END]))
        if not (whole or beginning or end):
            return [document]
        self.met.add(document.document)
        return [] if whole or end else beginning_and_end(document)[1:]

    def is_new(self, piece: Piece) -> bool:
        """A document that has been added to still has most of its pieces."""
        if is_known := piece.size < piece.document_size and self._has(key_of(piece.content)):
            self.met.add(piece.document)
        return not is_known

    def includes(self, keys: np.ndarray) -> np.ndarray:
        """For keys of documents or of their parts, whether any of that text was trained on."""
        part = keys % 4
        whole, beginning, end = (self._has(keys - part + each) for each in (0, BEGINNING, END))
        return whole | (beginning & (part != END)) | (end & (part != BEGINNING))


def write_document_keys(folder: Path, keys: np.ndarray | None) -> None:
    if keys is not None:
        write_tensors(folder / DOCUMENT_KEYS, {"keys": torch.from_numpy(keys)})


def read_document_keys(folder: Path) -> np.ndarray:
    return read_tensors(folder / DOCUMENT_KEYS, ["keys"])["keys"].numpy().copy()
