"""Several layers of a model, or one layer of two models, read as one row for each token."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import cycle, pairwise
from typing import Any

import torch
from torch import Tensor

from isotrope.activations.encoders import run
from isotrope.activations.exclusion import Exclusion
from isotrope.activations.hook_points import HookPoint
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.hooks import tapped
from isotrope.activations.mixed_precision import FLOAT32, Precision
from isotrope.activations.models import ModelFiles
from isotrope.errors import InputError
from isotrope.layout import Layout
from isotrope.media.medium import Medium
from isotrope.text.chats import ChatOptions

Layers = int | str | Sequence[int | str]
# From a layer's place among the parts, its input and its output, to the output that the model goes on with.
Replacement = Callable[[int, Tensor, Tensor], Tensor]


class JointModel(HookedModel):
    """A token is kept or left out in all of its parts at once, so their rows line up."""

    def __init__(self, parts: Sequence[HookedModel]) -> None:
        self._parts, first = list(parts), parts[0]
        self.files, self.device, self.weights = first.files, first.device, first.weights
        self.is_users, self.batch_tokens = first.is_users, first.batch_tokens
        self.exclusion, self.precision, self.later_precision = Exclusion(), FLOAT32, FLOAT32

    @property
    def parts(self) -> list[HookedModel]:
        return self._parts

    @cached_property
    def points(self) -> list[HookPoint]:
        self.front()
        inputs = [point for part in self.parts for point in part.points[:-1]]
        return inputs + [part.point for part in self.parts]

    @cached_property
    def depth(self) -> int:
        return max(part.depth for part in self.parts)

    def read_with(self, others: Sequence[HookedModel] = ()) -> None:
        """Its parts always share their passes, and nothing else does."""

    def front(self) -> Any:
        first, *_ = (part.front() for part in self.parts)
        return first

    def use(self, precision: Precision, later: Precision | None = None) -> None:
        self.precision = precision
        for part in self.parts:
            part.use(precision)

    @cached_property
    def layout(self) -> Layout:
        own, count = self.parts[0].layout, len(self.parts)
        for part in self.parts:
            if part.layout != own or part.layout.d_in != own.d_out:
                sizes = {each for part in self.parts for each in (part.layout.d_in, part.layout.d_out)}
                raise InputError(f"{self.name} must be of one size, and have {min(sizes)} and {max(sizes)}")
        blocks = [point.block for point in self.points[:count]], [part.point.block for part in self.parts]
        if own.transcodes and (
            None in blocks[1] or blocks[0] != blocks[1] or any(a >= b for a, b in pairwise(blocks[1]))  # type: ignore[operator]
        ):
            raise InputError(
                "each layer of a cross-layer transcoder lies within a block, after the one before"
            )
        two_models = self.parts[-1].files is not self.files
        return Layout.of(count * own.columns, count * own.predicts[0].start, count, two_models)

    def read_rows(self, tokens: Tensor) -> Tensor:
        return self._joined([part.read_rows(tokens) for part in self.parts])

    def read_whole(self, tokens: Tensor) -> Tensor:
        return self._joined([part.read_whole(tokens) for part in self.parts])

    def _joined(self, of_parts: list[Tensor]) -> Tensor:
        sides = len(self.parts[0].points)
        return torch.cat([own.chunk(sides, -1)[side] for side in range(sides) for own in of_parts], -1)

    def logits(self, tokens: Tensor, x: Tensor) -> Tensor:
        """With x at the outputs of a transcoder's layers."""
        outputs = x.chunk(len(self.parts), -1)
        return self.replaced_logits(tokens, lambda layer, _read, _own: outputs[layer])

    def replaced_logits(self, tokens: Tensor, replacement: Replacement) -> Tensor:
        """Each layer reads a stream in which the earlier ones are already replaced."""
        model, inputs = self.whole(), dict[int, Tensor]()

        def remember(layer: int, x: Tensor) -> Tensor:
            inputs[layer] = x.reshape(*tokens.shape, -1).to(self.device, torch.float32, copy=True)
            return x

        def replaced(layer: int, y: Tensor) -> Tensor:
            own = y.reshape(*tokens.shape, -1).to(self.device, torch.float32)
            return replacement(layer, inputs.pop(layer), own).to(y).reshape(y.shape)

        with ExitStack() as stack:
            for layer, part in enumerate(self.parts):
                for point, change in zip(part.points, (remember, replaced), strict=True):
                    stack.enter_context(tapped(model, self.files.blocks, point, partial(change, layer)))
            return run(model, self.files.vocabulary.inputs(tokens))


def hooked_at(
    files: Sequence[ModelFiles],
    layer: Layers,
    device: torch.device,
    transcode: bool = False,
    input_layer: Layers | None = None,
) -> HookedModel:
    """Of one model or two, at one layer or at several together."""
    layers = [layer] if isinstance(layer, int | str) else layer
    if len(files) > 1:
        return JointModel([HookedModel(own, each, device) for own, each in zip(files, cycle(layers))])
    inputs = [input_layer] if isinstance(input_layer, int | str | None) else input_layer
    (first, first_input), *others = zip(layers, cycle(inputs))
    hooked = HookedModel(files[0], first, device, transcode, first_input)
    return JointModel([hooked, *(hooked.beside(*each) for each in others)]) if others else hooked


def model_files(
    name: str,
    revision: str | None,
    chat: ChatOptions,
    second: tuple[str, str | None] | None,
    token_type: str | None,
) -> list[ModelFiles]:
    """Both models read what the first one's tokenizer gives."""
    first = ModelFiles(name, revision, chat, token_type)
    if not second:
        return [first]
    other = ModelFiles(*second)
    _check_alike(first, other)
    if (
        first.tokenizer
        and not (chat.template or first.tokenizer.chat_template)
        and other.tokenizer.chat_template
    ):
        first = ModelFiles(name, revision, chat._replace(template=other.name))
    # So that both take the same ids for padding.
    other.vocabulary = first.vocabulary
    return [first, other]


def _check_alike(first: ModelFiles, second: ModelFiles) -> None:
    both = f"{first.name} and {second.name}"
    if first.kind != second.kind:
        raise InputError(f"{both} are models of different kinds, so their latents cannot be compared")
    d, other_d = first.hidden_size, second.hidden_size
    if d != other_d:
        raise InputError(f"{both} differ in size, {d} and {other_d}, so their latents cannot be compared")
    if isinstance(medium := first.vocabulary, Medium):
        if not medium.is_like(second.vocabulary):
            raise InputError(
                f"{both} prepare their {medium.reads} differently, so their positions do not line up"
            )
        return
    rows, other_rows = (each.skeleton.get_input_embeddings().weight.shape[0] for each in (first, second))
    if (first.tokenizer is None) != (second.tokenizer is None) or _words(first, second) != _words(
        second, first
    ):
        raise InputError(f"{both} have different tokenizers, so they cannot read the same tokens")
    if other_rows < (len(first.tokenizer) if first.tokenizer else rows):
        raise InputError(
            f"{first.name} has tokens that {second.name} lacks; give the models in the other order"
        )


def _words(own: ModelFiles, other: ModelFiles) -> dict[str, int]:
    """Tuned models add and rename special tokens, so those are left out."""
    if own.tokenizer is None:
        return {}
    added = {*own.tokenizer.added_tokens_decoder, *other.tokenizer.added_tokens_decoder}
    return {word: number for word, number in own.tokenizer.get_vocab().items() if number not in added}
