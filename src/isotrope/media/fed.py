"""Which positions of a running pass over images or sound an SAE was trained on."""

from typing import Any

import torch
from torch import Tensor

from isotrope.media.item import IMAGES


def chosen_positions(token_type: str | None, leading: int, positions: int) -> Tensor:
    """Of an image. A class token comes first, then any registers, and then the patches."""
    places = torch.arange(positions)
    if token_type in (None, "patch"):
        return places >= leading
    return (places < leading) & ((places == 0) == (token_type == "class"))


class FedPositions:
    """As `FedTokens`. `ours` is what the SAE has recorded."""

    def __init__(self, kind: str, ours: dict[str, Any]) -> None:
        self._kind, self._ours = kind, ours
        self._filled, self._steps = torch.ones(1), 1  # of each recording's input, and of all

    def remember(self, _encoder: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if (mask := keywords.get("attention_mask")) is not None:
            self._filled, self._steps = mask.sum(1).cpu(), mask.shape[1]
        elif self._kind != IMAGES:
            x: Any = args[0] if args else keywords.get("input_features", keywords.get("input_values"))
            # Padding is the same from the end of the sound on, but for the reach of a spectrogram's window.
            differs, self._steps = (
                (x != x[..., -1:]).reshape(len(x), -1, x.shape[-1]).any(1).cpu(),
                x.shape[-1],
            )
            ends = (differs * torch.arange(1, self._steps + 1)).amax(1)
            self._filled = torch.where(ends < self._steps - 1, ends - 2 * (x.ndim == 3), self._steps)

    def tokens_for(self, x: Tensor) -> Tensor:
        """0 where a position counts, and −1 elsewhere."""
        if self._kind == IMAGES:
            chosen = chosen_positions(
                self._ours.get("token_type"), self._ours.get("leading_tokens", 0), x.shape[1]
            )
        else:
            chosen = torch.arange(x.shape[1]) * self._steps < self._filled[:, None] * x.shape[1]
        return chosen.to(x.device).long().expand(x.shape[:2]) - 1
