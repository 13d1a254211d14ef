"""Transcoders for several layers of a model, each of which may write to the later layers too."""

import itertools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from isotrope.errors import InputError
from isotrope.kernels import SparseCode
from isotrope.layout import Layout
from isotrope.sae.model import SAE
from isotrope.sae.transcoder import Transcoder
from isotrope.whitening import RowWhitener


class CrossLayerTranscoder(SAE):
    """It takes the MLPs' inputs side by side, [..., layers·d], and gives their outputs in the same form.

    The weights are in `layers`. Each reads one MLP's input, and gives what it adds to that MLP's output and
    the later ones, side by side. In a set of per-layer transcoders, each gives its own MLP's alone.
    Latents are numbered layer after layer.
    """

    def __init__(self, layers: Sequence[Transcoder], metadata: dict[str, Any] | None = None) -> None:
        nn.Module.__init__(self)
        self._describe(metadata)
        self.input_whitener: RowWhitener | None = None
        self._layers, self.d = nn.ModuleList(layers), layers[0].d_in
        reaches = [each.d_out / self.d for each in layers]
        self.is_set = set(reaches) == {1}
        if any(each.d_in != self.d for each in layers) or not (
            self.is_set or reaches == list(range(len(layers), 0, -1))
        ):
            raise InputError("the layers' transcoders have sizes that do not fit together")
        # The first latent of each layer, and the end.
        self.starts = list(itertools.accumulate((each.width for each in layers), initial=0))

    @property
    def layers(self) -> list[Transcoder]:
        return list(self._layers)  # type: ignore[arg-type]

    @property
    def d_in(self) -> int:
        return len(self.layers) * self.d

    @property
    def d_out(self) -> int:
        return self.d_in

    @property
    def width(self) -> int:
        return self.starts[-1]

    @property
    def layout(self) -> Layout:
        return Layout.of(2 * self.d_in, self.d_in, len(self.layers))

    @property
    def architecture(self) -> str:
        name = self.metadata.get("training_architecture") or self.layers[0].activation.name
        return f"{name} {'transcoder set' if self.is_set else 'cross-layer transcoder'}"

    @property
    def directions(self) -> Tensor:
        return torch.cat([each.W_dec.unflatten(1, (-1, self.d)).sum(1) for each in self.layers])

    def _inputs(self, x: Tensor) -> tuple[Tensor, ...]:
        return self._checked(x, self.d_in, "activations").split(self.d, -1)

    def encode(self, x: Tensor, sparse: bool = False) -> Any:
        pairs = zip(self.layers, self._inputs(x), strict=True)
        if not sparse:
            return torch.cat([each.encode(own) for each, own in pairs], -1)
        for each in self.layers:
            each.kernels = self.kernels
        code = SparseCode.side_by_side([each.encode(own.contiguous(), sparse=True) for each, own in pairs])
        return replace(code, shape=(*x.shape[:-1], self.width))

    def _by_layer(self, latents: Tensor | SparseCode) -> Sequence[Tensor | SparseCode]:
        edges = itertools.pairwise(self.starts)
        if isinstance(latents, SparseCode):
            return [latents.part(start, stop) for start, stop in edges]
        latents = self._checked(latents, self.width, "latents")
        return [latents[..., start:stop] for start, stop in edges]

    def add_output(self, total: Tensor, layer: int, output: Tensor) -> Tensor:
        """Adds what that layer's transcoder gave to its place in [..., layers·d]."""
        total[..., layer * self.d : layer * self.d + output.shape[-1]] += output
        return total

    def decode(self, latents: Tensor | SparseCode) -> Tensor:
        total = torch.zeros(*latents.shape[:-1], self.d_out, dtype=self.dtype, device=self.device)
        for layer, own in enumerate(self._by_layer(latents)):
            self.add_output(total, layer, self.layers[layer].decode(own))
        return total

    def output(self, latents: Tensor | SparseCode, x: Tensor) -> Tensor:
        total = self.decode(latents)
        for layer, (each, own) in enumerate(zip(self.layers, self._inputs(x), strict=True)):
            if each.W_skip is not None:
                self.add_output(total, layer, own @ each.W_skip.T)
        return total

    def rescale_(self, factors: Tensor) -> Self:
        for each, (start, stop) in zip(self.layers, itertools.pairwise(self.starts), strict=True):
            each.rescale_(factors[start:stop])
        return self

    def joined(self, join: Callable[[Tensor], Tensor]) -> Self:
        whole = type(self)([each.joined(join) for each in self.layers], self.metadata)
        whole.whitener, whole.input_whitener = self.whitener, self.input_whitener
        return whole

    def checksum(self) -> int:
        return zlib.crc32(str([each.checksum() for each in self.layers]).encode())
