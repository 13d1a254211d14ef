"""Between a cross-layer transcoder's layers and the two matrices that it trains as."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from isotrope.kernels.cross_layer import decoder_block
from isotrope.sae import Activation, CrossLayerTranscoder, JumpRelu, Transcoder


def as_layers(
    layers: int, activation: Activation, W_enc: Tensor, b_enc: Tensor, W_dec: Tensor, b_dec: Tensor
) -> CrossLayerTranscoder:
    """On the CPU, since it is a copy."""
    blocks, made = W_dec.split(len(b_enc) // layers), []
    for layer in range(layers):
        own = (
            JumpRelu(activation.threshold.chunk(layers)[layer])
            if isinstance(activation, JumpRelu)
            else activation
        )
        encoder = W_enc.chunk(layers, 1)[layer], b_enc.chunk(layers)[layer]
        rows = torch.cat([blocks[decoder_block(layer, target)].cpu() for target in range(layer, layers)], 1)
        shift = pad(b_dec.chunk(layers)[layer], (0, rows.shape[1] - len(W_enc)))
        made.append(Transcoder(own, *encoder, rows, shift).cpu())
    return CrossLayerTranscoder(made)


def as_matrices(sae: CrossLayerTranscoder) -> Transcoder:
    """The reverse. The result only holds the weights, and cannot be run."""
    layers, activation = sae.layers, sae.layers[0].activation
    if isinstance(activation, JumpRelu):
        activation = JumpRelu(torch.cat([each.activation.get_buffer("threshold") for each in layers]))
    blocks = [
        layers[source].W_dec.split(sae.d, 1)[target - source]
        for target in range(len(layers))
        for source in range(target + 1)
    ]
    W_enc, b_enc = torch.cat([each.W_enc for each in layers], 1), torch.cat([each.b_enc for each in layers])
    b_dec = torch.cat([each.b_dec[: sae.d] for each in layers])
    return Transcoder(activation, W_enc, b_enc, torch.cat(blocks), b_dec)
