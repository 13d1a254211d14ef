"""A cross-layer transcoder in Triton, whose kernels take all layers at once and never wait."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from isotrope.kernels.code import SparseCode
from isotrope.kernels.cuda.backend import TritonKernels
from isotrope.kernels.portable import PortableKernels


class TritonCrossLayerKernels(TritonKernels):
    """As `CrossLayerKernels`."""

    dense_above = math.inf

    def __init__(self, inner: PortableKernels, layers: int) -> None:
        super().__init__(inner.device, inner.dtype)
        self.inner, self.layers = inner, layers
        read = [(layer, layer) for layer in range(layers)]
        written = [(source, target) for target in range(layers) for source in range(target + 1)]
        self._tables = {len(each): torch.tensor(each, device=self.device) for each in (read, written)}

    def pre_activations(self, x: Tensor, encoder: Tensor, bias: Tensor) -> Iterator[Tensor]:
        weights = self.rounded("weight", encoder, self.dtype).unflatten(0, (self.layers, -1))
        for chunk in x.to(self.dtype).split(self.chunk_rows(len(encoder))):
            pre = bias.to(self.dtype).expand(len(chunk), -1).clone(memory_format=torch.contiguous_format)
            self._by_layer(pre).baddbmm_(self._by_layer(chunk), weights.mT)
            yield pre

    def _by_layer(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (self.layers, -1)).transpose(0, 1)

    def _top_k(self, pre: Tensor, k: int) -> tuple[Tensor, Tensor]:
        width = pre.shape[1] // self.layers
        values, latents = super()._top_k(pre.view(-1, width), min(k, width))
        firsts = torch.arange(0, pre.shape[1], width, dtype=latents.dtype, device=self.device)
        latents = latents.view(len(pre), self.layers, -1) + firsts[:, None]
        return values.view(len(pre), -1), latents.flatten(1)

    def _offsets_by_layer(self, code: SparseCode) -> Tensor:
        return code.in_groups(code.latents // (code.width // self.layers), self.layers).offsets

    def _blocks(self, per_latent: int) -> Tensor | None:
        return self._tables.get(per_latent)
