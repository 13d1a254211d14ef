"""`isotrope spectrum`: each layer's conditioning, and how many tokens a whitener needs."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from isotrope.activations.coding import raw
from isotrope.activations.from_model import ModelSource, sources_side_by_side
from isotrope.activations.model_and_data import text_identity, with_layers_listed
from isotrope.activations.source import Source
from isotrope.commands.source_spec import SourceSpec
from isotrope.config import Runtime, SourceOptions, SpectrumConfig, TrainConfig
from isotrope.config.base import as_tuple
from isotrope.devices import use_device
from isotrope.errors import InputError
from isotrope.jobs import JobFolder
from isotrope.paths import short_names
from isotrope.progress import Progress
from isotrope.reports.spectra import Spectra, draw
from isotrope.resources import check_memory
from isotrope.training.presets import check_whitener_sample
from isotrope.whitening import Moments
from isotrope.whitening.spectrum import NestedSamples, Spectrum


def spectrum(config: SpectrumConfig | None = None, /, **options: Any) -> Spectra:
    """A `Spectrum` for each layer or store, by name."""
    config = SpectrumConfig.continued(config, options)
    shared = config.model_dump(include=set(SourceOptions.model_fields), exclude_unset=True)
    specs = {
        name: SourceSpec(TrainConfig.of(shared, {"activations": path, "out": ""}))
        for name, path in zip(short_names(list(config.activations)), config.activations, strict=True)
    }
    identity = {"activations": {"content": [each.identity() for each in specs.values()]}}
    settings = config.as_json(exclude={"out", *Runtime.model_fields})
    folder = JobFolder(
        config.out,
        "spectrum.json",
        settings | (identity if specs else text_identity(config)),
        config.defaults(),
    )
    folder.require("spectrum.png")
    if not folder.finished:
        sources = {name: each.open() for name, each in specs.items()} or _layers(config, shared)
        if any(len(source.layout.spans) > 1 for source in sources.values()):
            raise InputError(
                "a spectrum is of one module's output, but a store is from --transcode or --crosscode"
            )
        with folder.claimed():
            spectra = dict(zip(sources, _measure(list(sources.values()), config), strict=True))
            folder.update(
                **config.for_record(config.out),
                spectra={name: asdict(each) for name, each in spectra.items()},
            )
            draw(config.out / "spectrum.png", spectra)
            folder.update(finished=True)
    return Spectra({name: Spectrum(**each) for name, each in folder.record["spectra"].items()})


def _layers(config: SpectrumConfig, shared: dict[str, Any]) -> dict[str, Source]:
    every = {"layer": "all"} if config.layer in (None, ()) else {}
    layers = as_tuple(with_layers_listed(SpectrumConfig.of(config, every)).layer)
    named = {f"layer {layer}": SourceOptions.of(shared, {"layer": layer}) for layer in layers}
    return dict(zip(named, sources_side_by_side(list(named.values())), strict=True))


def _measure(sources: list[Source], config: SpectrumConfig) -> list[Spectrum]:
    """The sources advance together, so that layers of one model share its passes."""
    device = use_device(config.device)
    samples = [
        NestedSamples(min(config.tokens, each.size or config.tokens), each.layout.columns, config.seed)
        for each in sources
    ]
    needed = (
        8 * source.layout.columns**2 * (sample.halvings + 2)
        for source, sample in zip(sources, samples, strict=True)
    )
    check_memory(torch.device("cpu"), sum(needed))
    streams = (
        itertools.takewhile(lambda chunk: not chunk.epoch, each.chunks(0, 1, device)) for each in sources
    )
    with Progress("read", config.tokens, config.quiet) as progress:
        for chunks in itertools.zip_longest(*streams):
            for source, sample, chunk in zip(sources, samples, chunks, strict=True):
                if chunk:
                    sample.add(raw(chunk.rows[: config.tokens - sample.seen], source.chunk_whitener))
            progress.show(max(sample.seen for sample in samples))
            if all(
                sample.seen == config.tokens or not chunk
                for sample, chunk in zip(samples, chunks, strict=True)
            ):
                break
    held_out: dict[int, Moments] = {}
    for parts in itertools.zip_longest(*map(_held_out, sources)):
        for i, rows in ((i, rows) for i, rows in enumerate(parts) if rows is not None and len(rows)):
            held_out[i] = held_out[i] + Moments.of([rows]) if i in held_out else Moments.of([rows])
    for source, sample in zip(sources, samples, strict=True):
        check_whitener_sample(sample.seen, source.layout.columns)
    return [Spectrum.of(sample.moments(), held_out[i]) for i, sample in enumerate(samples)]


def _held_out(source: Source) -> Iterator[Tensor]:
    return (
        source.held_out_chunks() if isinstance(source, ModelSource) else iter(source.held_out().split(16_384))
    )
