"""A code whose consecutive groups of latents are decoded apart, each with a gradient of its own."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from isotrope.kernels.code import SparseCode
from isotrope.kernels.dense import DenseCode
from isotrope.kernels.gradient import RowGradient
from isotrope.kernels.portable import FiringStats
from isotrope.kernels.sharded import ShardedKernels


class SparseGroups:
    def __init__(self, kernels: ShardedKernels, code: SparseCode, ends: Tensor, decoder: Tensor) -> None:
        """A token's entries come by latent, so new offsets split it into one row for each group."""
        self._kernels, self._decoder, self._groups = kernels, decoder, len(ends)
        group = torch.bucketize(code.latents + kernels.own_latents.start, ends, right=True)
        rows = (len(code.offsets) - 1) * self._groups
        edges = torch.arange(rows + 1, device=ends.device)
        offsets = torch.searchsorted(code.tokens() * self._groups + group, edges, out_int32=True)
        self._split = SparseCode(offsets, code.latents, code.values, (rows, code.width))

    def decode(self) -> Tensor:
        """[tokens, groups, d]."""
        return self._kernels.decode(self._split, self._decoder).unflatten(0, (-1, self._groups))

    def gradients(
        self, x: Tensor, d_parts: Tensor, d_encoder: RowGradient, d_decoder: RowGradient
    ) -> FiringStats:
        backend, d_rows, no_cost = (
            self._kernels.backend,
            d_parts.flatten(0, 1),
            x.new_zeros(len(self._decoder)),
        )
        d_pre = backend.decode_backward(self._split, self._decoder, d_rows, no_cost)
        repeated = x.repeat_interleave(self._groups, 0)
        return backend.gradients(self._split, d_pre, repeated, d_rows, d_encoder, d_decoder)


class DenseGroups:
    def __init__(
        self, kernels: ShardedKernels, code: DenseCode, ends: Sequence[int], decoder: Tensor
    ) -> None:
        self._kernels, self._decoder, self._shape = (
            kernels,
            decoder,
            (len(code.values), len(ends), decoder.shape[1]),
        )
        edges = (min(max(end - kernels.own_latents.start, 0), len(decoder)) for end in (0, *ends))
        # Those of which this process holds any latents.
        self._groups = {
            group: (slice(start, stop), DenseCode(code.values[:, start:stop].contiguous()))
            for group, (start, stop) in enumerate(pairwise(edges))
            if start < stop
        }

    def decode(self) -> Tensor:
        parts = self._decoder.new_zeros(self._shape)
        for group, (latents, code) in self._groups.items():
            parts[:, group] = self._kernels.local.decode(code, self._decoder[latents])
        return self._kernels.total(parts)

    def gradients(
        self, x: Tensor, d_parts: Tensor, d_encoder: RowGradient, d_decoder: RowGradient
    ) -> FiringStats:
        dense, firing = self._kernels.local, []
        for group, (latents, code) in self._groups.items():
            decoder, d_output = self._decoder[latents], d_parts[:, group].contiguous()
            d_pre = dense.decode_backward(code, decoder, d_output, x.new_zeros(len(decoder)))
            firing.append(
                dense.gradients(code, d_pre, x, d_output, d_encoder.part(latents), d_decoder.part(latents))
            )
        return FiringStats(*map(torch.cat, zip(*firing, strict=True)))
