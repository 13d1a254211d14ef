"""What follows from the decoder alone: similar latents, and the output tokens that each moves."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from isotrope.kernels import kernels_for

_FINAL_NORMS = "final_layer_norm", "ln_f", "norm", "final_layernorm", "norm_f"
UNTRAINED_COSINE = 0.8
Ranking = tuple[list[list[int]], list[list[float]]]


def _largest(rows: Tensor, others: Tensor, count: int, bias: float = 0.0) -> Ranking:
    """For each row, the `others` with the largest products, as far as these are above −bias."""
    count = min(count, len(others))
    code = kernels_for(rows.device, torch.float32).top_k(
        rows, others, others.new_full((len(others),), bias), count
    )
    values, order = code.values.view(-1, count).sort(descending=True)
    return code.latents.view(-1, count).gather(1, order).tolist(), (values - bias).tolist()


@torch.no_grad()
def nearest(rows: Tensor, others: Tensor, count: int) -> Ranking:
    """By the cosine between decoder rows."""
    return _largest(normalize(rows), normalize(others), count, bias=2.0)


@torch.no_grad()
def moved_tokens(
    rows: Tensor, model: Any, readable: np.ndarray | None, count: int
) -> tuple[Ranking, Ranking] | None:
    """The ids whose logits each decoder row raises most and lowers most, as if no block lay between."""
    weight = model.get_output_embeddings().weight
    if weight.shape[1] != rows.shape[1]:
        return None
    norms = (
        getattr(part, name, None) for part in (model.base_model, model.get_decoder()) for name in _FINAL_NORMS
    )
    rows, dtype = normalize(rows) * rows.shape[1] ** 0.5, model.get_input_embeddings().weight.dtype
    if norm := next(filter(None, norms), None):
        rows = (
            norm(rows.to(weight.device, dtype))
            - norm(rows.new_zeros(rows[:1].shape).to(weight.device, dtype))
        ).float()
    ids = (
        torch.arange(len(weight)) if readable is None else torch.from_numpy(readable[readable < len(weight)])
    )
    unembedding = weight[ids.to(weight.device)].float()
    # What all logits share changes no probability.
    unembedding -= (mean := unembedding.mean(0))
    # Tokens that training never met end up where the rows past the vocabulary do, and would top many lists.
    if len(unused := weight[int(ids.max()) + 1 :]):
        direction = normalize(unused.float().mean(0) - mean, dim=0)
        trained = unembedding @ direction < UNTRAINED_COSINE * unembedding.norm(dim=1)
        ids, unembedding = ids[trained.cpu()], unembedding[trained]

    def ranked(sign: int) -> Ranking:
        places, gains = _largest(sign * rows, unembedding, count)
        return ids[torch.tensor(places)].tolist(), gains

    return ranked(1), ranked(-1)
