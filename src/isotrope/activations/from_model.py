"""Activations straight from a model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.calibration import calibrate
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.mixed_precision import PRECISIONS, Precision, reduced_precisions
from isotrope.activations.model_and_data import layer_of, open_model_and_text
from isotrope.activations.models import ModelFiles
from isotrope.activations.source import Chunk, Origins, Provenance, Source
from isotrope.activations.token_chunks import TokenChunks
from isotrope.config import SourceOptions
from isotrope.devices import fast_dtype
from isotrope.errors import InputError
from isotrope.media.medium import Medium
from isotrope.progress import note
from isotrope.resources import memory_of
from isotrope.text.contexts import Contexts, least_count
from isotrope.text.padding import token_ids, typical_count
from isotrope.text.pieces import key_of
from isotrope.whitening import RowWhitener
from isotrope.world import world

# The same on every device, so that a job can resume on another.
CHUNK_TOKENS = 16_384
# By default, no more of the held-out activations of several layers or models are scored than this.
JOINT_HELD_OUT_BYTES = 2**30
# Of the memory, for the held-out activations of layers that are read together.
HELD_OUT_SHARE = 0.25


def _ladder(device: torch.device, options: SourceOptions) -> list[Precision] | None:
    ladder = reduced_precisions(device, options.precision)
    # Format version 1 ran a model in float32 wherever it ran the SAE so.
    return (
        []
        if ladder
        and options.data_version == 1
        and device.type == "cpu"
        and fast_dtype(device) == torch.float32
        else ladder
    )


class ModelSource:
    size: int | None = None
    chunk_whitener: RowWhitener | None = None
    keeps_origins = False

    def __init__(
        self,
        options: SourceOptions,
        opened: tuple[HookedModel, Contexts] | None = None,
        ladder: list[Precision] | None = None,
    ) -> None:
        """`opened` and `ladder` stand in for the model, text and precisions that the options lead to."""
        self.hooked, self.contexts = opened or open_model_and_text(options)
        documents, length = self.contexts.documents, self.contexts.length
        vocabulary = self.contexts.vocabulary
        _check_conversations(self.contexts, options, self.hooked)
        held_out = self.contexts.held_out()
        # Shuffled, so that its first rows are a fair sample.
        order = np.random.default_rng(options.seed if options.data_version == 1 else 0)
        self._held_out = held_out.rows(order.permutation(len(held_out.tokens)))
        self._held_out_kept: list[Tensor] = []
        self._held_out_damaged = self.contexts.damaged
        if self.contexts.holds_out_ends:
            note(
                f"{documents.name} has too few documents to hold one out, so their last tenths are held out."
            )
        ladder = _ladder(self.hooked.device, options) if ladder is None else ladder
        # All measure, since all have to load the model anyway, and the leader's result holds.
        measure = partial(calibrate, self.hooked, self.held_out_contexts(), options.max_norm_ratio, ladder)
        self.calibration = world().each(measure)[0]
        self.hooked.use(PRECISIONS[self.calibration.precision])
        self.exclusion = self.hooked.exclusion = self.calibration.exclusion
        self.layout = self.hooked.layout
        self.provenance = Provenance(
            **_origin(self.hooked.files, options.revision),
            second=_origin(self.hooked.parts[1].files, options.second_revision) if options.second else None,
            blocks=self.hooked.files.depth,
            **_names(self.hooked),
            context=length,
            data=documents.short_name,
            data_version=options.data_version,
            precision=self.calibration.precision,
            precision_error=self.calibration.error,
            chat_template=options.chat_template,
            roles=list(options.roles),
            reads=None if vocabulary.is_causal else vocabulary.reads,
            median_norm=None if vocabulary.is_causal else self.calibration.median_norm,
            token_type=options.token_type,
            leading_tokens=vocabulary.leading_tokens,
        )
        # For the shuffle window, which format version 1 sized without regard to this.
        typical = typical_count(self.held_out_contexts(), self.hooked.files.vocabulary.padding)
        self.rows_per_context = 0 if options.data_version == 1 else typical
        contexts = max(CHUNK_TOKENS // min(self.layout.sources, 4) // length, 1)
        # The model takes as long over an item of which few positions count.
        self.chunk_rows = contexts * (typical if isinstance(vocabulary, Medium) else length)
        self._chunk_size = max(self.chunk_rows, contexts * least_count(length))
        self.text = TokenChunks(self.contexts, self._chunk_size)
        if self.layout.is_joint and not options.changed("held_out_tokens"):
            most = JOINT_HELD_OUT_BYTES // (4 * self.layout.columns * typical)
            self._held_out = self._held_out.rows(np.arange(len(self._held_out.tokens))[: max(most, 16)])

    def chunks(
        self, start: int, stride: int, device: torch.device, epochs: int | None = None
    ) -> Iterator[Chunk]:
        for i, (packed, epoch) in enumerate(self.text.read(start, stride, device, epochs)):
            yield self._chunk(packed, epoch, start + i * stride)

    def _chunk(self, packed: Tensor, epoch: int, number: int) -> Chunk:
        tokens, documents = packed
        x, unpadded = self.hooked.read_rows(tokens), self.hooked.unpadded(tokens)
        kept, counts = self.hooked.kept(x, tokens[unpadded])
        # Each damaged item is counted once.
        counts = replace(
            counts, damaged=0 if epoch else counts.damaged + (number == 0) * self._held_out_damaged
        )
        if not self.keeps_origins:
            return Chunk(x[kept], counts, epoch)
        positions, places = unpadded.nonzero()[:, 1].int(), kept.nonzero()[:, 0].int().cpu()
        origins = Origins(token_ids(tokens[unpadded]), positions, documents[unpadded], places)
        if not isinstance(medium := self.contexts.vocabulary, Medium):
            return Chunk(x[kept], counts, epoch, origins._replace(tokens=origins.tokens.int()))
        items = {key_of(item): (item.name, item.start) for item in medium.items(tokens)}
        items = {key: each for key, each in items.items() if key not in medium.damaged}
        return Chunk(x[kept], counts, epoch, origins, items)

    def held_out_contexts(self) -> Tensor:
        return torch.from_numpy(self._held_out.tokens)

    def held_out_chunks(self) -> Iterator[Tensor]:
        rows, kept = iter(self._held_out.tokens), []
        while group := self.contexts.first_rows(rows, self._chunk_size):
            x = self.hooked.read_rows(tokens := torch.from_numpy(np.stack(group)))
            unpadded = self.hooked.unpadded(tokens)
            counted = self.hooked.kept(x, tokens[unpadded])[0]
            kept.append(unpadded.index_put((unpadded,), counted.cpu()))
            yield x[counted].cpu()
        self._held_out_kept = kept

    def held_out_documents(self) -> tuple[Tensor, Tensor]:
        """Known once the held-out rows have been read."""
        documents = torch.from_numpy(self._held_out.documents)
        return documents[torch.cat(self._held_out_kept).cpu()], documents

    def training_documents(self) -> np.ndarray | None:
        return self.contexts.training_documents()

    def held_out(self) -> Tensor:
        return torch.cat(list(self.held_out_chunks()))


def share_passes(sources: Sequence[Source]) -> None:
    """Of the layers that were opened side by side, only these are read from now on."""
    if layers := [each.hooked for each in sources if isinstance(each, ModelSource)]:
        layers[0].read_with(layers[1:])


def held_out_side_by_side(sources: Sequence[Source]) -> Iterator[Tensor]:
    """Layers of one model share its pass, as many at a time as memory allows."""
    if not (layers := [each for each in sources if isinstance(each, ModelSource)]):
        yield from (each.held_out() for each in sources)
        return
    size = 4 * max(each.layout.columns for each in layers) * layers[0].held_out_contexts().numel()
    at_once = max(int(HELD_OUT_SHARE * memory_of(torch.device("cpu")) // size), 1)
    for start in range(0, len(layers), at_once):
        share_passes(together := layers[start : start + at_once])
        chunks = list(zip(*zip(*(each.held_out_chunks() for each in together), strict=True), strict=True))
        while chunks:
            yield torch.cat(chunks.pop(0))


def _origin(files: ModelFiles, revision: str | None) -> dict[str, Any]:
    pins = bool(revision and files.revision)
    return {
        "model": files.name,
        "revision": files.revision,
        "pins_revision": pins,
        "model_content": files.content,
    }


def _names(hooked: HookedModel) -> dict[str, Any]:
    """SAELens knows a model by TransformerLens's hook names or by its modules' outputs, never both."""
    has_hook_names, names = all(point.hook for point in hooked.points), dict[str, list[str]]()
    for part in hooked.parts:
        for prefix, point in zip(("", "input_"), reversed(part.points), strict=False):
            names.setdefault(f"{prefix}module", []).append(point.name)
            hook_name = point.hook_name if has_hook_names else point.output_name
            names.setdefault(f"{prefix}hook_name", []).append(hook_name)
    return {key: each if len(each) > 1 else each[0] for key, each in names.items()}


def _check_conversations(contexts: Contexts, options: SourceOptions, hooked: HookedModel) -> None:
    name, last = contexts.documents.name, hooked.parts[-1].files
    if options.second and contexts.roles and not contexts.vocabulary.chats.is_read_alike_by(last.tokenizer):
        raise InputError(
            f"{hooked.files.name} and {last.name} turn the chat template's markers into different tokens; "
            "name the chat model first, or give plain text"
        )
    if not contexts.roles and (unused := options.changed("chat_template", "roles")):
        raise InputError(f"{unused[0]} is for conversations, and {name} has no column 'messages'")
    if unknown := set(options.roles) - contexts.roles:
        raise InputError(
            f"{name} holds no turn of the role {min(unknown)}; it has {', '.join(sorted(contexts.roles)[:9])}"
        )


def sources_side_by_side(layers: Sequence[SourceOptions]) -> list[ModelSource]:
    """Sources that differ in their layer only. They share the model, and so one precision that suits all."""
    hooked, contexts = open_model_and_text(layers[0])
    hooked_models = [
        hooked,
        *(hooked.beside(layer_of(hooked.files, each), each.input_layer) for each in layers[1:]),
    ]
    ladder = _ladder(hooked.device, layers[0])
    while True:
        sources = [
            ModelSource(each, (own, contexts), ladder)
            for each, own in zip(layers, hooked_models, strict=True)
        ]
        if len({source.calibration.precision for source in sources}) == 1 or not ladder:
            break
        ladder = ladder[1:]
    for source in sources:
        source.text = sources[0].text
    return sources
