"""A model run up to one module, or on from it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from isotrope.activations.mixed_precision import FLOAT32, Precision, set_precision, swap_layers
from isotrope.activations.models import ModelFiles
from isotrope.activations.sites import Site, find_site
from isotrope.errors import InputError
from isotrope.resources import check_memory
from isotrope.text.vocabulary import Vocabulary


class _Reached(Exception):
    """Ends the forward pass."""


def first_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def with_first(output: Any, x: Tensor) -> Any:
    return (x, *output[1:]) if isinstance(output, tuple | list) else x


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        if before:
            module.forward = before
        else:
            del module.forward


def module_input(args: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    x = args[0] if args else keywords.get("hidden_states")
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise InputError("this module does not read activations, so it cannot be transcoded")
    return x


def _per_token(output: Any, tokens: Tensor, site: Site) -> Tensor:
    x = first_of(output)
    # Some models merge rows and positions inside a block.
    if not isinstance(x, Tensor) or (x.shape[:-1] not in (tokens.shape, (tokens.numel(),))):
        raise InputError(f"module '{site.module}' does not give one vector per token")
    return x.reshape(*tokens.shape, -1).float()


class Tap:
    def __init__(
        self,
        name: str,
        layer: int | str,
        device: torch.device,
        revision: str | None = None,
        with_input: bool = False,
    ) -> None:
        self.files = ModelFiles(name, revision)
        self.site = find_site(self.files.skeleton, layer, with_input)
        self.vocabulary = Vocabulary(
            self.files.tokenizer, self.files.skeleton.get_input_embeddings().weight.shape[0]
        )
        self.device, self._precision = device, FLOAT32
        # Shared with the taps `beside` this one.
        self._sites, self._unclaimed = [self.site], dict[Any, tuple[bytes, dict[Site, Tensor]]]()
        self._input_columns: dict[Site, int] = {}
        # On a CPU, intermediate results of this many tokens stay in cache.
        self.batch_tokens = 1024 if device.type == "cpu" else 16_384

    def contexts_at_once(self, length: int) -> int:
        """How many contexts' logits to hold at a time."""
        return max((2**23 if self.device.type == "cpu" else 2**28) // (length * self.vocabulary.size), 1)

    @cached_property
    def model(self) -> Any:
        parameters = sum(each.numel() for each in self.files.skeleton.parameters())
        check_memory(torch.device("cpu"), 4 * parameters)
        check_memory(self.device, 2 * parameters)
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
            blocks = [site.block for site in self._sites if site.block is not None]
            last = max(blocks) + 1 if len(blocks) == len(self._sites) else None
            set_precision(model.get_submodule(self.site.blocks)[:last], self._precision)

    def _hooked(self, site: Site, change: Callable[..., Any]) -> AbstractContextManager[Any]:
        """`change` takes the module's arguments, keywords and output."""
        module = self.model.get_submodule(site.module)
        return module.register_forward_hook(lambda _module, *seen: change(*seen), with_kwargs=True)

    @property
    def input_columns(self) -> int:
        """How many of a row's columns are the module's input. Known once anything has been read."""
        return self._input_columns[self.site] if self.site.with_input else 0

    def beside(self, layer: int | str) -> "Tap":
        """A tap at another layer of the same model. When both read the same tokens, the model runs once."""
        self.model  # noqa: B018  # Loaded now, so that both have the one copy.
        other = copy.copy(self)
        other.site = find_site(self.files.skeleton, layer, self.site.with_input)
        self._sites.append(other.site)
        return other

    def read(self, tokens: Tensor) -> Tensor:
        """[rows, positions] token ids to [rows, positions, d] float32 activations."""
        # Each layer is calibrated on the same few inputs in turn, so the last of each kind is kept.
        kind, content = (self._precision, tokens.shape), tokens.cpu().numpy().tobytes()
        seen, waiting = self._unclaimed.pop(kind, (None, {}))
        if seen != content or self.site not in waiting:
            waiting.clear()
            parts = tokens.to(self.device).split(max(self.batch_tokens // tokens.shape[1], 1))
            outputs = [self._outputs(part, self._sites) for part in parts]
            for site in self._sites:
                waiting[site] = torch.cat(
                    [_per_token(each[site], part, site) for each, part in zip(outputs, parts, strict=True)]
                )
        if len(waiting) > 1:
            self._unclaimed[kind] = content, waiting
        return waiting.pop(self.site)

    @torch.no_grad()
    def _outputs(self, tokens: Tensor, sites: list[Site]) -> dict[Site, Any]:
        outputs: dict[Site, Any] = {}

        def keep(site: Site, args: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
            if site.with_input:
                sides = [_per_token(each, tokens, site) for each in (module_input(args, keywords), output)]
                output, self._input_columns[site] = torch.cat(sides, -1), sides[0].shape[-1]
            if outputs.keys() >= set(sites) - {site}:
                outputs[site] = output
                raise _Reached
            # Later layers may change it in place.
            outputs[site] = first_of(output).clone()

        with ExitStack() as stack, suppress(_Reached):
            for site in sites:
                stack.enter_context(self._hooked(site, partial(keep, site)))
            self.model(input_ids=tokens, use_cache=False)
        if missed := [site for site in sites if site not in outputs]:
            raise InputError(f"the model never runs module '{missed[0].module}'")
        return outputs

    def logits(self, tokens: Tensor, x: Tensor) -> Tensor:
        """The model's output with x in place of the module's. It is differentiable in x."""
        return self._logits(tokens, x, self._block_output)

    def _logits(self, tokens: Tensor, x: Tensor, block_output: Any) -> Tensor:
        with ExitStack() as stack:
            if block_output is not None:
                for block in self.model.get_submodule(self.site.blocks)[: (self.site.block or 0) + 1]:
                    stack.enter_context(replaced_forward(block, lambda *_, **__: with_first(block_output, x)))
            stack.enter_context(
                self._hooked(
                    self.site, lambda _a, _k, output: with_first(output, x.reshape(first_of(output).shape))
                )
            )
            return self.model(input_ids=tokens, use_cache=False).logits

    @cached_property
    def _block_output(self) -> Any:
        """A pattern of a block's output, if blocks up to the tap can be skipped; otherwise None.

        They cannot where later blocks read more than the residual stream, such as shared keys.
        """
        if not self.site.is_block or self.site.with_input:
            return None
        tokens = torch.arange(8, device=self.device)[None]
        output = self._outputs(tokens, [self.site])[self.site]
        if isinstance(output, tuple | list) and any(extra is not None for extra in output[1:]):
            return None
        whole = self._logits(tokens, first_of(output), None)
        try:
            skipping = self._logits(tokens, first_of(output), output)
        except (KeyError, IndexError, TypeError, AttributeError):
            return None
        return output if torch.allclose(skipping, whole, rtol=1e-4, atol=1e-4) else None
