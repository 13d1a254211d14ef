"""Getting at what goes into and comes out of a `transformers` module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isotrope.errors import InputError


def first_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def with_first(output: Any, x: Tensor) -> Any:
    return (x, *output[1:]) if isinstance(output, tuple | list) else x


def module_input(args: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    x = args[0] if args else keywords.get("hidden_states")
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise InputError("this module does not read activations, so it cannot be transcoded")
    return x


@dataclass
class _Replacement:
    forward: Callable[..., Any]
    replaced: Callable[..., Any]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.forward(*args, **keywords)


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


class FedTokens:
    """The tokens of the pass that is running. Of embeddings, only the special tokens' are told apart."""

    def __init__(self, embedding: nn.Module, special_ids: tuple[int, ...]) -> None:
        self._embedding, self._special_ids = embedding, special_ids
        self._tokens: Tensor | None = None

    @torch.no_grad()
    def remember(self, _module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._tokens = args[0] if args else keywords.get("input_ids")
        if self._tokens is None and (embeddings := keywords.get("inputs_embeds")) is not None:
            self._tokens = torch.full(embeddings.shape[:-1], -1, device=embeddings.device)
            for token in self._special_ids:
                # Not through its hooks, which are not about this.
                own = self._embedding.forward(torch.tensor([[token]], device=embeddings.device))
                self._tokens[torch.isclose(embeddings, own.to(embeddings)).all(-1)] = token

    def tokens_for(self, x: Tensor) -> Tensor | None:
        if self._tokens is None or self._tokens.numel() != x[..., 0].numel():
            return None
        return self._tokens.to(x.device).reshape(x.shape[:-1])
