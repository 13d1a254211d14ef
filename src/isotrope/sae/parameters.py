"""One process's latents of an SAE, in the space that it trains in."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from isotrope.kernels import RowGradient

Matrix = TypeVar("Matrix", Tensor, RowGradient)


@dataclass
class Parameters(Generic[Matrix]):
    encoder: Matrix  # [width, d_in]
    decoder: Matrix  # [width, d_out]
    vectors: dict[str, Tensor]  # [width]: b_enc, and the architecture's own
    shared: dict[str, Tensor]  # the same in every process: b_dec [d_out], and any skip [d_out, d_in]

    @property
    def b_enc(self) -> Tensor:
        return self.vectors["b_enc"]

    @property
    def b_dec(self) -> Tensor:
        return self.shared["b_dec"]

    @property
    def small(self) -> dict[str, Tensor]:
        return self.vectors | self.shared


class Weights(Parameters[Tensor]):
    """Also each of Adam's moments."""

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.encoder, self.decoder, *self.small.values()))

    def zeros_like(self, zeros: Callable[..., Tensor]) -> "Weights":
        return Weights(zeros(*self.encoder.shape), zeros(*self.decoder.shape), *self._small_zeros(zeros))

    def empty_gradients(self, zeros: Callable[..., Tensor], unit_decoder: bool) -> "Gradients":
        encoder = RowGradient(lambda: zeros(*self.encoder.shape))
        decoder = RowGradient(lambda: zeros(*self.decoder.shape), tangent=unit_decoder)
        return Gradients(encoder, decoder, *self._small_zeros(zeros))

    def _small_zeros(self, zeros: Callable[..., Tensor]) -> Iterator[dict[str, Tensor]]:
        for group in self.vectors, self.shared:
            yield {name: zeros(*each.shape) for name, each in group.items()}


class Gradients(Parameters[RowGradient]):
    pass
