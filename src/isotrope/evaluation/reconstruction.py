"""Explained variance, sparsity and the other core figures that need no model."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from isotrope.errors import InputError
from isotrope.evaluation.intervals import OF_PART, UNITS, Draws, for_units, mean_of, ratio, resample_weights
from isotrope.evaluation.metrics import TOKEN_METRICS, Encoded
from isotrope.formats.common import source_names
from isotrope.kernels import SparseCode
from isotrope.sae import SAE, CrossLayerTranscoder

# Firing counts are resampled in fewer groups of documents, to bound their memory.
COUNT_GROUPS = 127
_FREQUENCIES = {"frac_alive": 0.0, "freq_over_1_percent": 0.01, "freq_over_10_percent": 0.1}
_MEANS = "l0", "l1", "mse", "cossim", "l2_norm_in", "l2_norm_out", "l2_ratio"


def independent(batches: Iterable[Tensor]) -> Iterable[tuple[Tensor, Tensor]]:
    """For rows that are from no documents."""
    return ((x, torch.arange(len(x))) for x in batches)


class TokenFigures:
    """Sums over the documents of all tokens that are added. Documents are what intervals resample."""

    def __init__(self, sae: SAE, metrics: Sequence[str] = ("core",)) -> None:
        self.sae, self._with_core = sae, "core" in metrics
        self._own = {name: TOKEN_METRICS[name] for name in metrics if name in TOKEN_METRICS}
        self._sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(UNITS, dtype=torch.float64))
        self._centre: Tensor | None = None  # any point near the mean keeps the variance's digits
        self._offsets = torch.zeros(UNITS, sae.d_out, dtype=torch.float64)
        self._fired = torch.zeros(COUNT_GROUPS, sae.width, dtype=torch.int32, device=sae.device)
        self._group_sizes = torch.zeros(COUNT_GROUPS, dtype=torch.int64)

    @torch.no_grad()
    def add(self, rows: Tensor, documents: Tensor) -> None:
        """A batch without excluded tokens, and the key of each one's document."""
        if not len(rows):
            return
        sae, rows = self.sae, rows.to(self.sae.device)
        x, target = sae.layout.inputs(rows), sae.layout.targets(rows)
        code = sae.encode(x, sparse=True)
        groups = (documents % COUNT_GROUPS).to(sae.device)
        self._fired.view(-1).index_add_(
            0, groups[code.tokens()] * sae.width + code.latents, (code.values != 0).int()
        )
        self._group_sizes += groups.bincount(minlength=COUNT_GROUPS).cpu()

        self._centre = target.mean(0) if self._centre is None else self._centre
        batch, centred = Encoded(sae, x, target, code, sae.output(code, x)), target - self._centre
        figures = _per_token(target, batch.x_hat, code) | {"spread": centred.square().sum(1)}
        if sae.layout.is_joint:
            figures |= _per_source(sae, (target - batch.x_hat).square(), centred.square(), code)
        for name, metric in self._own.items():
            values = figures[f"own {name}"] = metric(batch)
            if not isinstance(values, Tensor) or values.shape != (len(x),):
                raise InputError(f"the metric {name} must give a tensor with one number for each token")
        units = (documents % UNITS).cpu()
        for name, values in figures.items():
            self._sums[name].index_add_(0, units, values.cpu().double())
        present, places = units.unique(return_inverse=True)
        self._offsets[present] += (torch.nn.functional.one_hot(places).T.to(centred) @ centred).cpu()

    def draws(self, rng: np.random.Generator) -> dict[str, Draws]:
        sizes = self._sums["tokens"]
        if not sizes.any():
            raise InputError("no tokens are left to score; all are special or over the limit on norms")
        weights = resample_weights(int(sizes.count_nonzero()), rng)
        sums = {name: weights @ each[sizes > 0].numpy() for name, each in self._sums.items()}
        tokens, batches = sums["tokens"], sums["batches"]
        own = for_units({name: sums[f"own {name}"] / tokens for name in self._own}, sizes.numpy())
        if not self._with_core:
            return own
        mean_offset = weights @ self._offsets[sizes > 0].numpy() / tokens[:, None]
        variance = sums["spread"] / tokens - (mean_offset**2).sum(1)
        error, square = sums["batch_error"] / batches, sums["batch_square"] / batches
        core = {
            "explained_variance": 1 - ratio(sums["error"] / tokens, variance),
            # SAEBench's own formula, in which the mean is never subtracted.
            "explained_variance_uncentred": 1 - ratio(error, square - (square / self.sae.d_out) ** 2),
            "explained_variance_legacy": 1 - ratio(sums["error_over_spread"], sums["has_spread"]),
            **{name: sums[name] / tokens for name in _MEANS},
            "relative_reconstruction_bias": sums["batch_bias"] / batches,
        }
        if self.sae.layout.is_joint:
            core |= _of_sources(self.sae, sums, mean_offset)
        used = self._group_sizes > 0
        frequencies = _frequencies(self._fired.cpu()[used].numpy(), self._group_sizes[used].numpy(), rng)
        # Ours come last, so that a user's metric cannot pass for one of them.
        return own | for_units(core, sizes.numpy()) | for_units(frequencies, self._group_sizes.numpy())


