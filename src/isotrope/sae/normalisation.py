"""What some published SAEs do to each token before they encode it, and undo after they decode."""

from typing import NamedTuple

from torch import Tensor

# Those that scale a token. With "centre", the encoder ignores a token's mean, and the output gets it back.
SCALING = "layer_norm", "constant_norm_rescale"


class TokenScale(NamedTuple):
    """The SAE reads (x − shift) / divisor, and its output is decoded·scale + shift."""

    shift: Tensor | float
    divisor: Tensor | float
    scale: Tensor | float


def token_scale(normalisation: str | None, x: Tensor) -> TokenScale:
    if normalisation == "constant_norm_rescale":
        scale = x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
        scale = scale.where(scale > 0, 1)
        return TokenScale(0.0, scale, scale)
    if normalisation == "layer_norm":
        deviation = x.std(-1, keepdim=True)
        return TokenScale(x.mean(-1, keepdim=True), deviation + 1e-5, deviation)
    return TokenScale(x.mean(-1, keepdim=True) if normalisation == "centre" else 0.0, 1.0, 1.0)
