"""Explained variance, sparsity and the other core figures that need no model."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from isotrope.evaluation.intervals import UNITS, Draws, for_units, ratio, resample_weights
from isotrope.kernels import SparseCode
from isotrope.sae import SAE

# Firing counts are resampled in fewer groups of documents, to bound their memory.
COUNT_GROUPS = 61
_FREQUENCIES = {"frac_alive": 0.0, "freq_over_1_percent": 0.01, "freq_over_10_percent": 0.1}
_MEANS = "explained_variance_legacy", "l0", "l1", "mse", "cossim", "l2_norm_in", "l2_norm_out", "l2_ratio"


def independent(batches: Iterable[Tensor]) -> Iterable[tuple[Tensor, Tensor]]:
    """For rows that are from no documents."""
    return ((x, torch.arange(len(x))) for x in batches)


def reconstruction(
    sae: SAE, batches: Iterable[tuple[Tensor, Tensor]], rng: np.random.Generator
) -> dict[str, Draws]:
    """Each batch is [tokens, d] without excluded tokens, and their documents, which intervals resample."""
    totals: dict[str, Tensor] = {}
    centre, offsets = None, torch.zeros(UNITS, sae.d_out, dtype=torch.float64)
    fired = torch.zeros(COUNT_GROUPS, sae.width, dtype=torch.int32, device=sae.device)
    group_sizes = torch.zeros(COUNT_GROUPS, dtype=torch.int64)
    for rows, documents in (batch for batch in batches if len(batch[0])):
        read, x = sae.sides(rows.to(sae.device))
        code = sae.encode(read, sparse=True)
        groups = (documents % COUNT_GROUPS).to(sae.device)
        fired.view(-1).index_add_(
            0, groups[code.tokens()] * sae.width + code.latents, (code.values != 0).int()
        )
        group_sizes += groups.bincount(minlength=COUNT_GROUPS).cpu()
        # Any point near the mean keeps the variance's digits.
        centre = x.mean(0) if centre is None else centre
        figures = _per_token(x, sae.output(code, read), code) | {"spread": (x - centre).square().sum(1)}
        units, places = (documents % UNITS).cpu().unique(return_inverse=True)
        members = torch.nn.functional.one_hot(places).T.to(x)
        offsets[units] += (members @ (x - centre)).cpu()
        for name, values in zip(figures, torch.stack(list(figures.values())).cpu().double(), strict=True):
            totals.setdefault(name, torch.zeros(UNITS, dtype=torch.float64)).index_add_(
                0, units[places], values
            )
    used = totals["tokens"] > 0
    weights = resample_weights(int(used.sum()), rng)
    sums = {name: weights @ each[used].numpy() for name, each in totals.items()}
    tokens, batch_count = sums["tokens"], sums["batches"]
    variance = sums["spread"] / tokens - ((weights @ offsets[used].numpy() / tokens[:, None]) ** 2).sum(1)
    error, square = sums["batch_error"] / batch_count, sums["batch_square"] / batch_count
    core = {
        "explained_variance": 1 - ratio(sums["error"] / tokens, variance),
        # SAEBench's own formula, in which the mean is never subtracted.
        "explained_variance_uncentred": 1 - ratio(error, square - (square / sae.d_out) ** 2),
        **{name: sums[name] / tokens for name in _MEANS},
        "relative_reconstruction_bias": sums["batch_bias"] / batch_count,
    }
    sizes = group_sizes[group_sizes > 0].numpy()
    frequencies = _frequencies(fired.cpu()[group_sizes > 0].numpy(), sizes, rng)
    return for_units(core, totals["tokens"][used].numpy()) | for_units(frequencies, sizes)


def _per_token(x: Tensor, x_hat: Tensor, code: SparseCode) -> dict[str, Tensor]:
    """SAEBench takes some figures as means over its batches. For those, each token has its share of one."""
    error, spread = (x - x_hat).square().sum(1), (x - x.mean(0)).square().sum(1)
    norm_in, norm_out, overlap = x.norm(dim=1), x_hat.norm(dim=1), torch.linalg.vecdot(x, x_hat)
    bias, ones = norm_out.square().mean() / overlap.mean(), x.new_ones(code.width, 1)
    return {
        "tokens": torch.ones_like(error),
        "error": error,
        "explained_variance_legacy": 1 - error / spread,
        "l0": code.with_values((code.values != 0).float()).times(ones)[:, 0],
        "l1": code.with_values(code.values.abs()).times(ones)[:, 0],
        "mse": error / len(x),
        "cossim": overlap / (norm_in * norm_out).clamp_min(1e-30),
        "l2_norm_in": norm_in,
        "l2_norm_out": norm_out,
        "l2_ratio": norm_out / norm_in,
        "batches": torch.full_like(error, 1 / len(x)),
        "batch_error": error / len(x),
        "batch_square": norm_in.square() / len(x),
        # To first order, so that the tokens' mean is the batch's ratio.
        "batch_bias": (bias + (norm_out.square() - bias * overlap) / overlap.mean()) / len(x),
    }


def _frequencies(fired: np.ndarray, tokens: np.ndarray, rng: np.random.Generator) -> dict[str, Draws]:
    weights = resample_weights(len(fired), rng).astype(np.float32)
    totals, counts = weights @ tokens, weights @ fired.astype(np.float32)
    figures = {}
    for name, frequency in _FREQUENCIES.items():
        draws = (counts > frequency * totals[:, None]).mean(1)
        # A resample sees fewer distinct tokens and so fewer latents. Only its spread is of use.
        draws[1:] = (draws[1:] + draws[0] - np.median(draws[1:])).clip(0, 1)
        figures[name] = draws
    return figures
