"""What splicing an SAE into an encoder does to its final output. This stands in for the CE loss score."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from isotrope.evaluation.intervals import UNITS, Draws, for_units, ratio, resample_weights

OUTPUT_HEADLINES = "output_explained_variance", "output_cosine", "class_token_cosine"


def output_sums(outputs: Iterator[Tensor], kept: Tensor) -> Tensor:
    """For each context: its kept tokens, their clean outputs' sum, and three sums for each output.

    The first of the [contexts, positions, d] `outputs` is the clean one.
    """
    clean = next(outputs).float()
    sums = [kept.sum(1), kept.any(1), (clean.square().sum(2) * kept).sum(1)]
    for output in outputs:
        cosines = cosine_similarity(output.float(), clean, dim=2)
        sums += [
            ((output - clean).square().sum(2) * kept).sum(1),
            (cosines * kept).sum(1),
            cosines[:, 0] * sums[1],
        ]
    return torch.cat([torch.stack(sums, 1), (clean * kept[..., None]).sum(1)], 1)


def output_figures(
    sums: Tensor, documents: list[Tensor], seed: int, saes: int, has_class_token: bool
) -> list[dict[str, Draws]]:
    """For each SAE."""
    units = sums.new_zeros(UNITS, sums.shape[1]).index_add_(0, torch.cat(documents) % UNITS, sums).numpy()
    units = units[units[:, 0] > 0]
    totals = (resample_weights(len(units), np.random.default_rng([seed, 1])) @ units).T
    (tokens, contexts, squares), of_saes, clean = np.split(totals, [3, 3 + 3 * saes])
    spread = squares - ratio((clean**2).sum(0), tokens)
    figures = (
        (1 - ratio(errors, spread), ratio(cosines, tokens), ratio(first_cosines, contexts))
        for errors, cosines, first_cosines in of_saes.reshape(saes, 3, -1)
    )
    names = OUTPUT_HEADLINES[: 2 + has_class_token]
    return [for_units(dict(zip(names, each, strict=False)), units[:, 0]) for each in figures]
