"""A model run up to one module, or on from it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from isotrope.activations.mixed_precision import FLOAT32, Precision, set_precision, swap_layers
from isotrope.activations.models import ModelFiles
from isotrope.activations.sites import find_site
from isotrope.errors import InputError
from isotrope.text.contexts import Vocabulary


class _Reached(Exception):
    """Carries the activations out of the forward pass, which ends there."""


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def _with_first(output: Any, x: Tensor) -> Any:
    return (x, *output[1:]) if isinstance(output, tuple | list) else x


class Tap:
    def __init__(
        self, name: str, layer: int | str, device: torch.device, revision: str | None = None
    ) -> None:
        self.files = ModelFiles(name, revision)
        self.site = find_site(self.files.skeleton, layer)
        self.vocabulary = Vocabulary(
            self.files.tokenizer, self.files.skeleton.get_input_embeddings().weight.shape[0]
        )
        self.device, self._precision = device, FLOAT32
        # On a CPU, intermediate results of this many tokens stay in cache.
        self.batch_tokens = 1024 if device.type == "cpu" else 16_384

    @cached_property
    def model(self) -> Any:
        model = self.files.load()
        swap_layers(model)
        self._set_precision(model)
        return model.to(self.device)

    @property
    def longest(self) -> int:
        """The longest context that the model takes."""
        return getattr(self.files.config.get_text_config(), "max_position_embeddings", None) or 2**31

    def check_context(self, length: int) -> None:
        if length > self.longest:
            raise InputError(f"--context {length} is above the model's limit, {self.longest}")

    def use(self, precision: Precision) -> None:
        self._precision = precision
        # The weights are not loaded before they are needed, which with a warm cache may be never.
        if "model" in vars(self):
            self._set_precision(self.model)

    def _set_precision(self, model: Any) -> None:
        """Blocks after the tap stay in float32, since only the tap's error is measured."""
        if self.site.blocks:
            last = None if self.site.block is None else self.site.block + 1
            set_precision(model.get_submodule(self.site.blocks)[:last], self._precision)

    @contextmanager
    def _hooked(self, change: Callable[[Any], Any]) -> Iterator[None]:
        module = self.model.get_submodule(self.site.module)
        with module.register_forward_hook(lambda _module, _inputs, output: change(output)):
            yield

    def read(self, tokens: Tensor) -> Tensor:
        """[rows, positions] token ids to [rows, positions, d] float32 activations."""
        rows = max(self.batch_tokens // tokens.shape[1], 1)
        return torch.cat([self._read(part) for part in tokens.to(self.device).split(rows)])

    def _read(self, tokens: Tensor) -> Tensor:
        x = _first(self._output(tokens))
        # Some models merge rows and positions inside a block.
        if not isinstance(x, Tensor) or (x.shape[:-1] not in (tokens.shape, (tokens.numel(),))):
            raise InputError(f"module '{self.site.module}' does not give one vector per token")
        return x.reshape(*tokens.shape, -1).float()

    @torch.no_grad()
    def _output(self, tokens: Tensor) -> Any:
        def stop(output: Any) -> None:
            raise _Reached(output)

        try:
            with self._hooked(stop):
                self.model(input_ids=tokens, use_cache=False)
        except _Reached as reached:
            return reached.args[0]
        raise InputError(f"the model never runs module '{self.site.module}'")

    @torch.no_grad()
    def logits(self, tokens: Tensor, x: Tensor) -> Tensor:
        """The model's output with x in place of the tap's activations."""
        return self._logits(tokens, x, self._block_output)

    def _logits(self, tokens: Tensor, x: Tensor, block_output: Any) -> Tensor:
        with ExitStack() as stack:
            if block_output is not None:
                for block in self.model.get_submodule(self.site.blocks)[: (self.site.block or 0) + 1]:
                    stack.enter_context(
                        patch.object(block, "forward", lambda *_, **__: _with_first(block_output, x))
                    )
            stack.enter_context(
                self._hooked(lambda output: _with_first(output, x.reshape(_first(output).shape)))
            )
            return self.model(input_ids=tokens, use_cache=False).logits

    @cached_property
    def _block_output(self) -> Any:
        """A pattern of a block's output, if blocks up to the tap can be skipped; otherwise None.

        They cannot where later blocks read more than the residual stream, such as shared keys.
        """
        if not self.site.is_block:
            return None
        tokens = torch.arange(8, device=self.device)[None]
        output = self._output(tokens)
        if isinstance(output, tuple | list) and any(extra is not None for extra in output[1:]):
            return None
        whole = self._logits(tokens, _first(output), None)
        try:
            skipping = self._logits(tokens, _first(output), output)
        except (KeyError, IndexError, TypeError, AttributeError):
            return None
        return output if torch.allclose(skipping, whole, rtol=1e-4, atol=1e-4) else None
