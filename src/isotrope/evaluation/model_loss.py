"""The CE loss score and KL divergence: what splicing an SAE into the model costs."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.divergence import loss_sums
from isotrope.activations.exclusion import Exclusion
from isotrope.activations.tap import Tap
from isotrope.evaluation.intervals import Draws, ratio, resample_weights
from isotrope.sae import SAE

# Consecutive contexts often share a document, so the interval resamples them in runs.
CONTEXTS_PER_UNIT = 4


@torch.no_grad()
def model_loss(
    saes: Sequence[SAE], tap: Tap, exclusion: Exclusion, batches: Iterable[tuple[Tensor, Tensor]], seed: int
) -> list[dict[str, Draws]]:
    """Each batch is token ids [rows, positions] with their activations. The SAEs share the clean pass."""
    floor = _Floor(tap)
    rows = []
    for tokens, x in batches:
        tokens, x = tokens.to(tap.device), x.to(tap.device)
        kept, _ = exclusion.apply(x, tokens)
        read, x = x[kept][:, : exclusion.input_columns or None], x[..., exclusion.input_columns :]
        # Excluded tokens pass through, since the SAE never saw their like.
        spliced = [
            x.index_put((kept,), sae.output(sae.encode(read, sparse=True), read).to(x.device)) for sae in saes
        ]
        size = tap.contexts_at_once(tokens.shape[1])
        for part in (slice(start, start + size) for start in range(0, len(x), size)):
            rows.append(
                _sums(tap, floor, tokens[part], kept[part], x[part], [each[part] for each in spliced])
            )
    sums = torch.cat(rows).cpu().double().numpy()  # [contexts, 2 + SAEs, (positions, CE, positions, KL)]
    units = np.add.reduceat(sums, np.arange(0, len(sums), CONTEXTS_PER_UNIT))
    totals = np.tensordot(resample_weights(len(units), np.random.default_rng([seed, 1])), units, 1)
    ce, kl = ratio(totals[..., 1], totals[..., 0]).T, ratio(totals[..., 3], totals[..., 2]).T
    return [
        {
            "ce_loss_score": ratio(ce[1] - ce[i], ce[1] - ce[0]),
            "ce_loss_with_sae": ce[i],
            "ce_loss_without_sae": ce[0],
            "ce_loss_with_ablation": ce[1],
            "kl_div_score": 1 - ratio(kl[i], kl[1]),
            "kl_div_with_sae": kl[i],
            "kl_div_with_ablation": kl[1],
        }
        for i in range(2, 2 + len(saes))
    ]


class _Floor:
    """Log-probabilities with zeros at the tap. After a block they rarely depend on the tokens."""

    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._constant: Tensor | None = None
        self._checked = False

    def __call__(self, tokens: Tensor, x: Tensor) -> Tensor:
        if not self._checked:
            zeros, other = torch.zeros_like(x[:1]), (tokens[:1] + 1) % self._tap.vocabulary.size
            one, two = self._tap.logits(tokens[:1], zeros), self._tap.logits(other, zeros)
            self._constant, self._checked = one.log_softmax(-1) if torch.equal(one, two) else None, True
        if self._constant is None:
            return self._tap.logits(tokens, torch.zeros_like(x)).log_softmax(-1)
        return self._constant.expand(len(tokens), -1, -1)


def _sums(tap: Tap, floor: _Floor, tokens: Tensor, kept: Tensor, x: Tensor, spliced: list[Tensor]) -> Tensor:
    clean = tap.logits(tokens, x).log_softmax(-1)
    per_context = partial(loss_sums, clean, clean.exp(), tokens=tokens, kept=kept)
    with_saes = (per_context(tap.logits(tokens, each).log_softmax(-1)) for each in spliced)
    return torch.stack([per_context(clean), per_context(floor(tokens, x)), *with_saes], 1)
