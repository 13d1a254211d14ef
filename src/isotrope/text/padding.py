"""Rows that end in padding, and tokens that are only context.

A token that the model reads, but whose activation does not count, has the negative id ~id.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

# Rows are run to a multiple of this length, and less padding than this is not worth skipping.
STEP = 16


def token_ids(tokens: Tensor) -> Tensor:
    """As the model takes them."""
    return torch.where(tokens < 0, ~tokens, tokens)


def is_special(tokens: Tensor, special_ids: Sequence[int]) -> Tensor:
    """One of those, or only context."""
    return torch.isin(tokens, tokens.new_tensor(special_ids)) | (tokens < 0)


def lengths(tokens: Tensor, padding: int) -> Tensor:
    """Of [rows, positions] tokens, on the CPU: how far each row matters, which is one past what counts."""
    tokens, whole = tokens.cpu(), tokens.shape[1]
    last = (((tokens != padding) & (tokens >= 0)) * torch.arange(whole)).amax(1)
    return torch.where(last + 2 + STEP <= whole, last + 2, whole)


def counted(tokens: Tensor, padding: int) -> Tensor:
    """For each row, how many of its tokens are neither padding at its end nor only context."""
    within = torch.arange(tokens.shape[1]) < lengths(tokens, padding)[:, None]
    return (within & (tokens.cpu() >= 0)).sum(1)


def typical_count(tokens: Tensor, padding: int) -> int:
    """Of a row's tokens that count. For packed text, that is the length of a context."""
    return max(int(counted(tokens, padding).float().quantile(0.5, interpolation="higher")), 1)


def by_length(tokens: Tensor, padding: int, size: int) -> Iterator[tuple[Tensor, slice]]:
    """Indices of batches of at most `size` tokens, or of one row, with next to no padding."""
    needed, order = lengths(tokens, padding).sort(descending=True, stable=True)
    while len(order):
        length = min(-(-int(needed[0]) // STEP) * STEP, tokens.shape[1])
        # Rows of under half that length are better off in a batch of their own.
        rows = max(min(size // length, int((2 * needed >= needed[0]).sum())), 1)
        yield order[:rows], slice(length)
        needed, order = needed[rows:], order[rows:]


def probe_tokens(model: Any) -> Tensor:
    """A few ordinary ids, in a shape whose rows and positions cannot be mistaken for each other."""
    embedding = model.get_input_embeddings().weight
    # An offloaded model moves its inputs itself.
    ids = torch.arange(10, device="cpu" if embedding.is_meta else embedding.device)
    return ((ids + len(embedding) // 2) % len(embedding)).view(2, 5)


def fitted(x: Tensor, positions: int, padding: int = 0) -> Tensor:
    """[rows, any, ...], cut or padded to that many positions."""
    missing = positions - x.shape[1]
    return pad(x, (0, 0) * (x.ndim - 2) + (0, missing), value=padding) if missing else x
