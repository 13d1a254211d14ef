"""Which tokens of a batch an edit is for, also while `generate` feeds them one at a time."""

from typing import Any

import torch
from torch import Tensor

from isotrope.errors import InputError, explained

_CACHE_NAMES = "cache", "past_key_values", "cache_params"


def _checked(choice: Any, name: str) -> slice | list[int] | None:
    if choice is None or isinstance(choice, slice):
        return choice
    numbers = torch.as_tensor(list(choice) if isinstance(choice, range | set) else choice)
    if numbers.ndim > 1 or (numbers.numel() and (numbers.is_floating_point() or numbers.dtype == torch.bool)):
        raise InputError(f"{name} takes a number, a list of numbers or a slice")
    return numbers.flatten().tolist()


def _mask(choice: slice | list[int] | None, places: Tensor, end: int) -> Tensor:
    """Negative numbers count back from `end`. A slice without a stop has none."""
    if choice is None:
        return torch.ones_like(places, dtype=torch.bool)
    if isinstance(choice, list):
        return torch.isin(places, places.new_tensor([each + end * (each < 0) for each in choice]))
    start, stop = (
        each if each is None or each >= 0 else each + end for each in (choice.start or 0, choice.stop)
    )
    return (
        (places >= start)
        & (places < (torch.inf if stop is None else stop))
        & ((places - start) % (choice.step or 1) == 0)
    )


def _cached_tokens(keywords: dict[str, Any]) -> int:
    """The cache's keyword differs between models and versions."""
    caches = [each for name, each in keywords.items() if name in _CACHE_NAMES and each is not None]
    if not caches:
        return 0
    # A recurrent model's cache has no keys to count.
    with explained(
        "this model's cache does not say where a token is; pass use_cache=False", AttributeError, ValueError
    ):
        if not (done := int(caches[0].get_seq_length())) and not any(
            hasattr(each, "keys") for each in caches[0].layers or [{}]
        ):
            raise ValueError("it is recurrent")
    return done


class ChosenTokens:
    def __init__(self, positions: Any, rows: Any) -> None:
        self._positions, self._rows = _checked(positions, "positions"), _checked(rows, "rows")
        self._mask: Tensor | None = None
        self._prompt_length = 0

    def remember(self, _decoder: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Before each pass."""
        if self._positions is None and self._rows is None:
            return
        fed = next(
            each
            for each in (*args[:1], keywords.get("input_ids"), keywords.get("inputs_embeds"))
            if each is not None
        )
        self.choose(len(fed), fed.shape[1], 0 if self._positions is None else _cached_tokens(keywords))

    def choose(self, rows: int, length: int, done: int = 0) -> None:
        """For a pass over `length` positions, after `done` earlier ones."""
        self._prompt_length = self._prompt_length if done else length
        if isinstance(self._rows, list) and (
            outside := [each for each in self._rows if not -rows <= each < rows]
        ):
            raise InputError(f"there is no row {outside[0]}; the batch has {rows}")
        by_position = _mask(self._positions, torch.arange(done, done + length), self._prompt_length)
        self._mask = _mask(self._rows, torch.arange(rows), rows)[:, None] & by_position

    def mask_for(self, x: Tensor) -> Tensor | bool:
        return True if self._mask is None else self._mask.to(x.device).reshape(x.shape[:-1])
