"""`isotrope collect`: run a model over text and store one layer's activations."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from isotrope.activations.exclusion import TokenCounts
from isotrope.activations.from_model import ModelSource, text_identity
from isotrope.activations.source import Chunk, shared_chunks
from isotrope.activations.store import HELD_OUT, RECORD, Store, shard_path, write_shard
from isotrope.config import CollectConfig, Runtime
from isotrope.progress import Progress, note
from isotrope.resources import check_disk
from isotrope.storage import JobFolder

SHARD_BYTES = 2**27


def collect(config: CollectConfig | None = None, /, **options: Any) -> Store:
    """Store activations for `train(activations=...)`. The options are those of `CollectConfig`."""
    config = CollectConfig.of(config, options)
    settings = config.as_json(exclude={"out", *Runtime.model_fields}) | text_identity(config)
    folder = JobFolder(config.out, RECORD, settings)
    if not folder.finished:
        source = ModelSource(config)
        halves = source.calibration.halves_suffice
        missing = config.tokens - folder.record.get("counts", {}).get("kept", 0)
        folder.world.by_leader(lambda: check_disk(config.out, missing * source.d * (2 if halves else 4)))
        with folder.claimed():
            if not folder.record:
                description = {"provenance": asdict(source.provenance), "exclusion": asdict(source.exclusion)}
                folder.update(config=config.as_json(), **description, shards=0, chunks=0, counts={})
            _write_shards(folder, source, config)
            path, tokens = config.out / HELD_OUT, source.held_out_contexts()
            folder.world.by_leader(lambda: write_shard(path, source.held_out(), halves, tokens=tokens))
            folder.update(finished=True)
    store = Store(config.out)
    if store.counts.kept < config.tokens:
        note(f"The data ended after {store.counts.kept:,} of the {config.tokens:,} tokens asked for.")
    return store


def _write_shards(folder: JobFolder, source: ModelSource, config: CollectConfig) -> None:
    counts = TokenCounts(**folder.record["counts"])
    chunks = shared_chunks(partial(source.chunks, epochs=1), folder.record["chunks"], source.tap.device)
    with Progress("collect", config.tokens, config.quiet, counts.kept) as progress:
        while counts.kept < config.tokens:
            shard: list[Chunk] = []
            for chunk in chunks:
                rows = chunk.rows[: config.tokens - counts.kept]
                shard.append(chunk._replace(rows=rows))
                counts += replace(chunk.counts, kept=len(rows))
                progress.show(counts.kept)
                if counts.kept == config.tokens or sum(each.rows.nbytes for each in shard) >= SHARD_BYTES:
                    break
            if not shard:
                return
            number, rows = folder.record["shards"], torch.cat([each.rows for each in shard])
            halves = source.calibration.halves_suffice
            folder.world.by_leader(partial(write_shard, shard_path(folder.path, number), rows, halves))
            folder.update(
                shards=number + 1, chunks=folder.record["chunks"] + len(shard), counts=asdict(counts)
            )
