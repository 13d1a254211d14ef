"""What a changed activation does to a model's predictions."""

from typing import NamedTuple

import torch
from torch import Tensor

from isotrope.text.padding import is_special, token_ids


class LossSums(NamedTuple):
    """Each is [contexts, (positions, their sum)], over the kept positions."""

    ce: Tensor  # where the next token is one of the text, and no BOS or padding that packing put there
    ce_all_targets: Tensor
    kl: Tensor


def loss_sums(
    clean: Tensor,
    probabilities: Tensor,
    logs: Tensor,
    tokens: Tensor,
    kept: Tensor,
    special_ids: tuple[int, ...],
) -> LossSums:
    """`clean` and `logs` are log-probabilities without and with the change. `probabilities` is exp(clean)."""
    ce = -logs[:, :-1].gather(-1, token_ids(tokens)[:, 1:, None])[..., 0]
    kl = (clean - logs).mul_(probabilities).sum(-1)
    of_text = ~is_special(tokens[:, 1:], special_ids)
    masked = (ce, kept[:, :-1] & of_text), (ce, kept[:, :-1]), (kl, kept)
    return LossSums(*(torch.stack([mask.sum(1), (loss * mask).sum(1)], 1) for loss, mask in masked))
