"""An SAE's parameters in whitened space, or something of their shapes."""

from dataclasses import dataclass

from torch import Tensor

from isotrope.kernels import RowGradient


@dataclass
class Parameters[Matrix: (Tensor, RowGradient)]:
    encoder: Matrix  # [width, d_in]
    decoder: Matrix  # [width, d_out]
    small: dict[str, Tensor]  # b_enc, b_dec, any skip [d_out, d_in], and the architecture's own

    @property
    def b_enc(self) -> Tensor:
        return self.small["b_enc"]

    @property
    def b_dec(self) -> Tensor:
        return self.small["b_dec"]


class Weights(Parameters[Tensor]):
    """Also each of Adam's moments."""

    def named(self) -> dict[str, Tensor]:
        return {"encoder": self.encoder, "decoder": self.decoder} | self.small


class Gradients(Parameters[RowGradient]):
    pass
