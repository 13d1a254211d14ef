"""Scores on what a source has held out, which close a training run."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.exclusion import Exclusion
from isotrope.activations.from_model import ModelSource, held_out_side_by_side, share_passes
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.joint_model import hooked_at, model_files
from isotrope.activations.model_and_data import reopened
from isotrope.activations.source import Source
from isotrope.activations.stages import needs_stages
from isotrope.activations.store import Store
from isotrope.errors import InputError
from isotrope.evaluation.intervals import OF_PART
from isotrope.evaluation.model_loss import CE_HEADLINES, Scored, model_loss
from isotrope.evaluation.reconstruction import independent, reconstruction
from isotrope.formats import load
from isotrope.formats.common import unrecorded_data
from isotrope.media.item import SUFFIXES
from isotrope.resources import memory_of
from isotrope.sae import SAE
from isotrope.text.chats import ChatOptions
from isotrope.text.held_out import TrainedOn
from isotrope.text.padding import typical_count
from isotrope.whitening import Whitener

CE_TOKENS = 8192
DOMINANT_SHARE = 0.95
# Of the memory, for the SAEs that are scored at once.
GROUP_SHARE = 0.25


class HeldOut(NamedTuple):
    rows: Tensor
    row_documents: Tensor  # keys, or zeros where they are unknown
    contexts: Tensor | None
    token_documents: Tensor | None

    @classmethod
    def of(cls, source: Source, rows: Tensor | None = None) -> Self:
        """`rows` are its held-out ones, if those have been read."""
        rows, contexts = source.held_out() if rows is None else rows, source.held_out_contexts()
        unknown = (
            torch.zeros(len(rows), dtype=torch.int64),
            None if contexts is None else torch.zeros_like(contexts),
        )
        row_documents, token_documents = source.held_out_documents() or unknown
        return cls(rows, row_documents, contexts, token_documents)

    def without(self, trained_on: TrainedOn) -> Self | None:
        """None if too little is left."""
        if (new := torch.from_numpy(~trained_on.includes(self.row_documents.numpy()))).all():
            return self
        unseen = self._replace(rows=self.rows[new], row_documents=self.row_documents[new])
        if self.contexts is None or self.token_documents is None:
            return unseen if new.sum() > 1 else None
        new = torch.from_numpy(~trained_on.includes(self.token_documents.numpy())).all(1)
        return (
            unseen._replace(contexts=self.contexts[new], token_documents=self.token_documents[new])
            if new.any()
            else None
        )

    def model_batches(self, hooked: HookedModel, tokens: int) -> Iterator[Scored]:
        if self.contexts is not None and self.token_documents is not None:
            count = max(tokens // typical_count(self.contexts, hooked.files.vocabulary.padding), 1)
            size = max(min(CE_TOKENS // self.contexts.shape[1], 64), 1)
            for ids, documents in zip(
                self.contexts[:count].split(size), self.token_documents[:count].split(size), strict=True
            ):
                yield Scored(ids, hooked.read(ids), documents)


def in_groups(saes: Iterable[SAE], texts: int = 0) -> Iterator[list[SAE]]:
    """As many at once as memory allows, also for the pooled latents of a task with this many texts."""
    group, size, room = list[SAE](), 0, 0.0
    for sae in saes:
        room = room or GROUP_SHARE * min(memory_of(sae.device), memory_of(torch.device("cpu")))
        group.append(sae)
        if (size := size + sae.nbytes + 8 * texts * min(sae.width, 10_000)) >= room:
            yield group
            group, size = [], 0
    if group:
        yield group


def held_out_scores(
    folders: Mapping[Source, Sequence[Path]], device: torch.device, with_model: bool
) -> Iterator[tuple[Path, tuple[dict[str, Any], list[str]]]]:
    """Scores each SAE as it was saved, and says what the scores hide. Several sources are layers."""
    for source, rows in zip(folders, held_out_side_by_side(list(folders)), strict=True):
        share_passes([source])
        scores = _of_source(folders[source], source, HeldOut.of(source, rows), device, with_model)
        yield from zip(folders[source], scores, strict=True)


def _of_source(
    folders: Sequence[Path], source: Source, everything: HeldOut, device: torch.device, with_model: bool
) -> Iterator[tuple[dict[str, Any], list[str]]]:
    hooked = model_of(source, device) if with_model else "its study scores it"

    def trained_on(sae: SAE) -> list[int]:
        keys = everything.row_documents.unique().numpy()
        return keys[TrainedOn([sae.training_documents]).includes(keys)].tolist()

    for group in in_groups(load(folder, device) for folder in folders):
        # Only a fine-tuned SAE can have met this text. The others share the model's clean pass.
        for seen, alike in itertools.groupby(group, trained_on):
            saes, unseen = list(alike), everything.without(TrainedOn([np.array(seen, np.int64)]))
            held_out = unseen or everything
            for sae, loss in zip(saes, _losses(saes, hooked, held_out), strict=True):
                core = _core(sae, held_out.rows)
                scores: dict[str, Any] = {"explained_variance": core["explained_variance"], "l0": core["l0"]}
                scores |= {
                    "dead_share": 1 - core["frac_alive"],
                    **{name: value for name, value in loss.items() if OF_PART not in name},
                    "held_out_tokens": len(held_out.rows),
                }
                for key, value in (core | loss).items():
                    name, _, part = key.partition(OF_PART)
                    if part:
                        scores.setdefault("parts", {}).setdefault(part, {})[name] = value
                yield (
                    scores,
                    [
                        *_flattered(sae, source, unseen is None),
                        *_hidden_by_variance(sae, held_out.rows, source),
                    ],
                )


def _core(sae: SAE, x: Tensor) -> dict[str, float]:
    figures = reconstruction(sae, independent(x.split(2048)), np.random.default_rng(0))
    return {name: float(draws[0]) for name, draws in figures.items()}


def _losses(saes: list[SAE], hooked: HookedModel | str, held_out: HeldOut) -> list[dict[str, Any]]:
    if isinstance(hooked, str):
        return [{"ce_loss_score": None, "ce_skipped": hooked}] * len(saes)
    try:
        in_stages = not hooked.layout.is_joint and needs_stages(hooked)
        losses = model_loss(saes, hooked, held_out.model_batches(hooked, CE_TOKENS), 0, in_stages)
    except InputError as error:
        # The SAEs are trained and saved, whatever becomes of this figure.
        return _losses(saes, str(error), held_out)
    if not hooked.files.vocabulary.is_causal:
        skipped = {"ce_loss_score": None, "ce_skipped": "the model predicts no next token"}
        return [skipped | {key: float(draws[0]) for key, draws in figures.items()} for figures in losses]
    if np.isnan(losses[0]["ce_loss_without_sae"][0]):
        return _losses(saes, "no token that counts is followed by another", held_out)
    return [
        {key: float(draws[0]) for key, draws in figures.items() if key.partition(OF_PART)[0] in CE_HEADLINES}
        for figures in losses
    ]


def _flattered(sae: SAE, source: Source, all_seen: bool) -> Iterator[str]:
    if all_seen:
        yield "The SAE of --init was trained on what is held out here, so these scores flatter it."
    elif source.provenance.data_version > 1 and source.provenance.data in unrecorded_data(sae):
        yield "The SAE of --init may have been trained on this held-out text, so these scores may flatter it."


def _hidden_by_variance(sae: SAE, rows: Tensor, source: Source) -> Iterator[str]:
    """Explained variance says little where a few rows or a few directions hold most of the variance."""
    layout = source.layout
    if source.provenance.data_version == 1 and source.exclusion.max_norm:
        kept, counts = Exclusion.calibrated(layout.targets(rows), None, (), None).apply(rows, layout=layout)
        if counts.high_norm:
            yield (
                f"This data has an earlier release's limit on norms. Without its {counts.high_norm:,} "
                f"largest tokens, explained variance is {_core(sae, rows[kept])['explained_variance']:.4f}."
            )
    if not isinstance(sae.whitener, Whitener):
        return
    variances, order = sae.whitener.variances.sort(descending=True)
    shares = variances.cumsum(0) / variances.sum()
    if (count := int((shares < DOMINANT_SHARE).sum()) + 1) <= len(variances) / 20:
        rows, others = rows[:8192], sae.whitener.basis[order[count:]].T
        target, output = (
            layout.targets(rows).double() @ others,
            sae(layout.inputs(rows)).cpu().double() @ others,
        )
        explained = 1 - (output - target).square().sum() / (target - target.mean(0)).square().sum()
        yield (
            f"{shares[count - 1]:.2%} of the variance lies in {count} of the {len(variances)} directions. "
            f"In the others, explained variance is {explained:.4f}. "
            "If columns differ in their units, standardise them."
        )


def model_of(source: Source, device: torch.device) -> HookedModel | str:
    """The model, or why there is none."""
    if isinstance(source, ModelSource):
        return source.hooked
    origin = source.provenance
    if origin.model is None or origin.module is None:
        return "these activations come from no known model"
    try:
        if isinstance(source, Store) and origin.reads in SUFFIXES:
            hooked, contexts = reopened(source, str(device))
            contexts.held_out()  # It keeps the images or sounds behind the store's ids.
            return hooked
        second = origin.second and (origin.second["model"], origin.second["revision"])
        files = model_files(origin.model, origin.revision, ChatOptions(), second or None, None)
        hooked = hooked_at(files, origin.module, device, source.layout.transcodes, origin.input_module)
        hooked.front()  # A store is often trained on where its model is out of reach.
    except InputError as error:
        return str(error)
    hooked.exclusion = source.exclusion
    return hooked
