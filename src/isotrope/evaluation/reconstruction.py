"""Explained variance, sparsity and the other core figures that need no model."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from isotrope.evaluation.intervals import Draws, ratio, resample_weights
from isotrope.sae import SAE

# Firing counts are resampled in this many groups of batches, to bound their memory.
COUNT_GROUPS = 64
_FREQUENCIES = {"frac_alive": 0.0, "freq_over_1_percent": 0.01, "freq_over_10_percent": 0.1}


def reconstruction(sae: SAE, batches: Iterable[Tensor], rng: np.random.Generator) -> dict[str, Draws]:
    """Each batch is [tokens, d] without excluded tokens. Batches are what the interval resamples."""
    rows: list[dict[str, float]] = []
    centres = []
    fired = torch.zeros(COUNT_GROUPS, sae.width, device=sae.device)
    for read, x in (sae.sides(batch.to(sae.device)) for batch in batches if len(batch)):
        code = sae.encode(read, sparse=True)
        fired[len(rows) % COUNT_GROUPS] += code.per_latent((code.values > 0).float())
        rows.append(_batch_means(x, sae.output(code, read), code.values))
        centres.append(x.mean(0).cpu())
    batch = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    draws = resample_weights(len(rows), rng)
    by_batch = draws / len(rows)
    by_token = draws * batch["tokens"] / (draws @ batch["tokens"])[:, None]

    offsets = torch.stack(centres).double().numpy()
    offsets -= offsets.mean(0)
    variance = by_token @ (batch["spread"] + (offsets**2).sum(1)) - ((by_token @ offsets) ** 2).sum(1)
    square = by_batch @ batch["square"]
    per_token = (
        "explained_variance_legacy",
        "l0",
        "l1",
        "mse",
        "cossim",
        "l2_norm_in",
        "l2_norm_out",
        "l2_ratio",
    )
    return {
        "explained_variance": 1 - ratio(by_token @ batch["error"], variance),
        # SAEBench's own formula, in which the mean is never subtracted.
        "explained_variance_uncentred": 1
        - ratio(by_batch @ batch["error"], square - (square / sae.d_out) ** 2),
        **{name: by_token @ batch[name] for name in per_token},
        "relative_reconstruction_bias": by_batch @ batch["bias"],
        **_frequencies(fired[: len(rows)].cpu().numpy(), batch["tokens"], rng),
    }


def _batch_means(x: Tensor, x_hat: Tensor, values: Tensor) -> dict[str, float]:
    error, spread = (x - x_hat).square().sum(1), (x - x.mean(0)).square().sum(1)
    norm_in, norm_out, overlap = x.norm(dim=1), x_hat.norm(dim=1), torch.linalg.vecdot(x, x_hat)
    means = {
        "error": error.mean(),
        "spread": spread.mean(),
        "square": norm_in.square().mean(),
        "explained_variance_legacy": (1 - error / spread).mean(),
        "l0": values.count_nonzero() / len(x),
        "l1": values.sum() / len(x),
        "mse": error.mean() / len(x),
        "cossim": (overlap / (norm_in * norm_out).clamp_min(1e-30)).mean(),
        "l2_norm_in": norm_in.mean(),
        "l2_norm_out": norm_out.mean(),
        "l2_ratio": (norm_out / norm_in).mean(),
        "bias": norm_out.square().mean() / overlap.mean(),
    }
    return dict(zip(means, torch.stack(list(means.values())).tolist(), strict=True)) | {"tokens": len(x)}


def _frequencies(fired: np.ndarray, tokens: np.ndarray, rng: np.random.Generator) -> dict[str, Draws]:
    weights = resample_weights(len(fired), rng).astype(np.float32)
    totals = weights @ np.bincount(np.arange(len(tokens)) % COUNT_GROUPS, tokens)
    counts = weights @ fired
    figures = {}
    for name, frequency in _FREQUENCIES.items():
        draws = (counts > frequency * totals[:, None]).mean(1)
        # A resample sees fewer distinct tokens and so fewer latents. Only its spread is of use.
        draws[1:] = (draws[1:] + draws[0] - np.median(draws[1:])).clip(0, 1)
        figures[name] = draws
    return figures
