"""Which of a crosscoder's latents belong to one of two models alone (Minder et al., 2025).

Decoder norms suggest it, and latent scaling checks it against the activations. All is in the shared whitened
space.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from isotrope.analysis.passages import Passages
from isotrope.kernels import kernels_for
from isotrope.sae import Crosscoder

BASE, TUNED, CHANGED, SHARED, UNCONFIRMED, RARE = KINDS = (
    "base only",
    "tuned only",
    "changed",
    "shared",
    "unconfirmed",
    "rare",
)
# The paper's limits, on Δ and on the two ratios.
ONE_SIDED, ERROR_RATIO, RECONSTRUCTION_RATIO = 0.9, 0.2, 0.5
# A latent has changed if its rows are this far apart, and the activations show this much of that difference.
CHANGED_FROM, SHOWN_SHARE = 0.5, 0.5
FEWEST_FIRINGS = 10


@dataclass(frozen=True)
class LatentDifference:
    latent: int
    kind: str  # one of `KINDS`
    rate: float  # the share of tokens on which it fires
    delta: float  # Δ: 0 if only the base model has a decoder row, and 1 if only the tuned one
    error_ratio: float  # ν for the error without this latent: the other model's over its own model's
    reconstruction_ratio: float  # ν for the reconstruction
    change: float  # the distance between its rows, over the longer one's norm
    weight: float  # the sum of the squares of what it adds to one model and not to the other, per token


class _Sums(NamedTuple):
    """Over tokens, for each latent f."""

    firings: Tensor
    squares: Tensor  # f²
    reconstruction: Tensor  # [width, 2·d] f·(x̂ − mean)
    error: Tensor  # f·(x − x̂)


class LatentScaling:
    def __init__(self, sae: Crosscoder) -> None:
        assert sae.whitener is not None
        self._sae, self._whitener, self.tokens = sae, sae.whitener, 0
        self._sums = _Sums(
            *torch.zeros(2, sae.width).to(sae.device), *torch.zeros(2, *sae.W_dec.shape).to(sae.device)
        )

    def add(self, passages: Passages) -> Passages:
        """Returns them, for the next reader."""
        code, kernels = passages.code(self._sae), kernels_for(self._sae.device, torch.float32)
        x_hat = self._sae.decode(code)
        targets = x_hat - self._whitener.mean.to(x_hat), passages.x - x_hat
        counts = code.per_latent(torch.ones_like(code.values), code.values.square())
        products = (kernels.transposed_matmul(code, each) for each in targets)
        for total, part in zip(self._sums, (*counts, *products), strict=True):
            total += part
        self.tokens += len(passages.x)
        return passages

    def _whitened(self, rows: Tensor) -> Tensor:
        """[width, 2, d]."""
        return (rows.cpu().double() @ self._whitener.matrix.T).unflatten(1, (2, -1))

    def differences(self) -> list[LatentDifference]:
        firings, squares = self._sums.firings.cpu(), self._sums.squares.cpu().double()
        decoders, reconstruction, error = map(self._whitened, (self._sae.W_dec, *self._sums[2:]))
        norms = decoders.norm(dim=2)
        longest, own = norms.max(1)
        delta = (1 + (norms[:, 1] - norms[:, 0]) / longest) / 2
        row = decoders[torch.arange(len(own)), own]

        def ratio(target: Tensor) -> Tensor:
            """β = Σ f·(row·y) / (‖row‖²·Σ f²) for each model's y. The divisor cancels."""
            betas = (target @ row[:, :, None])[..., 0]
            return (betas.gather(1, 1 - own[:, None]) / betas.gather(1, own[:, None]))[:, 0]

        ratios = ratio(error + squares[:, None, None] * decoders), ratio(reconstruction)
        gap, real_gap = decoders.diff(dim=1)[:, 0], (reconstruction + error).diff(dim=1)[:, 0]
        weight = gap.square().sum(1) * squares
        shown = (gap * real_gap).sum(1) / weight
        figures = firings / self.tokens, delta, *ratios, gap.norm(dim=1) / longest, weight / self.tokens
        rows = zip(
            firings.tolist(), shown.tolist(), *(each.nan_to_num().tolist() for each in figures), strict=True
        )
        return [
            LatentDifference(latent, _kind(count, share, *own[1:5]), *own)
            for latent, (count, share, *own) in enumerate(rows)
        ]


def _kind(
    firings: float, shown: float, delta: float, error_ratio: float, reconstruction_ratio: float, change: float
) -> str:
    if firings < FEWEST_FIRINGS:
        return RARE
    one_sided = max(delta, 1 - delta) > ONE_SIDED
    if one_sided and error_ratio < ERROR_RATIO and reconstruction_ratio < RECONSTRUCTION_RATIO:
        return TUNED if delta > 0.5 else BASE
    if change < CHANGED_FROM:
        return SHARED
    return CHANGED if shown > SHOWN_SHARE else UNCONFIRMED
