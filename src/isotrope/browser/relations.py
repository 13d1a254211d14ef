"""What follows from the decoder alone: similar latents, and the output tokens that each promotes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from isotrope.kernels import kernels_for
from isotrope.sae import SAE

_FINAL_NORMS = "final_layer_norm", "ln_f", "norm", "final_layernorm", "norm_f"
Ranking = tuple[list[list[int]], list[list[float]]]


def _largest(rows: Tensor, others: Tensor, count: int, bias: float = 0.0) -> Ranking:
    """For each row, the `others` with the largest products, as far as these are above −bias."""
    count = min(count, len(others))
    code = kernels_for(rows.device, torch.float32).top_k(
        rows, others, others.new_full((len(others),), bias), count
    )
    values, order = code.values.view(-1, count).sort(descending=True)
    return code.latents.view(-1, count).gather(1, order).tolist(), (values - bias).tolist()


def nearest(sae: SAE, other: SAE, count: int) -> Ranking:
    """By the cosine between raw-space decoder rows."""
    return _largest(normalize(sae.W_dec), normalize(other.W_dec), count, bias=2.0)


def promoted(sae: SAE, model: Any, count: int) -> list[list[int]]:
    """Through the final norm and the unembedding, as if no block lay between."""
    unembedding, rows = model.get_output_embeddings().weight, sae.W_dec
    if unembedding.shape[1] != sae.d_out:
        return [[] for _ in rows]
    norms = (
        getattr(part, name, None) for part in (model.base_model, model.get_decoder()) for name in _FINAL_NORMS
    )
    if norm := next(filter(None, norms), None):
        rows = normalize(rows) * sae.d_out**0.5
        rows = norm(rows) - norm(torch.zeros_like(rows[:1]))
    # What all logits share changes no probability.
    ids, gains = _largest(rows, unembedding - unembedding.mean(0), count)
    return [[i for i, gain in zip(*row, strict=True) if gain > 0] for row in zip(ids, gains, strict=True)]
