"""An SAE spliced into a Hugging Face model, to ablate or steer its latents."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isotrope.activations.exclusion import Exclusion
from isotrope.activations.sites import find_site
from isotrope.activations.tap import first_of, module_input, replaced_forward, with_first
from isotrope.errors import InputError
from isotrope.formats.common import recorded_layer
from isotrope.sae import SAE, Transcoder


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
    ablate = [] if ablate is None else [int(each) for each in ablate]
    steer = {int(key): value for key, value in (steer or {}).items()}
    if outside := [each for each in (*ablate, *steer) if not 0 <= each < sae.width]:
        raise InputError(f"there is no latent {outside[0]}; the SAE has {sae.width}")
    if (layer := recorded_layer(sae) if layer is None else layer) is None:
        raise InputError("this SAE does not name its layer; give layer=")
    transcodes = isinstance(sae, Transcoder)
    site = find_site(model, layer, transcodes)
    module = model.get_submodule(site.module)
    factors, shifts = torch.ones_like(sae.b_enc), torch.zeros_like(sae.b_enc)
    factors[ablate], shifts[list(steer)] = 0, shifts.new_tensor(list(steer.values()))
    exclusion, forward = _exclusion(sae, model.config.get_text_config()), module.forward
    fed = _Fed(model.get_input_embeddings(), exclusion.special_ids)

    def spliced(*args: Any, **keywords: Any) -> Any:
        x = first_of(output := forward(*args, **keywords))
        latents = sae.encode(read := module_input(args, keywords) if transcodes else x)
        edited = latents * factors + shifts
        edited = edit(edited) if edit else edited
        new = x + ((edited - latents) @ sae.W_dec).to(x) if keep_error else sae.output(edited, read).to(x)
        kept, _ = exclusion.apply(x.detach(), fed.tokens_for(x))
        return with_first(output, torch.where(kept[..., None], new, x))

    # The module that holds the blocks gets the ids or their embeddings, however the model is called.
    decoder = model.get_submodule(site.blocks.rpartition(".")[0])
    # In place of a hook, so that all hooks see the edit, whenever they were added.
    with decoder.register_forward_pre_hook(fed.remember, with_kwargs=True), replaced_forward(module, spliced):
        yield


class _Fed:
    """The tokens of the pass that is running. Of embeddings, only the special tokens' are told apart."""

    def __init__(self, embedding: nn.Module, special_ids: tuple[int, ...]) -> None:
        self._embedding, self._special_ids = embedding, special_ids
        self._tokens: Tensor | None = None

    @torch.no_grad()
    def remember(self, _module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._tokens = args[0] if args else keywords.get("input_ids")
        if self._tokens is None and (embeddings := keywords.get("inputs_embeds")) is not None:
            self._tokens = torch.full(embeddings.shape[:-1], -1, device=embeddings.device)
            for token in self._special_ids:
                # Not through its hooks, which are not about this.
                own = self._embedding.forward(torch.tensor([[token]], device=embeddings.device))
                self._tokens[torch.isclose(embeddings, own.to(embeddings)).all(-1)] = token

    def tokens_for(self, x: Tensor) -> Tensor | None:
        if self._tokens is None or self._tokens.numel() != x[..., 0].numel():
            return None
        return self._tokens.to(x.device).reshape(x.shape[:-1])


def _exclusion(sae: SAE, config: Any) -> Exclusion:
    ours = sae.metadata.get("isotrope", {})
    named = (getattr(config, f"{name}_token_id", None) for name in ("bos", "eos", "pad"))
    ids = [each for value in named if value is not None for each in np.ravel(value).tolist()]
    known = (each for each in ours.get("special_ids") or ids if 0 <= each < config.vocab_size)
    return Exclusion(tuple(known), ours.get("max_norm"))
