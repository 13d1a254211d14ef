"""The trained SAE. It takes raw activations and gives raw activations back."""

import copy
import itertools
import os
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self, overload

import numpy as np
import torch
from torch import Tensor, nn

from isotrope.errors import InputError
from isotrope.kernels import SparseCode, kernels_for
from isotrope.kernels.matmul import linear
from isotrope.layout import Layout, Span
from isotrope.sae.activations import Activation, JumpRelu, TopK
from isotrope.sae.normalisation import SCALING, token_scale
from isotrope.whitening import RowWhitener, Whitener


class SAE(nn.Module):
    """latents = activation((x − b_dec) @ W_enc + b_enc), and x̂ = latents @ W_dec + b_dec.

    `metadata` has SAELens's keys, among them `model_name` and `hook_name`.
    """

    def __init__(
        self,
        activation: Activation,
        W_enc: Tensor,
        b_enc: Tensor,
        W_dec: Tensor,
        b_dec: Tensor,
        metadata: dict[str, Any] | None = None,
        centres_input: bool = True,
    ) -> None:
        super().__init__()
        self._describe(metadata)
        self.activation = activation
        self.centres_input = centres_input  # False where b_dec is not subtracted from the input
        # Stored transposed, so that each latent's weights lie together.
        self.W_enc = nn.Parameter(W_enc.T.contiguous().T, requires_grad=False)  # [d, width]
        self.b_enc = nn.Parameter(b_enc, requires_grad=False)
        self.W_dec = nn.Parameter(W_dec.contiguous(), requires_grad=False)  # [width, d]
        self.b_dec = nn.Parameter(b_dec, requires_grad=False)

    def _describe(self, metadata: dict[str, Any] | None) -> None:
        self.metadata = metadata or {}
        self.normalisation: str | None = None  # of each token; see `normalisation.py`
        self.whitener: RowWhitener | None = None  # for reference only: it is already folded in
        self.training_documents: np.ndarray | None = None  # their keys, so that none is scored on
        self.kernels = "auto"  # the back end of sparse encoding, as for `--kernels`

    @property
    def d_in(self) -> int:
        return self.W_enc.shape[0]

    @property
    def d_out(self) -> int:
        return self.W_dec.shape[1]

    @property
    def width(self) -> int:
        return self.W_enc.shape[1]

    @property
    def architecture(self) -> str:
        """As it was trained. BatchTopK and Gated SAEs are saved as JumpReLU ones."""
        return self.metadata.get("training_architecture") or self.activation.name

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.parameters())

    @property
    def directions(self) -> Tensor:
        """[width, d]: what each latent adds to the model, summed over the places that it writes to."""
        return self.W_dec

    def extra_repr(self) -> str:
        return f"{self.architecture}, d_in={self.d_in}, width={self.width}"

    @overload
    def encode(self, x: Tensor, sparse: Literal[False] = False) -> Tensor: ...
    @overload
    def encode(self, x: Tensor, sparse: Literal[True]) -> SparseCode: ...
    def encode(self, x: Tensor, sparse: bool = False) -> Tensor | SparseCode:
        """[..., d] activations to [..., width] latents. Only the dense form is differentiable."""
        x = self._checked(x, self.d_in, "activations")
        if not sparse and self._selects_faster(x):
            return self.encode(x, sparse=True).to_dense()
        if self.normalisation in SCALING:
            shift, divisor, _ = token_scale(self.normalisation, x)
            x = (x - shift) / divisor
        x = x - self.b_dec if self.centres_input else x
        if not sparse:
            return self.activation(linear(x, self.W_enc.T, self.b_enc))
        with torch.no_grad():
            kernels = kernels_for(self.device, torch.float32, self.kernels)
            rows = x.reshape(-1, self.d_in)
            # The kernels compare bits and scale rows, which loses NaN and infinity.
            if rows.sum(dtype=torch.float32).isfinite():
                code = self.activation.select(kernels, rows, self.W_enc.T, self.b_enc)
            else:
                code = Activation.select(self.activation, kernels, rows, self.W_enc.T, self.b_enc)
        return replace(code, shape=(*x.shape[:-1], self.width))

    def _selects_faster(self, x: Tensor) -> bool:
        """On a CPU, sorting each row takes longer than the sparse path, which gives no gradient."""
        tracked = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *self.parameters()))
        plain = x.is_cpu and x.dtype == torch.float32 and not tracked
        return plain and isinstance(self.activation, TopK) and x.numel() >= 256 * self.d_in

    def decode(self, latents: Tensor | SparseCode) -> Tensor:
        """[..., width] latents to [..., d] activations."""
        if self.normalisation in SCALING:
            raise InputError(
                f"this SAE scales each token ({self.normalisation}); call sae(x) or sae.output(latents, x)"
            )
        return self._decode(latents)

    def _decode(self, latents: Tensor | SparseCode) -> Tensor:
        if isinstance(latents, SparseCode):
            return latents.times(self.W_dec) + self.b_dec
        latents = self._checked(latents, self.width, "latents")
        tracked = torch.is_grad_enabled() and latents.requires_grad
        # Under 2% of entries, skipping the zeros is faster, but it would lose their gradients.
        if latents.is_cpu and not tracked and latents.count_nonzero() < latents.numel() / 50:
            return self._decode(SparseCode.from_dense(latents))
        return linear(latents, self.W_dec.T, self.b_dec)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.encode(x), x)

    def output(self, latents: Tensor | SparseCode, x: Tensor) -> Tensor:
        """The whole output for x, given its latents."""
        if self.normalisation is None:
            return self.decode(latents)
        shift, _, scale = token_scale(self.normalisation, self._checked(x, self.d_in, "activations"))
        return self._decode(latents) * scale + shift

    def output_scale(self, x: Tensor) -> Tensor | float:
        """One unit of a latent adds its decoder row times this to the output for x."""
        return token_scale(self.normalisation, self._checked(x, self.d_in, "activations")).scale

    @property
    def layout(self) -> Layout:
        """Of the rows that it is trained and scored on."""
        return Layout.of(self.d_in)

    @property
    def whiteners(self) -> dict[Span, Whitener]:
        """For reference only, as far as they are known."""
        sides = (
            (self.layout.reads, getattr(self, "input_whitener", None)),
            (self.layout.predicts, self.whitener),
        )
        known = (zip(spans, whitener.parts, strict=True) for spans, whitener in sides if whitener)
        return dict(itertools.chain.from_iterable(known))

    def save(self, folder: str | os.PathLike[str], format: str = "saelens", **options: Any) -> Path:
        """Write it to a new or empty folder, from which `isotrope.load` opens it. Options are `export`'s."""
        # Imported here because the formats are built on this class.
        from isotrope.commands.export import export

        return export(self, format=format, out=folder, **options)

    def rescaled(self, factors: Tensor) -> Self:
        return copy.deepcopy(self).rescale_(factors)

    @torch.no_grad()
    def rescale_(self, factors: Tensor) -> Self:
        """Each latent times its factor, and its decoder row over it. See `Activation.free_scales`."""
        factors = torch.where(factors > 0, factors, 1)
        for each in self.W_enc, self.b_enc:
            each.mul_(factors)
        self.W_dec.div_(factors[:, None])
        if isinstance(self.activation, JumpRelu):
            self.activation = JumpRelu(self.activation.threshold * factors)
        return self

    def joined(self, join: Callable[[Tensor], Tensor]) -> Self:
        """In place, each tensor with a row per latent becomes what `join` makes of it."""
        self.W_enc.data, self.W_dec.data = join(self.W_enc.data.T).T, join(self.W_dec.data)
        self.b_enc.data = join(self.b_enc.data)
        if isinstance(self.activation, JumpRelu):
            self.activation = JumpRelu(join(self.activation.threshold))
        return self

    def encoder_bias(self, centres_input: bool) -> Tensor:
        """The b_enc that gives the same latents in a format that does, or does not, subtract b_dec."""
        if centres_input == self.centres_input:
            return self.b_enc
        shift = (self.b_dec.cpu().double() @ self.W_enc.cpu().double()).float().to(self.device)
        return self.b_enc + shift if centres_input else self.b_enc - shift

    def checksum(self) -> int:
        total = zlib.crc32(repr(self.activation).encode())
        for tensor in self.state_dict().values():
            total = zlib.crc32(tensor.float().cpu().contiguous().numpy().data, total)
        return total

    def _checked(self, values: Any, size: int, what: str) -> Tensor:
        values = torch.as_tensor(values).to(self.device, self.dtype)
        if values.shape[-1:] != (size,):
            raise InputError(f"this SAE takes {what} of shape [..., {size}], not {list(values.shape)}")
        return values
