"""What splicing an SAE into the model costs: the CE loss score and KL divergence, or an encoder's output."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.divergence import loss_sums
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.joint_model import JointModel
from isotrope.activations.stages import Stages
from isotrope.evaluation.intervals import OF_PART, UNITS, Draws, for_units, mean_of, ratio, resample_weights
from isotrope.evaluation.output_change import OUTPUT_HEADLINES, output_figures, output_sums
from isotrope.formats.common import source_names
from isotrope.media.medium import Medium
from isotrope.sae import SAE, CrossLayerTranscoder
from isotrope.text.padding import fitted, token_ids

Logits = Callable[[Tensor, Tensor], Tensor]
CE_HEADLINES = "ce_loss_score", "ce_loss_increase"


class Scored(NamedTuple):
    tokens: Tensor  # [rows, positions]
    x: Tensor  # their activations
    documents: Tensor  # the key of each one's document


class _Spliced(NamedTuple):
    tokens: Tensor
    kept: Tensor
    documents: Tensor  # one for each row
    values: list[Tensor]  # at the hook point: the model's own, zeros unless it is an encoder, and each SAE's


def _spliced(saes: Sequence[SAE], hooked: HookedModel, batches: Iterable[Scored]) -> Iterator[_Spliced]:
    vocabulary = hooked.files.vocabulary
    for batch in batches:
        size = hooked.batch_tokens if isinstance(vocabulary, Medium) else batch.tokens.numel()
        for part in vocabulary.batches(batch.tokens, size):
            tokens, x, documents = (each[part].to(hooked.device) for each in batch)
            if isinstance(vocabulary, Medium):
                # The model also attends to the frames that pad a recording.
                x = hooked.read_whole(tokens)
                tokens = fitted(tokens, x.shape[1], vocabulary.padding)
            kept, _ = hooked.kept(x, tokens)
            read, x = hooked.layout.inputs(x[kept]), hooked.layout.targets(x)
            # Excluded tokens pass through, since the SAE never saw their like.
            outputs = (sae.output(sae.encode(read, sparse=True), read).to(x.device) for sae in saes)
            floor = [torch.zeros_like(x)] if vocabulary.is_causal else []
            values = [x, *floor, *(x.index_put((kept,), output) for output in outputs)]
            # A context counts for the document in its middle.
            yield _Spliced(tokens, kept, documents[:, documents.shape[1] // 2].cpu(), values)


@torch.no_grad()
def model_loss(
    saes: Sequence[SAE], hooked: HookedModel, batches: Iterable[Scored], seed: int, in_stages: bool = False
) -> list[dict[str, Draws]]:
    """The SAEs share the clean pass. `in_stages` holds all batches at once instead of all of the model.

    A crosscoder is spliced in at one layer or model at a time, and the whole's figures are their mean.
    """
    # What a cross-layer transcoder gives depends on its own earlier output, so it runs with the model.
    replacing = [sae for sae in saes if isinstance(sae, CrossLayerTranscoder)]
    spliced: Iterable[_Spliced] = _spliced([] if replacing else saes, hooked, batches)
    places: list[tuple[Logits, Logits]] = [
        (part.logits, _Floor(part)) for part in ([hooked] if replacing else hooked.parts)
    ]
    if in_stages:
        spliced, stages = list(spliced), Stages(hooked)
        stages.advance([(each.tokens, each.values) for each in spliced])
        places = [(stages.logits, stages.logits)]
    rows, documents, vocabulary = [list[Tensor]() for _ in places], [], hooked.files.vocabulary
    for tokens, kept, own, values in spliced:
        documents.append(own)
        size = max(hooked.logit_tokens // tokens.shape[1], 1)
        for ids, counted, *parts in zip(*(each.split(size) for each in (tokens, kept, *values)), strict=True):
            for place, (logits, floor) in enumerate(places):
                written = (x.chunk(len(places), -1)[place].contiguous() for x in parts)
                outputs = itertools.chain(
                    (
                        (floor if i == 1 and vocabulary.is_causal else logits)(ids, x)
                        for i, x in enumerate(written)
                    ),
                    (_all_replaced(sae, hooked, ids, counted) for sae in replacing),
                )
                special = hooked.exclusion.special_ids
                sums = (
                    _sums(outputs, ids, counted, special)
                    if vocabulary.is_causal
                    else output_sums(outputs, counted)
                )
                rows[place].append(sums)
    of_output = partial(output_figures, saes=len(saes), has_class_token=bool(vocabulary.leading_tokens))
    figures: Any = _figures if vocabulary.is_causal else of_output
    by_place = [figures(torch.cat(each).cpu().double(), documents, seed) for each in rows]
    return [_together(sae, own) for sae, *own in zip(saes, *by_place, strict=True)]


def _all_replaced(sae: CrossLayerTranscoder, hooked: HookedModel, tokens: Tensor, kept: Tensor) -> Tensor:
    """The logits with the transcoder in the place of all its MLPs at once."""
    total = torch.zeros(int(kept.sum()), sae.d_out, device=sae.device)

    def replacement(layer: int, x: Tensor, output: Tensor) -> Tensor:
        own, read = sae.layers[layer], x[kept]
        sae.add_output(total, layer, own.output(own.encode(read, sparse=True), read))
        return output.index_put((kept,), total.split(sae.d, 1)[layer].to(output.device))

    assert isinstance(hooked, JointModel)
    return hooked.replaced_logits(tokens, replacement)


def _together(sae: SAE, places: list[dict[str, Draws]]) -> dict[str, Draws]:
    if len(places) == 1:
        return places[0]
    headlines = [key for key in (*CE_HEADLINES, *OUTPUT_HEADLINES) if key in places[0]]
    named = dict(zip(source_names(sae), places, strict=True))
    each = {f"{key}{OF_PART}{name}": own[key] for key in headlines for name, own in named.items()}
    return {key: mean_of([own[key] for own in places]) for key in places[0]} | each


def _figures(sums: Tensor, documents: list[Tensor], seed: int) -> list[dict[str, Draws]]:
    """For each SAE. `sums` is [contexts, 2 + SAEs, losses, (positions, sum)]."""
    units = sums.new_zeros(UNITS, *sums.shape[1:]).index_add_(0, torch.cat(documents) % UNITS, sums).numpy()
    units = units[units[:, 0, -1, 0] > 0]
    totals = np.tensordot(resample_weights(len(units), np.random.default_rng([seed, 1])), units, 1)
    ce, ce_all_targets, kl = ratio(totals[..., 1], totals[..., 0]).T
    figures = (
        _ce_figures(ce, i)
        | {f"{name}_all_targets": draws for name, draws in _ce_figures(ce_all_targets, i).items()}
        | {"kl_div_score": 1 - ratio(kl[i], kl[1]), "kl_div_with_sae": kl[i], "kl_div_with_ablation": kl[1]}
        for i in range(2, sums.shape[1])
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
    """The logits with zeros at the hook point. After a block they rarely depend on the tokens."""

    def __init__(self, hooked: HookedModel) -> None:
        self._hooked = hooked
        self._constant: Tensor | None = None
        self._varies = False

    def __call__(self, tokens: Tensor, zeros: Tensor) -> Tensor:
        logits, length = self._hooked.logits, tokens.shape[1]
        if not self._varies and (self._constant is None or self._constant.shape[1] < length):
            other = (token_ids(tokens[:1]) + 1) % self._hooked.files.vocabulary.size
            self._constant = logits(tokens[:1], zeros[:1])
            self._varies = not torch.equal(self._constant, logits(other, zeros[:1]))
        if self._varies or self._constant is None:
            return logits(tokens, zeros)
        return self._constant[:, :length].expand(len(tokens), -1, -1)


def _sums(logits: Iterator[Tensor], tokens: Tensor, kept: Tensor, special: tuple[int, ...]) -> Tensor:
    """The first logits are the clean ones."""
    all_logs = (each.log_softmax(-1) for each in logits)
    clean = next(all_logs)
    probabilities = clean.exp()
    sums = (
        torch.stack(loss_sums(clean, probabilities, logs, tokens, kept, special), 1)
        for logs in itertools.chain([clean], all_logs)
    )
    return torch.stack(list(sums), 1)
