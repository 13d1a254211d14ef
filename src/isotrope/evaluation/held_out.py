"""The scores that close a training run."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isotrope.activations.from_model import ModelSource
from isotrope.activations.source import Source
from isotrope.activations.tap import Tap
from isotrope.errors import InputError
from isotrope.evaluation.model_loss import model_loss
from isotrope.evaluation.reconstruction import reconstruction
from isotrope.formats import load
from isotrope.sae import SAE

CE_TOKENS = 8192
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
) -> Iterator[dict[str, Any]]:
    """Scores each SAE as it was saved."""
    x, contexts = source.held_out(), source.held_out_contexts()
    tap = _tap(source, device) if with_model else "its study scores it"
    for saes in in_groups(load(folder, device) for folder in folders):
        losses: list[dict[str, Any]] = [{"ce_loss_score": None, "ce_skipped": tap}] * len(saes)
        if isinstance(tap, Tap) and contexts is not None:
            tokens = contexts[: max(CE_TOKENS // contexts.shape[1], 1)]
            figures = model_loss(saes, tap, source.exclusion, [(tokens, tap.read(tokens))], seed=0)
            losses = [{"ce_loss_score": float(each["ce_loss_score"][0])} for each in figures]
        for sae, loss in zip(saes, losses, strict=True):
            core = {
                name: float(draws[0])
                for name, draws in reconstruction(sae, x.split(2048), np.random.default_rng(0)).items()
            }
            scores = {"explained_variance": core["explained_variance"], "l0": core["l0"]}
            yield scores | {"dead_share": 1 - core["frac_alive"], **loss, "held_out_tokens": len(x)}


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
