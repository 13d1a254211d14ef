"""The scores that close a training run."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.exclusion import Exclusion
from isotrope.activations.from_model import ModelSource
from isotrope.activations.source import Source
from isotrope.activations.tap import Tap
from isotrope.errors import InputError
from isotrope.evaluation.model_loss import Scored, model_loss
from isotrope.evaluation.reconstruction import reconstruction
from isotrope.formats import load
from isotrope.sae import SAE
from isotrope.text.held_out import TrainedOn

CE_TOKENS = 8192
DOMINANT_SHARE = 0.95
# Of SAE weights that are scored at once.
GROUP_BYTES = 2**30


def in_groups(saes: Iterable[SAE]) -> Iterator[list[SAE]]:
    group: list[SAE] = []
    for sae in saes:
        group.append(sae)
        if sum(2 * each.W_enc.nbytes for each in group) >= GROUP_BYTES:
            yield group
            group = []
    if group:
        yield group


def held_out_scores(
    folders: Sequence[Path], source: Source, device: torch.device, with_model: bool
) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Scores each SAE as it was saved, and says what the scores hide."""
    all_rows, all_contexts, documents = (
        source.held_out(),
        source.held_out_contexts(),
        source.held_out_documents(),
    )
    tap = _tap(source, device) if with_model else "its study scores it"
    for group in in_groups(load(folder, device) for folder in folders):
        # Only a fine-tuned SAE can have met this text. The others share the model's clean pass.
        for seen, alike in itertools.groupby(group, lambda sae: _seen(sae, documents)):
            saes, x, contexts, caveats = list(alike), all_rows, all_contexts, []
            if seen and documents and contexts is not None:
                rows, tokens = (torch.isin(each, torch.tensor(seen)) for each in documents)
                if tokens.any(1).all():
                    caveats.append(
                        "The SAE of --init was trained on this held-out text, so these scores flatter it."
                    )
                else:
                    x, contexts = x[~rows], contexts[~tokens.any(1)]
            for sae, loss in zip(saes, _losses(saes, tap, source, contexts), strict=True):
                core = _core(sae, x)
                scores = {"explained_variance": core["explained_variance"], "l0": core["l0"]}
                scores |= {"dead_share": 1 - core["frac_alive"], **loss, "held_out_tokens": len(x)}
                yield scores, [*caveats, *_hidden_by_variance(sae, x, source)]


def _seen(sae: SAE, documents: tuple[Tensor, Tensor] | None) -> list[int]:
    keys = documents[1].unique().numpy() if documents else np.empty(0, np.int64)
    return keys[TrainedOn([sae.training_documents]).includes(keys)].tolist()


def _core(sae: SAE, x: Tensor) -> dict[str, float]:
    batches = ((rows, torch.zeros(len(rows), dtype=torch.int64)) for rows in x.split(2048))
    return {
        name: float(draws[0])
        for name, draws in reconstruction(sae, batches, np.random.default_rng(0)).items()
    }


def _losses(saes: list[SAE], tap: Tap | str, source: Source, contexts: Tensor | None) -> list[dict[str, Any]]:
    if isinstance(tap, str) or contexts is None:
        return [{"ce_loss_score": None, "ce_skipped": tap}] * len(saes)
    tokens = contexts[: max(CE_TOKENS // contexts.shape[1], 1)]
    batch = Scored(tokens, tap.read(tokens), torch.zeros_like(tokens))
    return [
        {name: float(figures[name][0]) for name in ("ce_loss_score", "ce_loss_increase")}
        for figures in model_loss(saes, tap, source.exclusion, [batch], seed=0)
    ]


def _hidden_by_variance(sae: SAE, x: Tensor, source: Source) -> Iterator[str]:
    """Explained variance says little where a few rows or a few directions hold most of the variance."""
    if source.provenance.data_version == 1 and source.exclusion.max_norm:
        kept, counts = Exclusion.calibrated(x, None, (), None, source.exclusion.input_columns).apply(x)
        if counts.high_norm:
            yield (
                f"This data has an earlier release's limit on norms. Without its {counts.high_norm:,} "
                f"largest tokens, explained variance is {_core(sae, x[kept])['explained_variance']:.4f}."
            )
    if sae.whitener is None:
        return
    variances, order = sae.whitener.variances.sort(descending=True)
    count = int((variances.cumsum(0) < DOMINANT_SHARE * variances.sum()).sum()) + 1
    if count <= len(variances) / 20:
        read, target = sae.sides(x[:8192].to(sae.device))
        rest = sae.whitener.basis[order[count:]].T
        error, spread = (each.cpu().double() @ rest for each in (sae(read) - target, target - target.mean(0)))
        share, explained = (
            variances[:count].sum() / variances.sum(),
            1 - error.square().sum() / spread.square().sum(),
        )
        yield (
            f"{share:.2%} of the variance lies in {count} of the {len(variances)} directions. In the others, "
            f"explained variance is {explained:.4f}. If columns differ in their units, standardise them."
        )


def _tap(source: Source, device: torch.device) -> Tap | str:
    """The model, or why there is none."""
    if isinstance(source, ModelSource):
        return source.tap
    model, module = source.provenance.model, source.provenance.module
    if model is None or module is None:
        return "these activations come from no known model"
    try:
        tap = Tap(model, module, device, source.provenance.revision, bool(source.exclusion.input_columns))
        tap.model  # noqa: B018  # A store is often trained on where its model is out of reach.
    except InputError as error:
        return str(error)
    return tap
