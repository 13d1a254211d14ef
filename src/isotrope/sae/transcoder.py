"""A transcoder: an SAE that reads a module's input and gives its output."""

from typing import Any

from torch import Tensor, nn

from isotrope.kernels import SparseCode
from isotrope.kernels.matmul import linear
from isotrope.layout import Layout
from isotrope.sae.activations import Activation
from isotrope.sae.model import SAE
from isotrope.whitening import RowWhitener


class Transcoder(SAE):
    """latents = activation(x @ W_enc + b_enc), and ŷ = latents @ W_dec + b_dec + x @ W_skip.T.

    `decode` leaves the skip connection out, as SAELens's does. `whitener` is the output's.
    """

    def __init__(
        self,
        activation: Activation,
        W_enc: Tensor,
        b_enc: Tensor,
        W_dec: Tensor,
        b_dec: Tensor,
        metadata: dict[str, Any] | None = None,
        W_skip: Tensor | None = None,
    ) -> None:
        super().__init__(activation, W_enc, b_enc, W_dec, b_dec, metadata, centres_input=False)
        self.W_skip = None if W_skip is None else nn.Parameter(W_skip.contiguous(), requires_grad=False)
        self.input_whitener: RowWhitener | None = None

    @property
    def architecture(self) -> str:
        return f"{super().architecture} {'' if self.W_skip is None else 'skip '}transcoder"

    def output(self, latents: Tensor | SparseCode, x: Tensor) -> Tensor:
        if self.W_skip is None:
            return self.decode(latents)
        return self.decode(latents) + linear(self._checked(x, self.d_in, "activations"), self.W_skip)

    @property
    def layout(self) -> Layout:
        return Layout.of(self.d_in + self.d_out, self.d_in)
