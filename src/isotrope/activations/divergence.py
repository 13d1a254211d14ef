"""What a changed activation does to a model's predictions."""

import torch
from torch import Tensor


def loss_sums(clean: Tensor, probabilities: Tensor, logs: Tensor, tokens: Tensor, kept: Tensor) -> Tensor:
    """[contexts, (positions, CE, positions, KL)] over the kept positions.

    `clean` and `logs` are log-probabilities without and with the change; `probabilities` are the former's.
    """
    ce = -logs[:, :-1].gather(-1, tokens[:, 1:, None])[..., 0]
    kl = (clean - logs).mul_(probabilities).sum(-1)
    return torch.stack([kept[:, :-1].sum(1), (ce * kept[:, :-1]).sum(1), kept.sum(1), (kl * kept).sum(1)], 1)