def reconstruction(
    sae: SAE,
    batches: Iterable[tuple[Tensor, Tensor]],
    rng: np.random.Generator,
    metrics: Sequence[str] = ("core",),
) -> dict[str, Draws]:
    figures = TokenFigures(sae, metrics)
    for rows, documents in batches:
        figures.add(rows, documents)
    return figures.draws(rng)


def _per_token(x: Tensor, x_hat: Tensor, code: SparseCode) -> dict[str, Tensor]:
    """SAEBench takes some figures as means over its batches. For those, each token has its share of one."""
    error, spread = (x - x_hat).square().sum(1), (x - x.mean(0)).square().sum(1)
    norm_in, norm_out, overlap = x.norm(dim=1), x_hat.norm(dim=1), torch.linalg.vecdot(x, x_hat)
    bias, ones = norm_out.square().mean() / overlap.mean(), x.new_ones(code.width, 1)
    return {
        "tokens": torch.ones_like(error),
        "error": error,
        # A token that is its batch's mean, as a lone one is, has no ratio.
        "has_spread": (spread > 0).float(),
        "error_over_spread": torch.where(spread > 0, error / spread, 0),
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


def _per_source(sae: SAE, errors: Tensor, spreads: Tensor, code: SparseCode) -> dict[str, Tensor]:
    """For each token and each layer or model, from the squares in each column."""
    sums = {"error": errors, "spread": spreads}
    sums = {name: each.unflatten(1, (sae.layout.sources, -1)).sum(2) for name, each in sums.items()}
    if isinstance(sae, CrossLayerTranscoder):
        widths = torch.tensor(sae.starts, device=sae.device).diff()
        layer_of = torch.eye(len(widths), device=sae.device).repeat_interleave(widths, 0)
        sums["l0"] = code.with_values((code.values != 0).float()).times(layer_of)
    return {f"{name} {i}": own for name, each in sums.items() for i, own in enumerate(each.T)}


def _of_sources(sae: SAE, sums: dict[str, np.ndarray], mean_offset: np.ndarray) -> dict[str, Draws]:
    """The whole's explained variance is the mean of theirs, or the largest activations would decide it."""
    names, tokens, explained, l0 = source_names(sae), sums["tokens"], {}, {}
    for i, (name, offset) in enumerate(zip(names, np.split(mean_offset, len(names), 1), strict=True)):
        variance = sums[f"spread {i}"] / tokens - (offset**2).sum(1)
        explained[f"explained_variance{OF_PART}{name}"] = 1 - ratio(sums[f"error {i}"] / tokens, variance)
        if sae.layout.cross_layer:
            l0[f"l0{OF_PART}{name}"] = sums[f"l0 {i}"] / tokens
    return {"explained_variance": mean_of(list(explained.values()))} | explained | l0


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
