"""Between an SAE on whitened activations and the one that gives the same latents for raw activations."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from isotrope.sae.cross_layer import CrossLayerTranscoder
from isotrope.sae.model import SAE
from isotrope.sae.transcoder import Transcoder
from isotrope.whitening import RowWhitener, side_by_side
from isotrope.whitening.spans import BlockDiagonal

# A matrix and a shift.
Affine = tuple[Tensor | BlockDiagonal, Tensor]


def _times(rows: Tensor, matrix: Tensor | BlockDiagonal) -> Tensor:
    """In float64, a part at a time."""
    out = torch.empty(len(rows), matrix.shape[1])
    for part, result in zip(rows.split(4096), out.split(4096), strict=True):
        result.copy_(part.cpu().double() @ matrix)
    return out


def _whitening(whitener: RowWhitener) -> Affine:
    return (matrix := whitener.matrix), -(matrix @ whitener.mean)


def _dewhitening(whitener: RowWhitener) -> Affine:
    return whitener.inverse, whitener.mean


def fold(sae: SAE, whitener: RowWhitener, input_whitener: RowWhitener | None = None) -> SAE:
    """`input_whitener` is for a transcoder."""
    folded = _between(sae, input_whitener or whitener, _whitening, whitener, _dewhitening)
    folded.whitener = whitener
    if isinstance(folded, Transcoder | CrossLayerTranscoder):
        folded.input_whitener = input_whitener
    return folded


def unfold(sae: SAE, whitener: RowWhitener, input_whitener: RowWhitener | None = None) -> SAE:
    """The reverse of `fold`, up to what the whiteners drop."""
    return _between(sae, input_whitener or whitener, _dewhitening, whitener, _whitening)


def _between(
    sae: SAE,
    reader: RowWhitener,
    before: Callable[[RowWhitener], Affine],
    writer: RowWhitener,
    after: Callable[[RowWhitener], Affine],
) -> SAE:
    if not isinstance(sae, CrossLayerTranscoder):
        return _moved(sae, before(reader), after(writer))
    layers = []
    for layer, own in enumerate(sae.layers):
        moved = _moved(own, before(reader.parts[layer]), after(side_by_side(writer.parts[layer:])))
        assert isinstance(moved, Transcoder)
        # Each output's shift is added once, by its own layer.
        moved.b_dec[sae.d :] = 0
        layers.append(moved)
    return CrossLayerTranscoder(layers, sae.metadata)


def _moved(sae: SAE, before: Affine, after: Affine) -> SAE:
    """The SAE between two affine maps, as one SAE on the CPU."""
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
