"""A back end for a cross-layer transcoder, which makes it look like one SAE to its architecture.

With L layers of m latents and size d, x and the output are [tokens, L·d], and the encoder is [L·m, d].
The decoder is L·(L + 1)/2 blocks [m, d], by the layer that they write and then by the one that they are from.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from isotrope.kernels.code import SparseCode, places_in
from isotrope.kernels.gradient import RowGradient
from isotrope.kernels.portable import FiringStats, PortableKernels


def decoder_block(source: int, target: int) -> int:
    return target * (target + 1) // 2 + source


def decoder_blocks(layers: int) -> int:
    return decoder_block(0, layers)


class _Routes(NamedTuple):
    """Where a code's entries go. Their values play no part."""

    latents: Tensor  # of the code that this is for
    by_layer: Tensor  # offsets that give each token a row for each layer
    # For each layer: the entries that write to it, and the code of their rows in the decoder.
    writers: list[tuple[Tensor, SparseCode]]


class CrossLayerKernels(PortableKernels):
    """Only what hand-written gradients on a sparse code need. A token's entries come layer by layer."""

    dense_above, runs_ahead = math.inf, False

    def __init__(self, inner: PortableKernels, layers: int) -> None:
        super().__init__(inner.device, inner.dtype)
        self.inner, self.layers = inner, layers
        self._last: _Routes | None = None

    def _each_layer(
        self, select: Callable[..., SparseCode], x: Tensor, encoder: Tensor, bias: Tensor
    ) -> SparseCode:
        parts = zip(x.chunk(self.layers, 1), encoder.chunk(self.layers), bias.chunk(self.layers), strict=True)
        return SparseCode.side_by_side([select(own.contiguous(), *weights) for own, *weights in parts])

    def top_k(self, x: Tensor, encoder: Tensor, bias: Tensor, k: int) -> SparseCode:
        """k in each layer, since a layer cannot wait to see how later ones respond."""
        select = partial(self.inner.top_k, k=min(k, len(encoder) // self.layers))
        return self._each_layer(select, x, encoder, bias)

    def positive(self, x: Tensor, encoder: Tensor, bias: Tensor) -> SparseCode:
        return self._each_layer(self.inner.positive, x, encoder, bias)

    def _routes(self, code: SparseCode) -> _Routes:
        if self._last is not None and self._last.latents is code.latents:
            return self._last
        layers, width, writers = self.layers, code.width // self.layers, []
        edges = torch.arange((len(code.offsets) - 1) * layers + 1, dtype=torch.int32, device=self.device)
        by_layer = torch.searchsorted(code.tokens() * layers + code.latents // width, edges, out_int32=True)
        for target in range(layers):
            counts = by_layer[target + 1 :: layers] - code.offsets[:-1]
            places = places_in(code.offsets[:-1], counts)
            rows = code.latents.index_select(0, places).add_(decoder_block(0, target) * width)
            own = SparseCode.from_counts(counts, rows, code.values[:0], decoder_blocks(layers) * width)
            writers.append((places, own))
        self._last = _Routes(code.latents, by_layer, writers)
        return self._last

    def _by_target(self, code: SparseCode) -> list[SparseCode]:
        writers = self._routes(code).writers
        return [own.with_values(code.values.index_select(0, places)) for places, own in writers]

    def decode(self, code: SparseCode, decoder: Tensor) -> Tensor:
        return torch.cat([self.inner.decode(own, decoder) for own in self._by_target(code)], 1)

    def reconstruct(
        self, code: SparseCode, decoder: Tensor, target: Tensor, weights: Tensor, cost: Tensor
    ) -> tuple[Tensor, Tensor]:
        errors, d_pre = torch.empty_like(target), code.per_entry(cost) * (code.values > 0)
        no_cost, writers = cost.new_zeros(len(decoder)), self._routes(code).writers
        for layer, (own, (places, _)) in enumerate(zip(self._by_target(code), writers, strict=True)):
            wanted, own_weights = target.chunk(self.layers, 1)[layer], weights.chunk(self.layers)[layer]
            error, d_own = self.inner.reconstruct(own, decoder, wanted.contiguous(), own_weights, no_cost)
            errors.chunk(self.layers, 1)[layer].copy_(error)
            # No place comes twice, so the order of the additions cannot matter.
            d_pre.index_add_(0, places, d_own)
        return errors, d_pre

    def gradients(
        self,
        code: SparseCode,
        d_pre: Tensor,
        x: Tensor,
        d_output: Tensor,
        d_encoder: RowGradient | None,
        d_decoder: RowGradient | None,
    ) -> FiringStats:
        """Each layer of each token stands for a token of its own."""
        written, d_rows = SparseCode.joined(self._by_target(code)), torch.cat(d_output.chunk(self.layers, 1))
        self.inner.gradients(written, written.values, d_rows, d_rows, None, d_decoder)
        inputs = x.view(len(x) * self.layers, -1)
        read = replace(code, offsets=self._routes(code).by_layer, shape=(len(inputs), code.width))
        return self.inner.gradients(read, d_pre, inputs, inputs, d_encoder, None)

    def materialise(self, gradient: RowGradient, rows: Tensor) -> Tensor:
        return self.inner.materialise(gradient, rows)

    def squared_norm(self, gradient: RowGradient, rows: Tensor) -> Tensor:
        return self.inner.squared_norm(gradient, rows)

    def adam(
        self, rows: Tensor, gradient: RowGradient, exp_avg: Tensor, exp_avg_sq: Tensor, scalars: Tensor
    ) -> None:
        self.inner.adam(rows, gradient, exp_avg, exp_avg_sq, scalars)
