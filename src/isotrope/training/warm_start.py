"""Fine-tuning: a run that starts from an existing SAE."""

from typing import Any

import torch
from torch import Tensor

from isotrope.config import TrainConfig
from isotrope.errors import InputError
from isotrope.sae import SAE, Relu, TopK
from isotrope.sae.model import unfold
from isotrope.training.trainer import Trainer


def inherited(config: TrainConfig, sae: SAE, sample: Tensor) -> TrainConfig:
    """The config with the SAE's architecture, width and, unless another is given, sparsity."""
    if not isinstance(sae.rule, TopK | Relu):
        raise InputError(f"--init {config.init} is a {sae.rule.name} SAE; only topk and relu can be trained")
    if sae.d_in != sample.shape[1]:
        raise InputError(
            f"--init {config.init} takes {sae.d_in} dimensions, but the data has {sample.shape[1]}"
        )
    own: dict[str, Any] = {"arch": sae.rule.name, "width": sae.width}
    given = config.model_dump(exclude_unset=True, exclude_none=True)
    if clash := [name for name in own if name in given and getattr(config, name) != own[name]]:
        raise InputError(f"--init {config.init} has {clash[0]} {own[clash[0]]}; leave --{clash[0]} out")
    if not config.changed("k", "l0", "l1"):
        fired = int(sae.encode(sample, sparse=True).values.count_nonzero())
        own |= {"k": sae.rule.k} if isinstance(sae.rule, TopK) else {"l0": max(fired / len(sample), 1)}
    return TrainConfig.of(config, own)


@torch.no_grad()
def start_from(trainer: Trainer, sae: SAE) -> None:
    """The first step sees the very function that `sae` computes."""
    sae = unfold(sae, trainer.space.whitener)
    norms = sae.W_dec.norm(dim=1)
    # One factor for all leaves TopK's winners as they are.
    sae = sae.rescaled(norms if isinstance(sae.rule, Relu) else norms.mean().expand_as(norms))
    own = trainer.latents
    for weight, value in zip(
        trainer.weights, (sae.W_enc.T[own], sae.W_dec[own], sae.b_enc[own], sae.b_dec), strict=True
    ):
        weight.copy_(value)
