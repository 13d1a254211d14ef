"""A model that is read and written at a hook point. Every command goes through it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from isotrope.activations.exclusion import Exclusion, TokenCounts
from isotrope.activations.hook_points import HookPoint, find_hook_point
from isotrope.activations.hooks import FedTokens, first_of, module_input, replaced_forward, with_first
from isotrope.activations.mixed_precision import FLOAT32, Precision, set_precision, swap_layers
from isotrope.activations.models import ModelFiles
from isotrope.errors import InputError
from isotrope.layout import Layout
from isotrope.resources import check_memory


class _Reached(Exception):
    """Ends the forward pass."""


def _per_token(output: Any, tokens: Tensor, point: HookPoint) -> Tensor:
    x = first_of(output)
    # Some models merge rows and positions inside a block.
    if not isinstance(x, Tensor) or (x.shape[:-1] not in (tokens.shape, (tokens.numel(),))):
        raise InputError(f"module '{point.module}' does not give one vector per token")
    return x.reshape(*tokens.shape, -1).float()


class HookedModel:
    files: ModelFiles  # unless it was given a model that is already loaded

    def __init__(
        self, model: ModelFiles | nn.Module, layer: int | str, device: torch.device, transcode: bool = False
    ) -> None:
        """Weights are not loaded before they are needed, which with a warm cache may be never."""
        if isinstance(model, ModelFiles):
            self.files, model = model, model.skeleton
        else:
            self.model = model
        self.point, self.device = find_hook_point(model, layer, transcode), device
        self.exclusion, self.precision = Exclusion(), FLOAT32  # until it is calibrated
        # Shared with the hooked models `beside` this one.
        self._points = [self.point]
        self._unclaimed: dict[Any, tuple[bytes, dict[HookPoint, Tensor]]] = {}
        # On a CPU, intermediate results of this many tokens stay in cache.
        self.batch_tokens = 1024 if device.type == "cpu" else 16_384

    @cached_property
    def model(self) -> Any:
        parameters = sum(each.numel() for each in self.files.skeleton.parameters())
        check_memory(torch.device("cpu"), 4 * parameters)
        check_memory(self.device, 2 * parameters)
        model = self.files.load()
        swap_layers(model)
        self._set_precision(model)
        return model.to(self.device)

    @cached_property
    def layout(self) -> Layout:
        """A transcoder's rows are the module's input and then its output."""
        tokens = torch.zeros(1, 2, dtype=torch.int64, device=self.device)
        *inputs, output = self._outputs(tokens, [self.point])[self.point]
        input_columns = sum(_per_token(each, tokens, self.point).shape[-1] for each in inputs)
        return Layout.of(input_columns + _per_token(output, tokens, self.point).shape[-1], input_columns)

    def use(self, precision: Precision) -> None:
        self.precision = precision
        if "model" in vars(self):
            self._set_precision(self.model)

    def _set_precision(self, model: Any) -> None:
        """Later blocks stay in float32, since only the error at the hook point is measured."""
        if self.point.blocks:
            blocks = [point.block for point in self._points if point.block is not None]
            last = max(blocks) + 1 if len(blocks) == len(self._points) else None
            set_precision(model.get_submodule(self.point.blocks)[:last], self.precision)

    def beside(self, layer: int | str) -> Self:
        """At another layer of the same model. When both read the same tokens, the model runs once."""
        self.model  # noqa: B018  # Loaded now, so that both have the one copy.
        other = copy.copy(self)
        other.point = find_hook_point(self.files.skeleton, layer, self.point.transcode)
        for name in "layout", "_block_output":
            vars(other).pop(name, None)
        self._points.append(other.point)
        return other

    def kept(self, x: Tensor, tokens: Tensor) -> tuple[Tensor, TokenCounts]:
        """Which of the rows that `read` gave count."""
        return self.exclusion.apply(x, tokens.to(x.device), self.layout)

    def read(self, tokens: Tensor) -> Tensor:
        """[rows, positions] token ids to [rows, positions, columns] float32 activations."""
        # Each layer is calibrated on the same few inputs in turn, so the last of each kind is kept.
        kind, content = (self.precision, tokens.shape), tokens.cpu().numpy().tobytes()
        seen, waiting = self._unclaimed.pop(kind, (None, {}))
        if seen != content or self.point not in waiting:
            rows: dict[HookPoint, list[Tensor]] = {point: [] for point in self._points}
            for part in tokens.to(self.device).split(max(self.batch_tokens // tokens.shape[1], 1)):
                for point, sides in self._outputs(part, self._points).items():
                    columns = [_per_token(side, part, point) for side in sides]
                    rows[point].append(torch.cat(columns, -1) if point.transcode else columns[0])
            waiting = {point: torch.cat(parts) for point, parts in rows.items()}
        if len(waiting) > 1:
            self._unclaimed[kind] = content, waiting
        return waiting.pop(self.point)

    @torch.no_grad()
    def _outputs(self, tokens: Tensor, points: list[HookPoint]) -> dict[HookPoint, list[Any]]:
        """For each point, its module's output, after its input if that is read too."""
        outputs: dict[HookPoint, list[Any]] = {}

        def keep(point: HookPoint, _module: Any, args: Any, keywords: dict[str, Any], output: Any) -> None:
            sides = [module_input(args, keywords), output] if point.transcode else [output]
            if outputs.keys() >= set(points) - {point}:
                outputs[point] = sides
                raise _Reached
            # Later layers may change them in place.
            outputs[point] = [first_of(side).clone() for side in sides]

        with ExitStack() as stack, suppress(_Reached):
            for point in points:
                module = self.model.get_submodule(point.module)
                stack.enter_context(module.register_forward_hook(partial(keep, point), with_kwargs=True))
            self.model(input_ids=tokens, use_cache=False)
        if missed := [point for point in points if point not in outputs]:
            raise InputError(f"the model never runs module '{missed[0].module}'")
        return outputs

    @contextmanager
    def writing(self, change: Callable[[Tensor, Tensor], Tensor]) -> Iterator[None]:
        """Within this, `change` maps what an SAE would read, and the module's output, to a new output."""
        module = self.model.get_submodule(self.point.module)
        forward = module.forward

        def changed(*args: Any, **keywords: Any) -> Any:
            x = first_of(output := forward(*args, **keywords))
            return with_first(output, change(module_input(args, keywords) if self.point.transcode else x, x))

        with replaced_forward(module, changed):
            yield

    @contextmanager
    def splicing(self, change: Callable[[Tensor, Tensor], Tensor]) -> Iterator[None]:
        """As `writing`, but excluded tokens pass through, however the model is called."""
        fed = FedTokens(self.model.get_input_embeddings(), self.exclusion.special_ids)

        def where_kept(read: Tensor, x: Tensor) -> Tensor:
            kept, _ = self.exclusion.apply(x.detach(), fed.tokens_for(x))
            return torch.where(kept[..., None], change(read, x), x)

        # The module that holds the blocks gets the ids or their embeddings.
        decoder = self.model.get_submodule(self.point.blocks.rpartition(".")[0])
        with decoder.register_forward_pre_hook(fed.remember, with_kwargs=True), self.writing(where_kept):
            yield

    def contexts_at_once(self, length: int) -> int:
        """How many contexts' logits to hold at a time."""
        return max(
            (2**23 if self.device.type == "cpu" else 2**28) // (length * self.files.vocabulary.size), 1
        )

    def logits(self, tokens: Tensor, x: Tensor) -> Tensor:
        """The model's output with x in place of the module's. It is differentiable in x."""
        return self._logits(tokens, x, self._block_output)

    def _logits(self, tokens: Tensor, x: Tensor, block_output: Any) -> Tensor:
        with ExitStack() as stack:
            if block_output is not None:
                for block in self.model.get_submodule(self.point.blocks)[: (self.point.block or 0) + 1]:
                    stack.enter_context(replaced_forward(block, lambda *_, **__: with_first(block_output, x)))
            stack.enter_context(self.writing(lambda _read, output: x.reshape(output.shape)))
            return self.model(input_ids=tokens, use_cache=False).logits

    @cached_property
    def _block_output(self) -> Any:
        """A pattern of a block's output, if blocks up to the hook point can be skipped; otherwise None.

        They cannot where later blocks read more than the residual stream, such as shared keys.
        """
        if not self.point.is_block or self.point.transcode:
            return None
        tokens = torch.arange(8, device=self.device)[None]
        (output,) = self._outputs(tokens, [self.point])[self.point]
        if isinstance(output, tuple | list) and any(extra is not None for extra in output[1:]):
            return None
        whole = self._logits(tokens, first_of(output), None)
        try:
            skipping = self._logits(tokens, first_of(output), output)
        except (KeyError, IndexError, TypeError, AttributeError):
            return None
        return output if torch.allclose(skipping, whole, rtol=1e-4, atol=1e-4) else None
