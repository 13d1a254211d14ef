"""JumpReLU: a latent fires where its pre-activation is above its own threshold."""

from typing import ClassVar

from torch import Tensor, nn

from isotrope.kernels import PortableKernels, SparseCode


class JumpRelu(nn.Module):
    name: ClassVar[str] = "jumprelu"
    threshold: Tensor  # [width]

    def __init__(self, threshold: Tensor) -> None:
        super().__init__()
        self.register_buffer("threshold", threshold.clamp_min(0))

    def activate(self, pre: Tensor) -> Tensor:
        return pre * (pre > self.threshold)

    def select(self, kernels: PortableKernels, x: Tensor, encoder: Tensor, bias: Tensor) -> SparseCode:
        code = kernels.positive(x, encoder, bias - self.threshold)
        return code.with_values(code.values + self.threshold[code.latents])
