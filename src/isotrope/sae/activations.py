"""The activation functions of trained SAEs."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from isotrope.kernels import PortableKernels, SparseCode
from isotrope.kernels.matmul import linear

# Of dense latents that are held at once.
DENSE_ELEMENTS = 2**24


class Activation(nn.Module):
    """`forward` maps [..., width] pre-activations to latents."""

    name: ClassVar[str]

    def select(self, kernels: PortableKernels, x: Tensor, encoder: Tensor, bias: Tensor) -> SparseCode:
        """The latents of x @ encoder.T + bias, as a sparse code. Subclasses know faster ways."""
        parts = x.split(max(DENSE_ELEMENTS // len(encoder), 1))
        return SparseCode.joined([SparseCode.from_dense(self(linear(part, encoder, bias))) for part in parts])

    def free_scales(self, wanted: Tensor) -> Tensor:
        """The factors nearest to those wanted by which latents can be scaled with no change to the output."""
        return torch.ones_like(wanted)


class Relu(Activation):
    name = "relu"

    def forward(self, pre: Tensor) -> Tensor:
        return pre.relu()

    def select(self, kernels: PortableKernels, x: Tensor, encoder: Tensor, bias: Tensor) -> SparseCode:
        return kernels.positive(x, encoder, bias)

    def free_scales(self, wanted: Tensor) -> Tensor:
        return wanted


class TopK(Activation):
    name = "topk"

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k

    def extra_repr(self) -> str:
        return f"k={self.k}"

    def forward(self, pre: Tensor) -> Tensor:
        values, latents = pre.topk(self.k, sorted=False)
        return torch.zeros_like(pre).scatter_(-1, latents, values.relu())

    def select(self, kernels: PortableKernels, x: Tensor, encoder: Tensor, bias: Tensor) -> SparseCode:
        return kernels.top_k(x, encoder, bias, self.k)

    def free_scales(self, wanted: Tensor) -> Tensor:
        """Only one factor for all leaves the winners as they are."""
        return wanted.mean().expand_as(wanted)


class JumpRelu(Activation):
    name = "jumprelu"
    threshold: Tensor  # [width]

    def __init__(self, threshold: Tensor) -> None:
        super().__init__()
        self.register_buffer("threshold", threshold.clamp_min(0))

    def forward(self, pre: Tensor) -> Tensor:
        return pre * (pre > self.threshold)

    def select(self, kernels: PortableKernels, x: Tensor, encoder: Tensor, bias: Tensor) -> SparseCode:
        return kernels.above(x, encoder, bias, self.threshold)

    def free_scales(self, wanted: Tensor) -> Tensor:
        return wanted


def gated_as_jumprelu(
    W_enc: Tensor, b_gate: Tensor, b_mag: Tensor, r_mag: Tensor
) -> tuple[JumpRelu, Tensor, Tensor]:
    """A Gated encoder is a JumpReLU one: its gate opens where the magnitude passes a fixed value."""
    scale = r_mag.exp()
    return JumpRelu(b_mag - b_gate * scale), W_enc * scale, b_mag
