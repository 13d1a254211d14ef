"""Activations straight from a model."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.calibration import calibrate
from isotrope.activations.hook_points import find_hook_point
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.mixed_precision import PRECISIONS, Precision, reduced_precisions
from isotrope.activations.models import ModelFiles, model_identity
from isotrope.activations.prefetch import depth_for, prefetched
from isotrope.activations.source import Chunk, Provenance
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


def open_model_and_text(options: SourceOptions) -> tuple[HookedModel, Contexts]:
    """The model's weights are not loaded yet, so that mistakes show quickly."""
    if options.model is None or options.layer is None:
        raise InputError("give --model and --layer")
    documents = documents_of(options)
    files = ModelFiles(options.model, options.revision)
    hooked = HookedModel(files, options.layer, use_device(options.device), options.transcode)
    length = options.context or min(DEFAULT_CONTEXT, files.longest)
    files.check_context(length)
    # At most a tenth of the text is held out, and a token takes at least a byte.
    most = sum(file.stat().st_size for file in documents.files) // 10 or options.held_out_tokens
    d = files.skeleton.get_input_embeddings().weight.shape[1]
    check_memory(torch.device("cpu"), 8 * d * min(options.held_out_tokens, most), "--held-out-tokens")
    kind = ContextsV1 if options.data_version == 1 else Contexts
    return hooked, kind(documents, files.vocabulary, length, options.held_out_tokens, options.seed)


class ModelSource:
    size: int | None = None

    def __init__(
        self,
        options: SourceOptions,
        opened: tuple[HookedModel, Contexts] | None = None,
        ladder: list[Precision] | None = None,
    ) -> None:
        """`opened` and `ladder` stand in for the model, text and precisions that the options lead to."""
        self.hooked, self.contexts = opened or open_model_and_text(options)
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
        ladder = reduced_precisions(self.hooked.device, options.precision) if ladder is None else ladder
        # All measure, since all have to load the model anyway, and the leader's result holds.
        measure = partial(calibrate, self.hooked, self.held_out_contexts(), options.max_norm_ratio, ladder)
        self.calibration = world().each(measure)[0]
        self.hooked.use(PRECISIONS[self.calibration.precision])
        self.exclusion = self.hooked.exclusion = self.calibration.exclusion
        self.layout = self.hooked.layout
        self.provenance = Provenance(
            model=self.hooked.files.name,
            revision=self.hooked.files.revision,
            model_content=self.hooked.files.content,
            module=self.hooked.point.module,
            hook_name=self.hooked.point.hook_name,
            context=length,
            data=documents.short_name,
            data_version=options.data_version,
            precision=self.calibration.precision,
            precision_error=self.calibration.error,
            input_hook_name=self.hooked.point.input_hook_name if options.transcode else None,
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
        x = self.hooked.read(tokens)
        kept, counts = self.hooked.kept(x, tokens)
        return Chunk(x[kept], counts, epoch)

    def held_out_contexts(self) -> Tensor:
        return torch.from_numpy(self._held_out.tokens)

    def held_out_chunks(self) -> Iterator[Tensor]:
        kept = []
        for tokens in self.held_out_contexts().split(self._rows_per_chunk):
            x = self.hooked.read(tokens)
            kept.append(self.hooked.kept(x, tokens)[0])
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
    hooked, contexts = open_model_and_text(layers[0])
    for each in layers:
        find_hook_point(hooked.files.skeleton, each.layer or 0, each.transcode)
    hooked_models = [hooked, *(hooked.beside(each.layer or 0) for each in layers[1:])]
    ladder = reduced_precisions(hooked.device, layers[0].precision)
    while True:
        sources = [
            ModelSource(each, (own, contexts), ladder)
            for each, own in zip(layers, hooked_models, strict=True)
        ]
        if len({source.calibration.precision for source in sources}) == 1 or not ladder:
            return sources
        ladder = ladder[1:]
