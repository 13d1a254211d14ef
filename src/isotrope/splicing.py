"""An SAE spliced into a Hugging Face model, to ablate or steer its latents."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from isotrope.activations.chosen_tokens import ChosenTokens
from isotrope.activations.encoders import CAUSAL, MASKED, encoder_of, kind_of_model
from isotrope.activations.exclusion import Exclusion
from isotrope.activations.hook_points import HookPoint, locate_spans
from isotrope.activations.hooks import FedTokens, tapped
from isotrope.activations.model_parts import blocks_path
from isotrope.activations.proof import proven
from isotrope.errors import InputError
from isotrope.formats.common import input_at, recorded_layer
from isotrope.media.fed import FedPositions
from isotrope.sae import SAE
from isotrope.text.vocabulary import special_ids_of


@contextmanager
def splice(
    model: Any,
    sae: SAE,
    *,
    ablate: Iterable[int] | None = None,
    steer: Mapping[int, float] | None = None,
    clamp: Mapping[int, float] | None = None,
    unit: Any = None,
    edit: Callable[[Tensor], Tensor] | None = None,
    positions: int | Iterable[int] | slice | None = None,
    rows: int | Iterable[int] | slice | None = None,
    keep_error: bool | None = None,
    layer: int | str | None = None,
) -> Iterator[None]:
    """Within the block, the model's activations at the SAE's layer go through the SAE.
    A transcoder takes the place of its module.

    `ablate` zeroes latents, `steer` adds to them, `clamp` sets them, and `edit` maps [..., width] latents to
    new ones. With any of these, the reconstruction error is kept by default, so that only the change acts.
    With a result of `profile` as `unit`, values are multiples of each latent's typical top activation.
    Only `positions` and `rows` of the batch change, if given, and no token that training left out.
    """
    if sae.layout.is_joint:
        raise InputError(f"splice takes an SAE or a transcoder, not {sae.layout.kind}")
    if keep_error is None:
        keep_error = any(each is not None for each in (ablate, steer, clamp, edit))
    if not isinstance(ablate, Iterable | None) or not all(
        hasattr(each or {}, "items") for each in (steer, clamp)
    ):
        raise InputError("ablate takes a list of latents, and steer and clamp take {latent: value}")
    ablate = [] if ablate is None else list(ablate)
    if ablate and torch.as_tensor(ablate[0]).dtype == torch.bool:
        raise InputError("ablate takes the numbers of latents, not a mask")
    ablate = list(map(int, ablate))
    steer, clamp = ({int(key): value for key, value in (each or {}).items()} for each in (steer, clamp))
    if outside := [each for each in (*ablate, *steer, *clamp) if not 0 <= each < sae.width]:
        raise InputError(f"there is no latent {outside[0]}; the SAE has {sae.width}")
    if twice := clamp.keys() & {*ablate, *steer}:
        raise InputError(f"latent {min(twice)} is clamped, so it cannot be steered or ablated too")
    values, chosen = _in_units(steer | clamp, unit, sae), ChosenTokens(positions, rows)
    input_layer = input_at(sae, layer)
    if (layer := recorded_layer(sae) if layer is None else layer) is None:
        raise InputError("this SAE does not name its layer; give layer=")
    points = [
        proven(model, point) for point in locate_spans(model, layer, sae.layout.transcodes, input_layer)
    ]
    factors, shifts = torch.ones_like(sae.b_enc), torch.zeros_like(sae.b_enc)
    factors[[*ablate, *clamp]], shifts[list(values)] = 0, shifts.new_tensor(list(values.values()))

    def change(read: Tensor, x: Tensor) -> Tensor:
        latents = sae.encode(read)
        edited = latents * factors + shifts
        edited = edit(edited) if edit else edited
        if keep_error:
            return x + ((edited - latents) @ sae.W_dec * sae.output_scale(read)).to(x)
        return sae.output(edited, read).to(x)

    with _spliced(model, points, sae.metadata.get("isotrope", {}), chosen, change):
        yield


def _in_units(values: dict[int, float], unit: Any, sae: SAE) -> dict[int, float]:
    if unit is None:
        return values
    if not hasattr(unit, "typical_top") or (
        unit.seen.sae is not sae and unit.seen.sae.checksum() != sae.checksum()
    ):
        raise InputError("unit takes what isotrope.profile gave for this SAE")
    typical = unit.typical_top
    if unknown := [latent for latent in values if not typical[latent] > 0]:
        raise InputError(f"latent {unknown[0]} did not fire in the profile, so it has no unit")
    return {latent: value * float(typical[latent]) for latent, value in values.items()}


@contextmanager
def _spliced(
    model: Any,
    points: list[HookPoint],
    ours: dict[str, Any],
    chosen: ChosenTokens,
    change: Callable[[Tensor, Tensor], Tensor],
) -> Iterator[None]:
    """`change` maps the values at the first point and the last to a new last one, where tokens are kept."""
    blocks, inputs, fired = blocks_path(model), list[Tensor](), False
    kind, encoder = kind_of_model(model.config), encoder_of(model)
    fed: FedTokens | FedPositions
    if kind in (CAUSAL, MASKED):
        exclusion = _exclusion(ours, model.config.get_text_config())
        fed = FedTokens(model.get_input_embeddings(), exclusion.special_ids)
    else:
        exclusion, fed = Exclusion((), ours.get("max_norm")), FedPositions(kind, ours)

    def read(x: Tensor) -> Tensor:
        inputs[:] = [x.clone()]  # Some blocks add to it in place.
        return x

    def write(x: Tensor) -> Tensor:
        nonlocal fired
        if len(points) > 1 and not inputs:
            raise InputError(
                f"a transcoder cannot read '{points[0].name}', which is not before '{points[1].name}'"
            )
        if kind != CAUSAL:
            chosen.choose(*x.shape[:2])
        fired, (kept, _) = True, exclusion.apply(x.detach(), fed.tokens_for(x))
        given = inputs.pop().reshape(*x.shape[:-1], -1) if len(points) > 1 else x
        return torch.where((kept & chosen.mask_for(x))[..., None], change(given, x), x)

    def check_fired(*_: Any) -> None:
        if not fired:
            raise InputError(f"the model never runs module '{points[-1].module}', so the SAE has no effect")

    with ExitStack() as stack:
        # In a causal model, the module that holds the blocks gets the ids or their embeddings.
        holder = model.get_submodule(blocks.rpartition(".")[0]) if kind == CAUSAL else encoder
        stack.enter_context(holder.register_forward_pre_hook(fed.remember, with_kwargs=True))
        if kind == CAUSAL:
            stack.enter_context(holder.register_forward_pre_hook(chosen.remember, with_kwargs=True))
        stack.enter_context(encoder.register_forward_hook(check_fired))
        for point in points[:-1]:
            stack.enter_context(tapped(model, blocks, point, read))
        stack.enter_context(tapped(model, blocks, points[-1], write))
        yield


def _exclusion(ours: dict[str, Any], config: Any) -> Exclusion:
    known = (each for each in ours.get("special_ids") or special_ids_of(config) if each < config.vocab_size)
    return Exclusion(tuple(known), ours.get("max_norm"))
