"""A crosscoder: one SAE on the activations of several layers, or of two models, side by side."""

from torch import Tensor

from isotrope.layout import Layout
from isotrope.sae.model import SAE


class Crosscoder(SAE):
    """It takes and gives [..., sources·d]. Each latent has one value, and a decoder row for each source."""

    def __init__(self, sae: SAE, layout: Layout) -> None:
        weights = sae.W_enc.data, sae.b_enc.data, sae.W_dec.data, sae.b_dec.data
        super().__init__(sae.activation, *weights, sae.metadata, sae.centres_input)
        self._layout, self.whitener = layout, sae.whitener

    @property
    def architecture(self) -> str:
        return f"{super().architecture} crosscoder"

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def decoders(self) -> Tensor:
        """[width, sources, d]."""
        return self.W_dec.unflatten(1, (self.layout.sources, -1))

    @property
    def directions(self) -> Tensor:
        return self.decoders.sum(1)
