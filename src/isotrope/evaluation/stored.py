"""`eval --activations`: core figures on a store's held-out tokens, or on the user's own arrays."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.arrays import Blocks, array_files, in_memory, on_disk
from isotrope.activations.duplicates import MOST_RECORDED, as_documents
from isotrope.activations.exclusion import Exclusion
from isotrope.activations.store import Store, store_in
from isotrope.config import EvalConfig
from isotrope.errors import InputError
from isotrope.evaluation.held_out import HeldOut, model_of
from isotrope.evaluation.intervals import estimates
from isotrope.evaluation.metrics import of_tokens
from isotrope.evaluation.model_loss import model_loss
from isotrope.evaluation.reconstruction import reconstruction
from isotrope.evaluation.scoring import Scores, describe
from isotrope.evaluation.target import check_layout, norm_limits
from isotrope.fingerprints import same_content
from isotrope.sae import SAE
from isotrope.text.held_out import TrainedOn

_ALL_SEEN = "all of these activations were trained on; give --activations others"


def score_stored(
    saes: dict[str, SAE], config: EvalConfig, given: Any, trained_on: TrainedOn
) -> Iterator[Scores]:
    """`given` is a tensor or an array from Python."""
    if unused := config.changed("model", "layer", "revision", "data", "tasks", "context", "references"):
        raise InputError(f"{unused[0]} has no effect with --activations; leave it out")
    if not (metrics := of_tokens(config.metrics)):
        raise InputError("activations have no texts, so they give only core figures and your own metrics")
    if folder := store_in(config.activations):
        yield from _on_store(saes, Store(folder), config, metrics, trained_on)
        return
    blocks = Blocks(
        list(map(on_disk, array_files(config.activations))) if given is None else [in_memory(given)]
    )
    # Where an SAE records only some of its rows, just those that it held out are surely new to it.
    held_out = (
        sae.metadata.get("isotrope", {}).get("held_out_rows") for sae in saes.values() if _records_a_part(sae)
    )
    tokens = min([config.tokens, *filter(None, held_out)])
    chosen = blocks.held_out_first()[: -(-tokens // blocks.block_rows)]
    for name, sae in saes.items():
        if sae.layout.columns != blocks.d:
            raise InputError(
                f"{name} takes rows of {sae.layout.columns} columns, but the activations have {blocks.d}"
            )
        batches = _within_limit(sae, _unseen_blocks(blocks, chosen, trained_on), config)
        scores = Scores(name, describe(sae), skipped={"the CE loss score": "arrays come with no model"})
        scores.metrics = estimates(
            reconstruction(sae, batches, np.random.default_rng([config.seed, 0]), metrics)
        )
        if sae.training_documents is None and sae.metadata.get("isotrope", {"model": True})["model"] is None:
            scores.notes.append(
                f"{name} does not record which rows it was trained on; they may be among these."
            )
        yield scores


def _records_a_part(sae: SAE) -> bool:
    return sae.training_documents is not None and len(sae.training_documents) >= MOST_RECORDED / 2


def _unseen_blocks(
    blocks: Blocks, chosen: np.ndarray, trained_on: TrainedOn
) -> Iterator[tuple[Tensor, Tensor]]:
    """Neighbouring rows may be from one document, so a block stands for one."""
    found, at_once = 0, 8192 // blocks.block_rows
    for start in range(0, len(chosen), at_once):
        rows = blocks.read(chosen[start : start + at_once], torch.device("cpu"))
        new = torch.from_numpy(~trained_on.includes(as_documents(rows)))
        if new.any():
            found += 1
            yield rows[new], (start + torch.arange(len(rows)) // blocks.block_rows)[new]
    if not found:
        raise InputError(_ALL_SEEN if len(chosen) else "the activations have no rows")


def _within_limit(
    sae: SAE, batches: Iterator[tuple[Tensor, Tensor]], config: EvalConfig
) -> Iterator[tuple[Tensor, Tensor]]:
    exclusion, (own, ratio) = None, norm_limits(sae, config)
    for rows, documents in batches:
        if exclusion is None:
            targets = sae.layout.targets(rows)
            exclusion = Exclusion.calibrated(targets, None, (), ratio, sae.layout.sources).at_most(own)
        kept, _ = exclusion.apply(rows, layout=sae.layout)
        yield rows[kept], documents[kept]


def _on_store(
    saes: dict[str, SAE], store: Store, config: EvalConfig, metrics: Sequence[str], trained_on: TrainedOn
) -> Iterator[Scores]:
    if (held_out := HeldOut.of(store).without(trained_on)) is None:
        raise InputError(_ALL_SEEN)
    for name, sae in saes.items():
        check_layout(sae, name, store.layout, str(store.folder))
        check_origin(sae, name, store, config.transfer)
    hooked = model_of(store, next(iter(saes.values())).device) if "core" in metrics else ""
    for name, sae in saes.items():
        rows, documents = (
            each[: config.tokens].split(2048) for each in (held_out.rows, held_out.row_documents)
        )
        batches = _within_limit(sae, zip(rows, documents, strict=True), config)
        figures = reconstruction(sae, batches, np.random.default_rng([config.seed, 0]), metrics)
        scores = Scores(name, describe(sae) | {"module": store.provenance.module})
        if isinstance(hooked, str):
            scores.skipped |= {"the CE loss score": hooked} if hooked else {}
        else:
            hooked.exclusion = store.exclusion.at_most(norm_limits(sae, config)[0])
            figures |= model_loss(
                [sae], hooked, held_out.model_batches(hooked, config.ce_tokens), config.seed
            )[0]
        scores.metrics = estimates(figures)
        yield scores


def check_origin(sae: SAE, name: str, store: Store, transfer: bool) -> None:
    ours, origin = sae.metadata.get("isotrope", {}), store.provenance
    seconds = [
        each.get("model_content") or each.get("revision")
        for each in (ours.get("second"), origin.second)
        if each
    ]
    if not transfer and len(set(seconds)) > 1:
        raise InputError(
            f"{name} had another second model than {store.folder}; add --transfer if that is meant"
        )
    for key in () if transfer else ("module", "model_content", "revision"):
        if (
            ours.get(key)
            and getattr(origin, key)
            and not same_content(*sorted(map(str, [ours[key], getattr(origin, key)]), key=len))
        ):
            what = (
                f"{ours[key]}, not {origin.module}"
                if key == "module"
                else f"another model than {store.folder} is from"
            )
            raise InputError(f"{name} was trained on {what}; add --transfer if that is meant")
