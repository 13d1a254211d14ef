"""Between an SAE on whitened activations and the one that gives the same latents for raw activations."""

import copy

import torch
from torch import Tensor

from isotrope.sae.model import SAE
from isotrope.sae.transcoder import Transcoder
from isotrope.whitening import Whitener


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    """In float64, a part at a time."""
    out = torch.empty(len(rows), matrix.shape[1])
    for part, result in zip(rows.split(4096), out.split(4096), strict=True):
        result.copy_(part.cpu().double() @ matrix)
    return out


def fold(sae: SAE, whitener: Whitener, input_whitener: Whitener | None = None) -> SAE:
    """`input_whitener` is for a transcoder."""
    reader = input_whitener or whitener
    folded = _moved(sae, (reader.matrix, -reader.matrix @ reader.mean), (whitener.inverse, whitener.mean))
    folded.whitener = whitener
    if isinstance(folded, Transcoder):
        folded.input_whitener = input_whitener
    return folded


def unfold(sae: SAE, whitener: Whitener, input_whitener: Whitener | None = None) -> SAE:
    """The reverse of `fold`, up to what the whiteners drop."""
    reader = input_whitener or whitener
    return _moved(sae, (reader.inverse, reader.mean), (whitener.matrix, -whitener.matrix @ whitener.mean))


def _moved(sae: SAE, before: tuple[Tensor, Tensor], after: tuple[Tensor, Tensor]) -> SAE:
    """The SAE between two affine maps, each a matrix and a shift, as one SAE on the CPU."""
    (inward, offset), (outward, shift) = before, after
    activation, old_b_dec = copy.deepcopy(sae.activation), sae.b_dec.cpu().double()
    W_enc, W_dec = _times(sae.W_enc.T, inward).T, _times(sae.W_dec, outward.T)
    b_dec = outward @ old_b_dec + shift

    def b_enc(old_input: Tensor) -> Tensor:
        """Given what the old encoder reads where the new one reads zeros."""
        return sae.b_enc.cpu() + _times(sae.W_enc.T, old_input[:, None])[:, 0]

    if not isinstance(sae, Transcoder):
        centre = inward @ b_dec.float().double() + offset - old_b_dec * sae.centres_input
        return SAE(activation, W_enc, b_enc(centre), W_dec, b_dec.float(), sae.metadata).cpu()
    W_skip = None
    if sae.W_skip is not None:
        skipping = outward @ sae.W_skip.cpu().double()
        W_skip, b_dec = (skipping @ inward).float(), b_dec + skipping @ offset
    return Transcoder(activation, W_enc, b_enc(offset), W_dec, b_dec.float(), sae.metadata, W_skip).cpu()
