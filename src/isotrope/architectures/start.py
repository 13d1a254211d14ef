"""What architectures share in starting from data. Starting sparse skips a slow, dense phase."""

import torch
from torch import Tensor

from isotrope.architectures.batch import Batch
from isotrope.kernels import SparseCode


def quantiles(batch: Batch, share: float) -> Tensor:
    """For each latent, the value that its projection exceeds on about this share of the tokens."""
    tokens = len(batch.x)
    firing = min(max(round(share * tokens), 2), tokens // 2 + 1)
    largest = (
        (rows @ own.x.T).topk(firing).values for own in batch.each_layer() for rows in own.encoder.split(4096)
    )
    # Between two tokens, so that rounding does not decide whether one fires.
    return torch.cat([values[:, -2:].mean(1) for values in largest])


def scale_to_fit(batch: Batch, code: SparseCode) -> Tensor:
    """Scales the encoder by the factor at which this code reconstructs best, and returns that."""
    decoded = batch.kernels.decode(code, batch.decoder)
    scale = batch.squared_error.inner(decoded, batch.target) / batch.squared_error(decoded)
    scale = scale.nan_to_num(1, 1, 1).clamp(0.01, 4)
    batch.encoder.mul_(scale)
    batch.b_enc.mul_(scale)
    return scale


def fitted_thresholds(batch: Batch, share: float) -> Tensor:
    """Those at which this share of the latents fire, after `scale_to_fit`."""
    thresholds = quantiles(batch, share).clamp_min(0)
    return thresholds * scale_to_fit(batch, batch.above(thresholds))
