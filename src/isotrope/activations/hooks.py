"""Getting at what goes into and comes out of a `transformers` module."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isotrope.activations.hook_points import HookPoint
from isotrope.errors import InputError

# An id that no vocabulary has.
_ORDINARY = 2**40
_unhooked = ContextVar("unhooked", default=False)


class Reached(Exception):
    """Ends a forward pass."""


def first_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def with_first(output: Any, x: Tensor) -> Any:
    return (x, *output[1:]) if isinstance(output, tuple | list) else x


def module_input(args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return args[0] if args else keywords.get("hidden_states")


def normalised(x: Tensor, centres: bool, epsilon: float) -> Tensor:
    x = x.float() - centres * x.float().mean(-1, keepdim=True)
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


@dataclass
class _Replacement:
    forward: Callable[..., Any]
    replaced: Callable[..., Any]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return (self.replaced if _unhooked.get() else self.forward)(*args, **keywords)


@contextmanager
def unhooked(model: nn.Module) -> Iterator[None]:
    """The model as it was built, without dropout. Nobody's hooks or splices see what runs within this."""
    empty = {"_forward_hooks": OrderedDict, "_forward_pre_hooks": OrderedDict, "training": bool}
    saved = [(module, {name: vars(module)[name] for name in empty}) for module in model.modules()]
    token = _unhooked.set(True)
    for module, _ in saved:
        vars(module).update({name: make() for name, make in empty.items()})
    try:
        yield
    finally:
        _unhooked.reset(token)
        for module, state in saved:
            vars(module).update(state)


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Unlike with a hook, all hooks see the change, whenever they were added."""
    module.forward = own = _Replacement(forward, module.forward)
    try:
        yield
    finally:
        # A later replacement may still be in place, and calls this one.
        own.forward = own.replaced
        while isinstance(top := module.forward, _Replacement) and top.forward is top.replaced:
            module.forward = top.replaced
        if getattr(module.forward, "__func__", None) is type(module).forward:
            del module.forward


@contextmanager
def tapped(
    model: Any, blocks: str, point: HookPoint, change: Callable[[Tensor], Tensor], after_hooks: bool = False
) -> Iterator[None]:
    """Within this, `change` maps the value at a proven point to the one that the model goes on with.

    The module's forward hooks see the change, unless it comes `after_hooks` and sees theirs.
    """
    module, stream = model.get_submodule(point.module), list[Tensor]()
    forward = module.forward

    def changed(x: Any) -> Tensor:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise InputError(f"'{point.name}' holds no activations")
        if point.norm:
            change(normalised(x, *point.norm))
            return x
        if point.scale == 1 and not point.with_stream:
            return change(x)
        value = point.scale * x + (stream.pop().reshape(x.shape).to(x.device) if point.with_stream else 0)
        # The block adds the branch to a stream of its own, so that is how a change gets in.
        return x + (change(value) - value) / point.scale

    def at_input(_module: Any, args: Any, keywords: Any) -> Any:
        x = changed(module_input(args, keywords))
        return ((x, *args[1:]), keywords) if args else (args, keywords | {"hidden_states": x})

    def at_output(output: Any) -> Any:
        return with_first(output, changed(first_of(output)))

    with ExitStack() as stack:
        if point.at_input:
            stack.enter_context(module.register_forward_pre_hook(at_input, with_kwargs=True))
        elif after_hooks:
            stack.enter_context(module.register_forward_hook(lambda *call: at_output(call[2])))
        else:
            stack.enter_context(replaced_forward(module, lambda *args, **kw: at_output(forward(*args, **kw))))
        if point.with_stream:
            stack.enter_context(_remembering_input(model.get_submodule(blocks)[point.block], stream))
        yield


def _remembering_input(block: nn.Module, seen: list[Tensor]) -> AbstractContextManager[None]:
    """As it is after all hooks."""
    forward = block.forward

    def remember(*args: Any, **keywords: Any) -> Any:
        seen[:] = [module_input(args, keywords)]
        return forward(*args, **keywords)

    return replaced_forward(block, remember)


@contextmanager
def skipping(blocks: Any, count: int, pattern: Any, x: Tensor) -> Iterator[None]:
    """The first `count` blocks do not run, and the last of them gives x, in the form of the output `pattern`.

    The others give NaN, so that a model which still needs them cannot go wrong unseen.
    """
    empty = [None] * len(pattern) if isinstance(pattern, tuple | list) else None
    x = x.to(first_of(pattern).dtype)
    last, others = with_first(empty, x), with_first(empty, torch.full_like(x, torch.nan))
    with ExitStack() as stack:
        for index, block in enumerate(blocks[:count]):
            output = last if index == count - 1 else others
            stack.enter_context(replaced_forward(block, lambda *_, output=output, **__: output))
        yield


class FedTokens:
    """The tokens of the pass that is running. Of embeddings, only the special tokens' are told apart."""

    def __init__(self, embedding: nn.Module, special_ids: tuple[int, ...]) -> None:
        self._embedding, self._special_ids = embedding, special_ids
        self._tokens: Tensor | None = None

    @torch.no_grad()
    def remember(self, _module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._tokens = args[0] if args else keywords.get("input_ids")
        if self._tokens is None and (embeddings := keywords.get("inputs_embeds")) is not None:
            self._tokens = torch.full(embeddings.shape[:-1], _ORDINARY, device=embeddings.device)
            for token in self._special_ids:
                # Not through its hooks, which are not about this.
                own = self._embedding.forward(torch.tensor([[token]], device=embeddings.device))
                self._tokens[torch.isclose(embeddings, own.to(embeddings)).all(-1)] = token

    def tokens_for(self, x: Tensor) -> Tensor | None:
        if self._tokens is None or self._tokens.numel() != x[..., 0].numel():
            return None
        return self._tokens.to(x.device).reshape(x.shape[:-1])
