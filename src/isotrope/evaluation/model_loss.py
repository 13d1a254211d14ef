"""The CE loss score and KL divergence: what splicing an SAE into the model costs."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.divergence import loss_sums
from isotrope.activations.hooked_model import HookedModel
from isotrope.evaluation.intervals import UNITS, Draws, for_units, ratio, resample_weights
from isotrope.sae import SAE


class Scored(NamedTuple):
    tokens: Tensor  # [rows, positions]
    x: Tensor  # their activations
    documents: Tensor  # the key of each one's document


@torch.no_grad()
def model_loss(
    saes: Sequence[SAE], hooked: HookedModel, batches: Iterable[Scored], seed: int
) -> list[dict[str, Draws]]:
    """The SAEs share the clean pass."""
    floor = _Floor(hooked)
    rows, documents = [], []
    for tokens, x, own in batches:
        # A context counts for the document in its middle.
        documents.append(own[:, own.shape[1] // 2].cpu())
        tokens, x = tokens.to(hooked.device), x.to(hooked.device)
        kept, _ = hooked.kept(x, tokens)
        read, x = hooked.layout.inputs(x[kept]), hooked.layout.targets(x)
        # Excluded tokens pass through, since the SAE never saw their like.
        spliced = [
            x.index_put((kept,), sae.output(sae.encode(read, sparse=True), read).to(x.device)) for sae in saes
        ]
        size = hooked.contexts_at_once(tokens.shape[1])
        for part in (slice(start, start + size) for start in range(0, len(x), size)):
            rows.append(
                _sums(hooked, floor, tokens[part], kept[part], x[part], [each[part] for each in spliced])
            )
    sums = torch.cat(rows).cpu().double()  # [contexts, 2 + SAEs, losses, (positions, sum)]
    units = sums.new_zeros(UNITS, *sums.shape[1:]).index_add_(0, torch.cat(documents) % UNITS, sums).numpy()
    units = units[units[:, 0, -1, 0] > 0]
    totals = np.tensordot(resample_weights(len(units), np.random.default_rng([seed, 1])), units, 1)
    ce, ce_all_targets, kl = ratio(totals[..., 1], totals[..., 0]).T
    figures = (
        _ce_figures(ce, i)
        | {f"{name}_all_targets": draws for name, draws in _ce_figures(ce_all_targets, i).items()}
        | {"kl_div_score": 1 - ratio(kl[i], kl[1]), "kl_div_with_sae": kl[i], "kl_div_with_ablation": kl[1]}
        for i in range(2, 2 + len(saes))
    )
    return [for_units(each, units[:, 0, -1, 0]) for each in figures]


def _ce_figures(ce: np.ndarray, sae: int) -> dict[str, Draws]:
    clean, ablated = ce[:2]
    return {
        "ce_loss_score": ratio(ablated - ce[sae], ablated - clean),
        "ce_loss_increase": ce[sae] - clean,
        "ce_loss_with_sae": ce[sae],
        "ce_loss_without_sae": clean,
        "ce_loss_with_ablation": ablated,
    }


class _Floor:
    """Log-probabilities with zeros at the hook point. After a block they rarely depend on the tokens."""

    def __init__(self, hooked: HookedModel) -> None:
        self._hooked = hooked
        self._constant: Tensor | None = None
        self._checked = False

    def __call__(self, tokens: Tensor, x: Tensor) -> Tensor:
        if not self._checked:
            zeros, other = torch.zeros_like(x[:1]), (tokens[:1] + 1) % self._hooked.files.vocabulary.size
            one, two = self._hooked.logits(tokens[:1], zeros), self._hooked.logits(other, zeros)
            self._constant, self._checked = one.log_softmax(-1) if torch.equal(one, two) else None, True
        if self._constant is None:
            return self._hooked.logits(tokens, torch.zeros_like(x)).log_softmax(-1)
        return self._constant.expand(len(tokens), -1, -1)


def _sums(
    hooked: HookedModel, floor: _Floor, tokens: Tensor, kept: Tensor, x: Tensor, spliced: list[Tensor]
) -> Tensor:
    clean = hooked.logits(tokens, x).log_softmax(-1)
    probabilities, special = clean.exp(), hooked.exclusion.special_ids
    with_saes = (hooked.logits(tokens, each).log_softmax(-1) for each in spliced)
    sums = (
        torch.stack(loss_sums(clean, probabilities, logs, tokens, kept, special), 1)
        for logs in itertools.chain([clean, floor(tokens, x)], with_saes)
    )
    return torch.stack(list(sums), 1)
