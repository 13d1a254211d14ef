"""An SAE spliced into a Hugging Face model, to ablate or steer its latents."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.exclusion import Exclusion
from isotrope.activations.hooked_model import HookedModel
from isotrope.errors import InputError
from isotrope.formats.common import recorded_layer
from isotrope.sae import SAE


@contextmanager
def splice(
    model: Any,
    sae: SAE,
    *,
    ablate: Iterable[int] | None = None,
    steer: Mapping[int, float] | None = None,
    edit: Callable[[Tensor], Tensor] | None = None,
    keep_error: bool | None = None,
    layer: int | str | None = None,
) -> Iterator[None]:
    """Within the block, the model's activations at the SAE's layer go through the SAE.
    A transcoder takes the place of its module.

    `ablate` zeroes latents, `steer` adds to them, and `edit` maps [..., width] latents to new ones. With any
    of these, the reconstruction error is kept by default, so that only the change acts. Tokens that the SAE's
    training left out pass through unchanged.
    """
    if keep_error is None:
        keep_error = any(each is not None for each in (ablate, steer, edit))
    ablate = [] if ablate is None else list(ablate)
    if ablate and torch.as_tensor(ablate[0]).dtype == torch.bool:
        raise InputError("ablate takes the numbers of latents, not a mask")
    ablate = list(map(int, ablate))
    steer = {int(key): value for key, value in (steer or {}).items()}
    if outside := [each for each in (*ablate, *steer) if not 0 <= each < sae.width]:
        raise InputError(f"there is no latent {outside[0]}; the SAE has {sae.width}")
    if (layer := recorded_layer(sae) if layer is None else layer) is None:
        raise InputError("this SAE does not name its layer; give layer=")
    hooked = HookedModel(model, layer, sae.device, sae.layout.transcodes)
    hooked.exclusion = _exclusion(sae, model.config.get_text_config())
    factors, shifts = torch.ones_like(sae.b_enc), torch.zeros_like(sae.b_enc)
    factors[ablate], shifts[list(steer)] = 0, shifts.new_tensor(list(steer.values()))

    def change(read: Tensor, x: Tensor) -> Tensor:
        latents = sae.encode(read)
        edited = latents * factors + shifts
        edited = edit(edited) if edit else edited
        return x + ((edited - latents) @ sae.W_dec).to(x) if keep_error else sae.output(edited, read).to(x)

    with hooked.splicing(change):
        yield


def _exclusion(sae: SAE, config: Any) -> Exclusion:
    ours = sae.metadata.get("isotrope", {})
    named = (getattr(config, f"{name}_token_id", None) for name in ("bos", "eos", "pad"))
    ids = [each for value in named if value is not None for each in np.ravel(value).tolist()]
    known = (each for each in ours.get("special_ids") or ids if 0 <= each < config.vocab_size)
    return Exclusion(tuple(known), ours.get("max_norm"))
