"""`isotrope collect`: run a model over text and store its activations."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from isotrope.activations.coding import Coding
from isotrope.activations.exclusion import TokenCounts
from isotrope.activations.from_model import ModelSource, held_out_side_by_side, sources_side_by_side
from isotrope.activations.model_and_data import text_identity, with_layers_listed
from isotrope.activations.source import Origins, shared_chunks, training_documents
from isotrope.activations.store import CODING, HELD_OUT, RECORD, Store, shard_path, whitener_of, write_shard
from isotrope.config import INCIDENTAL, CollectConfig
from isotrope.errors import InputError
from isotrope.jobs import JobFolder
from isotrope.progress import Progress, note
from isotrope.resources import check_disk
from isotrope.tensor_files import write_tensors
from isotrope.text.held_out import write_document_keys
from isotrope.world import world

SHARD_BYTES = 2**27


class Stores(dict[Any, Store]):
    """One store for each layer."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.values()))


def collect(config: CollectConfig | None = None, /, **options: Any) -> Any:
    """Store activations for `train(activations=...)`.

    Returns the `Store`; for several layers, a dict of them by layer.
    """
    config = with_layers_listed(CollectConfig.continued(config, options))
    layers = config.per_layer()
    stores = Stores(zip((each.layer for each in layers), collect_layers(layers), strict=True))
    return stores if config.is_per_layer else next(iter(stores.values()))


def collect_layers(layers: Sequence[CollectConfig]) -> list[Store]:
    """Of configs that differ in their layer and folder alone, from one pass."""
    config, identity = layers[0], text_identity(layers[0])
    folders = [
        JobFolder(each.out, RECORD, each.as_json(exclude=INCIDENTAL) | identity, config.defaults())
        for each in layers
    ]
    if not all(folder.finished for folder in folders):
        # Finished layers are opened too, so that the precision is the one that they were given.
        writers = map(_Writer, folders, sources_side_by_side(layers), layers)
        _write([writer for writer in writers if not writer.folder.finished], config)
    stores = [Store(each.out) for each in layers]
    if (stored := min(store.counts.kept for store in stores)) < config.tokens:
        note(f"The data ended after {stored:,} of the {config.tokens:,} tokens asked for.")
    return stores


class _Writer:
    """Writes one layer's shards, a chunk at a time."""

    def __init__(self, folder: JobFolder, source: ModelSource, config: CollectConfig) -> None:
        self.folder, self.source, self.config, self.tokens = folder, source, config, config.tokens
        source.keeps_origins = True

    def _coding(self) -> tuple[Coding, float]:
        """With its error. A store that has shards stays in int8, or out of it."""
        record, (smallest, error) = self.folder.record, self.source.calibration.codings[0]
        if not record.get("shards") and self.source.provenance.data_version > 1:
            return smallest, error
        if not (whitener := whitener_of(self.folder.path, record)):
            return next(each for each in self.source.calibration.codings if not each[0].whitener)
        if not smallest.whitener:
            raise InputError(f"{self.folder.path} is in int8, which is too coarse on this device")
        return Coding(torch.int8, whitener), error

    def bytes_missing(self) -> int:
        stored = self.folder.record.get("counts", {}).get("kept", 0)
        return (self.tokens - stored) * self._coding()[0].row_bytes(self.source.layout.columns)

    def begin(self) -> None:
        self.coding, error = self._coding()
        provenance = asdict(replace(self.source.provenance, precision_error=error))
        if not self.folder.record.get("shards"):
            description: dict[str, Any] = {
                "provenance": provenance,
                "exclusion": self.source.exclusion.stored(self.source.layout),
                **self.source.provenance.model_folders(self.folder.path),
                "dtype": str(self.coding.dtype).removeprefix("torch."),
            }
            self.folder.update(
                **self.config.for_record(self.folder.path), **description, shards=0, chunks=0, counts={}
            )
            if whitener := self.coding.whitener:
                path = self.folder.path / CODING
                self.folder.world.by_leader(lambda: write_tensors(path, whitener.tensors()))
        elif error > self.folder.record["provenance"]["precision_error"]:
            # Continued on other hardware, a store is as good as its worst part.
            self.folder.update(provenance=provenance)
        self.counts, self.chunk = TokenCounts(**self.folder.record["counts"]), self.folder.record["chunks"]
        self.done = self.counts.kept == self.tokens
        self._chunks = shared_chunks(
            partial(self.source.chunks, epochs=1), self.chunk, self.source.hooked.device
        )
        self._shard: list[Tensor] = []
        self._origins: list[Origins] = []
        self._items: dict[int, tuple[str, int]] = {}

    def advance(self) -> None:
        if chunk := next(self._chunks, None):
            self._shard.append(chunk.rows[: self.tokens - self.counts.kept])
            if origins := chunk.origins:
                self._origins.append(origins._replace(places=origins.places[: len(self._shard[-1])]))
            self._items |= chunk.items or {}
            self.counts += replace(chunk.counts, kept=len(self._shard[-1]))
            self.chunk += 1
        self.done = not chunk or self.counts.kept == self.tokens
        if self.done:
            # Before the last shard, since a store that has that never reads its text again.
            keys = training_documents(self.source)
            self.folder.world.by_leader(lambda: write_document_keys(self.folder.path, keys))
        if self._shard and (self.done or sum(rows.nbytes for rows in self._shard) >= SHARD_BYTES):
            number = self.folder.record["shards"]
            self.folder.world.by_leader(
                lambda: write_shard(
                    shard_path(self.folder.path, number),
                    torch.cat(self._shard),
                    self.coding,
                    self._items,
                    **Origins.joined(self._origins)._asdict(),
                )
            )
            self.folder.update(shards=number + 1, chunks=self.chunk, counts=asdict(self.counts))
            self._shard, self._origins, self._items = [], [], {}


def _write(writers: list[_Writer], config: CollectConfig) -> None:
    world().by_leader(lambda: check_disk(config.out, sum(writer.bytes_missing() for writer in writers)))
    with ExitStack() as stack:
        for writer in writers:
            stack.enter_context(writer.folder.claimed())
            writer.begin()
        _write_shards(writers, config)
        world().by_leader(lambda: _write_held_out(writers))
        for writer in writers:
            writer.folder.update(finished=True)


def _write_shards(writers: list[_Writer], config: CollectConfig) -> None:
    with Progress(
        "collect", config.tokens, config.quiet, min(each.counts.kept for each in writers)
    ) as progress:
        while running := [writer for writer in writers if not writer.done]:
            # Layers that ask for the same chunk in turn share its pass through the model.
            min(running, key=lambda writer: writer.chunk).advance()
            progress.show(min(writer.counts.kept for writer in writers))


def _write_held_out(writers: list[_Writer]) -> None:
    for writer, rows in zip(writers, held_out_side_by_side([each.source for each in writers]), strict=True):
        row_documents, token_documents = writer.source.held_out_documents()
        write_shard(
            writer.folder.path / HELD_OUT,
            rows,
            writer.source.calibration.in_floats,
            tokens=writer.source.held_out_contexts(),
            row_documents=row_documents,
            token_documents=token_documents,
        )
