"""An SAE spliced into a Hugging Face model, to ablate or steer its latents."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from isotrope.activations.exclusion import Exclusion
from isotrope.activations.sites import find_site
from isotrope.activations.tap import first_of, module_input, with_first
from isotrope.errors import InputError
from isotrope.evaluation.subject import recorded_layer
from isotrope.sae import SAE, Transcoder


@contextmanager
def splice(
    model: Any,
    sae: SAE,
    *,
    ablate: Iterable[int] = (),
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
    ablate, steer = [int(each) for each in ablate], {int(key): value for key, value in (steer or {}).items()}
    if outside := [each for each in (*ablate, *steer) if not 0 <= each < sae.width]:
        raise InputError(f"there is no latent {outside[0]}; the SAE has {sae.width}")
    if (layer := recorded_layer(sae) if layer is None else layer) is None:
        raise InputError("this SAE does not name its layer; give layer=")
    transcodes = isinstance(sae, Transcoder)
    module = model.get_submodule(find_site(model, layer, transcodes).module)
    keep_error = bool(ablate or steer or edit) if keep_error is None else keep_error
    factors, shifts = torch.ones_like(sae.b_enc), torch.zeros_like(sae.b_enc)
    factors[ablate], shifts[list(steer)] = 0, shifts.new_tensor(list(steer.values()))
    exclusion, fed = _exclusion(sae, model.config), list[Tensor]()

    def change(_module: Any, args: Any, keywords: Any, output: Any) -> Any:
        x = first_of(output)
        latents = sae.encode(read := module_input(args, keywords) if transcodes else x)
        edited = latents * factors + shifts
        edited = edit(edited) if edit else edited
        new = x + ((edited - latents) @ sae.W_dec).to(x) if keep_error else sae.output(edited, read).to(x)
        # Given embeddings instead of ids, a model can only be told apart by norm.
        tokens = fed.pop().to(x.device).reshape(x.shape[:-1]) if fed else None
        return with_first(output, torch.where(exclusion.apply(x.detach(), tokens)[0][..., None], new, x))

    def remember(_module: Any, inputs: tuple[Tensor, ...]) -> None:
        fed[:] = inputs[:1]

    with (
        model.get_input_embeddings().register_forward_pre_hook(remember),
        module.register_forward_hook(change, with_kwargs=True),
    ):
        yield


def _exclusion(sae: SAE, config: Any) -> Exclusion:
    if (ours := sae.metadata.get("isotrope", {})).get("model"):
        return Exclusion(tuple(ours["special_ids"]), ours["max_norm"])
    ids = (getattr(config, f"{name}_token_id", None) for name in ("bos", "eos", "pad"))
    return Exclusion(
        tuple(
            each
            for value in ids
            for each in (value if isinstance(value, list) else [value])
            if each is not None
        )
    )
