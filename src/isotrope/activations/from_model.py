"""Activations straight from a model."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.calibration import calibrate
from isotrope.activations.mixed_precision import PRECISIONS, Precision, reduced_precisions
from isotrope.activations.models import model_identity
from isotrope.activations.prefetch import depth_for, prefetched
from isotrope.activations.sites import find_site
from isotrope.activations.source import Chunk, Provenance
from isotrope.activations.tap import Tap
from isotrope.config import ModelOptions, SourceOptions
from isotrope.devices import use_device
from isotrope.errors import InputError
from isotrope.progress import note
from isotrope.resources import check_memory
from isotrope.text.contexts import Contexts
from isotrope.text.documents import Documents
from isotrope.text.version_1 import ContextsV1, DocumentsV1
from isotrope.world import world

DEFAULT_CONTEXT = 128
# The same on every device, so that a job can resume on another.
CHUNK_TOKENS = 16_384


def documents_of(options: ModelOptions) -> Documents:
    kind = DocumentsV1 if getattr(options, "data_version", None) == 1 else Documents
    return kind(options.data, options.text_column, options.split)


def text_identity(options: ModelOptions) -> dict[str, Any]:
    """The model and the data, by content where they are local."""
    return {"model": model_identity(options.model or ""), "data": documents_of(options).identity()}


def open_model_and_text(options: SourceOptions) -> tuple[Tap, Contexts]:
    """The model's weights are not loaded yet, so that mistakes show quickly."""
    if options.model is None or options.layer is None:
        raise InputError("give --model and --layer")
    documents = documents_of(options)
    tap = Tap(options.model, options.layer, use_device(options.device), options.revision, options.transcode)
    length = options.context or min(DEFAULT_CONTEXT, tap.longest)
    tap.check_context(length)
    # At most a tenth of the text is held out, and a token takes at least a byte.
    most = sum(file.stat().st_size for file in documents.files) // 10 or options.held_out_tokens
    d = tap.files.skeleton.get_input_embeddings().weight.shape[1]
    check_memory(torch.device("cpu"), 8 * d * min(options.held_out_tokens, most), "--held-out-tokens")
    kind = ContextsV1 if options.data_version == 1 else Contexts
    return tap, kind(documents, tap.vocabulary, length, options.held_out_tokens, options.seed)


class ModelSource:
    size: int | None = None

    def __init__(
        self,
        options: SourceOptions,
        opened: tuple[Tap, Contexts] | None = None,
        ladder: list[Precision] | None = None,
    ) -> None:
        """`opened` and `ladder` stand in for the tap, text and precisions that the options lead to."""
        self.tap, self.contexts = opened or open_model_and_text(options)
        documents, length = self.contexts.documents, self.contexts.length
        # Shuffled, so that its first rows are a fair sample.
        held_out = self.contexts.held_out(length)
        order = np.random.default_rng(options.seed if options.data_version == 1 else 0)
        self._held_out = held_out.rows(order.permutation(len(held_out.tokens)))
        self._held_out_kept: list[Tensor] = []
        if self.contexts.holds_out_ends:
            note(
                f"{documents.name} has too few documents to hold one out, so their last tenths are held out."
            )
        ladder = reduced_precisions(self.tap.device, options.precision) if ladder is None else ladder
        # All measure, since all have to load the model anyway, and the leader's result holds.
        measure = partial(calibrate, self.tap, self.held_out_contexts(), options.max_norm_ratio, ladder)
        self.calibration = world().each(measure)[0]
        self.tap.use(PRECISIONS[self.calibration.precision])
        self.exclusion = self.calibration.exclusion
        self.d = self.tap.read(self.held_out_contexts()[:1, :2]).shape[-1]
        self.provenance = Provenance(
            model=self.tap.files.name,
            revision=self.tap.files.revision,
            model_content=self.tap.files.content,
            module=self.tap.site.module,
            hook_name=self.tap.site.hook_name,
            context=length,
            data=documents.short_name,
            data_version=options.data_version,
            precision=self.calibration.precision,
            precision_error=self.calibration.error,
            input_hook_name=self.tap.site.input_hook_name if options.transcode else None,
        )
        self._rows_per_chunk = max(CHUNK_TOKENS // length, 1)

    def chunks(
        self, start: int, stride: int, device: torch.device, epochs: int | None = None
    ) -> Iterator[Chunk]:
        own = itertools.islice(self._token_chunks(epochs), start, None, stride)
        return itertools.starmap(self._chunk, prefetched(own, depth_for(device, 32), device))

    def _token_chunks(self, epochs: int | None) -> Iterator[tuple[Tensor, int]]:
        for epoch in itertools.islice(itertools.count(), epochs):
            rows = self.contexts.training(epoch)
            while group := list(itertools.islice(rows, self._rows_per_chunk)):
                yield torch.from_numpy(np.stack(group)), epoch

    def _chunk(self, tokens: Tensor, epoch: int) -> Chunk:
        x = self.tap.read(tokens)
        kept, counts = self.exclusion.apply(x, tokens.to(x.device))
        return Chunk(x[kept], counts, epoch)

    def held_out_contexts(self) -> Tensor:
        return torch.from_numpy(self._held_out.tokens)

    def held_out_chunks(self) -> Iterator[Tensor]:
        kept = []
        for tokens in self.held_out_contexts().split(self._rows_per_chunk):
            x = self.tap.read(tokens)
            kept.append(self.exclusion.apply(x, tokens.to(x.device))[0])
            yield x[kept[-1]].cpu()
        self._held_out_kept = kept

    def held_out_documents(self) -> tuple[Tensor, Tensor]:
        """Known once the held-out rows have been read."""
        documents = torch.from_numpy(self._held_out.documents)
        return documents[torch.cat(self._held_out_kept).cpu()], documents

    def training_documents(self) -> np.ndarray | None:
        return self.contexts.training_documents()

    def held_out(self) -> Tensor:
        return torch.cat(list(self.held_out_chunks()))


def sources_side_by_side(layers: Sequence[SourceOptions]) -> list[ModelSource]:
    """Sources that differ in their layer only. They share the model, and so one precision that suits all."""
    tap, contexts = open_model_and_text(layers[0])
    for each in layers:
        find_site(tap.files.skeleton, each.layer or 0, each.transcode)
    taps = [tap, *(tap.beside(each.layer or 0) for each in layers[1:])]
    ladder = reduced_precisions(tap.device, layers[0].precision)
    while True:
        sources = [ModelSource(each, (own, contexts), ladder) for each, own in zip(layers, taps, strict=True)]
        if len({source.calibration.precision for source in sources}) == 1 or not ladder:
            return sources
        ladder = ladder[1:]
