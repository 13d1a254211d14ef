"""A model that is read and written at a hook point. Every command goes through it."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from isotrope.activations.encoders import probe_inputs, run
from isotrope.activations.exclusion import Exclusion, TokenCounts
from isotrope.activations.hook_points import RESID_POST, RESID_PRE, HookPoint, locate_spans
from isotrope.activations.hooks import (
    Reached,
    replaced_forward,
    skipping,
    tapped,
)
from isotrope.activations.mixed_precision import FLOAT32, PRECISIONS, Precision
from isotrope.activations.model_parts import is_within
from isotrope.activations.models import LoadedFiles, ModelFiles
from isotrope.activations.proof import proven
from isotrope.activations.resident import LoadedModel, ResidentModel
from isotrope.devices import sent
from isotrope.errors import InputError
from isotrope.layout import Layout
from isotrope.text.padding import fitted, lengths


class HookedModel:
    def __init__(
        self,
        files: ModelFiles,
        layer: int | str,
        device: torch.device,
        transcode: bool = False,
        input_layer: int | str | None = None,
    ) -> None:
        """Weights are not loaded before they are needed, which with a warm cache may be never."""
        self.files, self.device = files, device
        self.is_users = isinstance(files, LoadedFiles)  # so it may have hooks
        self.weights = (LoadedModel if self.is_users else ResidentModel)(files, device)
        self._asked = locate_spans(files.skeleton, layer, transcode, input_layer)
        self.exclusion, self.precision, self.later_precision = (
            Exclusion(),
            FLOAT32,
            FLOAT32,
        )  # until calibrated
        # Shared with the hooked models `beside` this one.
        self._all = [self]
        self._unclaimed: dict[Any, tuple[bytes, dict[int, Tensor]]] = {}
        # On a CPU, intermediate results of this many tokens stay in cache.
        self.batch_tokens = 1024 if device.type == "cpu" else 16_384

    def beside(self, layer: int | str, input_layer: int | str | None = None) -> Self:
        """At another layer of the same model. When both read the same tokens, the model runs once."""
        other = copy.copy(self)
        other._asked = locate_spans(self.files.skeleton, layer, len(self._asked) > 1, input_layer)
        for name in "points", "depth", "layout", "_block_output":
            vars(other).pop(name, None)
        self._all.append(other)
        return other

    def read_with(self, others: Sequence["HookedModel"] = ()) -> None:
        """From now on, only these of the layers `beside` it share its passes."""
        together = [self, *others]
        for each in together:
            each._all = together
        self._unclaimed.clear()
        self.use(self.precision)

    @cached_property
    def points(self) -> list[HookPoint]:
        """One for each span of a row."""
        return list(map(self.proven, self._asked))

    @property
    def point(self) -> HookPoint:
        """The one that is predicted and written."""
        return self.points[-1]

    @property
    def parts(self) -> list["HookedModel"]:
        """One for each layer or model that is predicted."""
        return [self]

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(part.point.name for part in self.parts))

    def memory_needed(self) -> int:
        """For what is loaded."""
        return sum(each.memory_needed(each.blocks) for each in {part.weights for part in self.parts})

    def proven(self, point: HookPoint) -> HookPoint:
        if point.block is None or point.hook == RESID_POST:
            return point
        return proven(self.weights.holding(range(self._blocks_before(point))), point)

    def _blocks_before(self, point: HookPoint) -> int:
        if point.block is not None:
            return point.block + (point.hook != RESID_PRE)
        # Only running the model tells whether a module outside its blocks comes before or after them.
        model, reached = self.weights.holding(()), []

        def stop(depth: int, *_: Any) -> None:
            reached.append(depth)
            raise Reached

        with (
            model.get_submodule(point.module).register_forward_hook(partial(stop, 0)),
            model.get_submodule(self.files.blocks)[0].register_forward_pre_hook(
                partial(stop, self.files.depth)
            ),
            suppress(Reached),
        ):
            run(model, probe_inputs(model))
        return reached[0]

    @cached_property
    def depth(self) -> int:
        """How many blocks have to run."""
        return max(map(self._blocks_before, self._asked))

    def front(self) -> Any:
        """The model with the weights that reading needs."""
        paths = (point.module or "" for each in self._all for point in each._asked)
        head = any(is_within(path, self.weights.head_path) for path in paths)
        return self.weights.holding(range(max(each.depth for each in self._all)), head)

    def whole(self) -> Any:
        return self.weights.holding(range(self.files.depth), head=True)

    def use(self, precision: Precision, later: Precision | None = None) -> None:
        """`later` is for the blocks after the hook point and the head, whose error is measured apart."""
        self.precision, self.later_precision = precision, later or self.later_precision
        self.weights.use(precision, max(each.depth for each in self._all), self.later_precision)

    @cached_property
    def layout(self) -> Layout:
        """A transcoder's rows are what it reads and then what it predicts."""
        values = self._values(self.files.vocabulary.probe(self.front()), self.points)
        if next(reversed(values)) != self.point or len(values) < len(self.points):
            raise InputError(
                f"a transcoder cannot read '{self.points[0].name}', which is not before '{self.point.name}'"
            )
        *inputs, output = (value.shape[-1] for value in values.values())
        return Layout.of(sum(inputs) + output, sum(inputs))

    def kept(self, x: Tensor, tokens: Tensor) -> tuple[Tensor, TokenCounts]:
        """Which of the rows that `read` gave count."""
        tokens, damaged = self.files.vocabulary.without_damaged(tokens)
        kept, counts = self.exclusion.apply(x, tokens.to(x.device), self.layout)
        return kept, replace(counts, damaged=damaged)

    def read(self, tokens: Tensor) -> Tensor:
        """[rows, positions] ids to [rows, positions, columns] float32 activations. Padding gets zeros."""
        x, unpadded = self.read_rows(tokens), self.unpadded(tokens).to(self.device)
        if len(x) == tokens.numel():
            return x.view(*tokens.shape, -1)
        return x.new_zeros(*tokens.shape, x.shape[1]).index_put_((unpadded,), x)

    def read_whole(self, tokens: Tensor) -> Tensor:
        """One of the vocabulary's `batches`, with every position that the model has, padded frames too."""
        values = self._values(tokens, self.points)
        return torch.cat([values[point] for point in self.points], -1)

    def unpadded(self, tokens: Tensor) -> Tensor:
        """Which positions `read_rows` gives."""
        return torch.arange(tokens.shape[1]) < lengths(tokens, self.files.vocabulary.padding)[:, None]

    def read_rows(self, tokens: Tensor) -> Tensor:
        """The same as [tokens, columns], without the padding that ends a row."""
        # Each layer is calibrated on the same few inputs in turn, so the last of each kind is kept.
        tokens, own = tokens.cpu(), self._all.index(self)
        kind, content = (self.precision, tokens.shape), tokens.numpy().tobytes()
        seen, waiting = self._unclaimed.pop(kind, (None, {}))
        if seen != content or own not in waiting:
            waiting.clear()
            waiting = dict(enumerate(self._read_all(tokens)))
        x = waiting.pop(own)
        if waiting:
            self._unclaimed[kind] = content, waiting
        while len(self._unclaimed) > len(PRECISIONS):
            del self._unclaimed[next(iter(self._unclaimed))]
        return x

    def _read_all(self, tokens: Tensor) -> list[Tensor]:
        points = list(dict.fromkeys(point for each in self._all for point in each.points))
        unpadded = self.unpadded(tokens)
        places = unpadded.flatten().cumsum(0).view_as(tokens) - 1
        rows = [
            torch.empty(int(unpadded.sum()), each.layout.columns, device=self.device) for each in self._all
        ]
        for part in self.files.vocabulary.batches(tokens, self.batch_tokens):
            wanted = unpadded[part].flatten().nonzero()[:, 0]
            ids, wanted, to = (
                sent(each, self.device) for each in (tokens[part], wanted, places[part].flatten()[wanted])
            )
            values = self._values(ids, points)
            for each, x in zip(self._all, rows, strict=True):
                for point, span in zip(each.points, each.layout.spans, strict=True):
                    x[:, span.columns].index_copy_(
                        0, to, fitted(values[point], ids.shape[1]).flatten(0, 1)[wanted]
                    )
        return rows

    @torch.no_grad()
    def _values(self, tokens: Tensor, points: list[HookPoint]) -> dict[HookPoint, Tensor]:
        """In the order in which the model reaches them."""
        model, values = self.front(), dict[HookPoint, Tensor]()
        shape = torch.Size([len(tokens), self.files.vocabulary.positions(tokens)])

        def keep(point: HookPoint, x: Tensor) -> Tensor:
            # Some models merge rows and positions inside a block.
            if x.shape[:-1] not in (shape, (shape.numel(),)):
                raise InputError(f"'{point.name}' does not hold one vector per token")
            is_last = values.keys() >= set(points) - {point}
            # Later layers may change it in place.
            values[point] = x.reshape(*shape, -1).to(self.device, torch.float32, copy=not is_last)
            if is_last:
                raise Reached
            return x

        def passed(*_: Any) -> None:
            raise Reached

        blocks, depth = model.get_submodule(self.files.blocks), max(each.depth for each in self._all)
        with ExitStack() as stack, suppress(Reached):
            # What lies further on may have no weights.
            if depth < len(blocks):
                stack.enter_context(replaced_forward(blocks[depth], passed))
            elif not self.weights.has_head and self.weights.head_path:
                stack.enter_context(replaced_forward(model.get_output_embeddings(), passed))
            for point in points:
                stack.enter_context(
                    tapped(model, self.files.blocks, point, partial(keep, point), self.is_users)
                )
            run(model, self.files.vocabulary.inputs(tokens))
        if missed := [point for point in points if point not in values]:
            raise InputError(f"the model never runs module '{missed[0].module}'")
        return values

    @property
    def logit_tokens(self) -> int:
        """How many tokens' logits to hold at a time."""
        if not self.files.vocabulary.is_causal:
            return self.batch_tokens
        return (2**26 if self.device.type == "cuda" else 2**23) // self.files.vocabulary.size

    def writing(self, x: Tensor) -> AbstractContextManager[None]:
        """Within this, the model has x at the hook point."""
        return tapped(
            self.weights.model,
            self.files.blocks,
            self.point,
            lambda old: x.to(old).reshape(old.shape),
            self.is_users,
        )

    def logits(self, tokens: Tensor, x: Tensor) -> Tensor:
        """With x at the hook point, and differentiable in it. An encoder gives its last hidden state."""
        return self._logits(tokens, x, self._block_output)

    def _logits(self, tokens: Tensor, x: Tensor, block_output: Any) -> Tensor:
        model = self.whole()
        blocks = model.get_submodule(self.files.blocks)
        with self.writing(x) if block_output is None else skipping(blocks, self.depth, block_output, x):
            return run(model, self.files.vocabulary.inputs(tokens))

    @cached_property
    @torch.no_grad()
    def _block_output(self) -> Any:
        """A pattern of a block's output, if blocks up to the hook point can be skipped; otherwise None.

        They cannot where later blocks read more than the residual stream, such as shared keys.
        """
        if self.point.hook != RESID_POST or self.is_users:
            return None
        model, outputs = self.whole(), []
        tokens = self.files.vocabulary.probe(model)
        x = self._values(tokens, [self.point])[self.point]
        with model.get_submodule(self.point.module).register_forward_hook(
            lambda *call: outputs.append(call[2])
        ):
            whole = self._logits(tokens, x, None)
        try:
            skipped = self._logits(tokens, x, outputs[0])
        except (KeyError, IndexError, TypeError, AttributeError):
            return None
        return outputs[0] if torch.allclose(skipped, whole, rtol=1e-4, atol=1e-4) else None
