"""The model, hook point and excluded tokens that an SAE is to be run with."""

import math
from dataclasses import asdict, dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.calibration import calibrate
from isotrope.activations.coding import Coding
from isotrope.activations.exclusion import Exclusion
from isotrope.activations.hook_points import locate_spans
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.joint_model import Layers, hooked_at, model_files
from isotrope.activations.mixed_precision import FLOAT32, PRECISIONS, reduced_precisions
from isotrope.activations.models import ModelFiles
from isotrope.config import UseOptions
from isotrope.config.base import as_tuple
from isotrope.errors import InputError, explained
from isotrope.fingerprints import same_content
from isotrope.formats.common import (
    hub_id,
    input_at,
    recorded_input,
    recorded_layer,
    recorded_model,
    recorded_revision,
    recorded_second,
)
from isotrope.layout import Layout
from isotrope.paths import cache_folder, expanded, is_hub_id
from isotrope.sae import SAE
from isotrope.storage import digest, entries_of, read_json, stamped, write_json
from isotrope.text.chats import ChatOptions
from isotrope.text.contexts import Contexts
from isotrope.text.documents import Documents

SAMPLE_TOKENS = 32_768


@dataclass(frozen=True)
class EvalTarget:
    model: str
    revision: str | None
    layer: Layers
    # The lower of two limits on norms holds: the SAE's own, and one to be measured as --max-norm-ratio says.
    max_norm: float
    max_norm_ratio: float | None
    transcodes: bool = False
    input_layer: Layers | None = None
    chat: ChatOptions = ChatOptions()  # noqa: RUF009  # A tuple.
    second: tuple[str, str | None] | None = None  # a crosscoder's second model, and its revision
    token_type: str | None = None
    precision: str | None = None  # the one that was measured for the SAE's training
    norm_units: tuple[float, ...] = ()

    def hooked(self, device: torch.device) -> HookedModel:
        files = model_files(self.model, self.revision, self.chat, self.second, self.token_type)
        return hooked_at(files, self.layer, device, self.transcodes, self.input_layer)

    def calibrate(
        self, hooked: HookedModel, precision: str, cache: Path | None = None
    ) -> tuple[Path, Coding]:
        """Sets its precision and its excluded tokens, which are measured once and then kept.

        Returns the folder for its cached activations, and how they are kept there.
        """
        files, ladder = hooked.files, reduced_precisions(hooked.device, precision)
        key = [
            files.content or files.name,
            files.revision,
            [point.name for point in hooked.points],
            files.vocabulary.special,
            hooked.device.type,
        ]
        if self.second:
            second = hooked.parts[1].files
            key += [second.content or second.name, second.revision]
        folder = (cache or cache_folder()) / digest(stamped({"of": key, "in": str(ladder)}))
        if not files.vocabulary.is_causal:
            # No bundled sample suits every encoder, so what training measured holds.
            self.exclude_as_trained(hooked)
            hooked.use(next((each for each in ladder or () if each.name == self.precision), FLOAT32))
            return folder.with_name(digest([folder.name, hooked.precision.name])), Coding(torch.float32)
        if not (path := folder / "calibration.json").exists():
            with explained(f"cannot create {folder}", OSError):
                folder.mkdir(parents=True, exist_ok=True)
            found = calibrate(hooked, sample_contexts(files), None, ladder)
            measured: dict[str, Any] = {
                "exclusion": asdict(found.exclusion),
                "median_norm": found.median_norm,
                "precision": found.precision,
                "float16_suffices": found.in_floats.dtype == torch.float16,
                "columns": [hooked.layout.columns, *hooked.layout.stored().values()],
            }
            write_json(path, measured)
        with entries_of(path):
            measured = read_json(path)
            hooked.use(PRECISIONS[measured["precision"]])
            hooked.layout, ratio = Layout.of(*measured["columns"]), self.max_norm_ratio
            rule = Exclusion.from_stored(measured["exclusion"])
            rule = replace(rule, max_norm=ratio * measured["median_norm"]) if ratio else rule
            hooked.exclusion = rule.at_most(self.max_norm)
            return folder, Coding(torch.float16 if measured["float16_suffices"] else torch.float32)

    def exclude_as_trained(self, hooked: HookedModel) -> None:
        if self.max_norm_ratio not in (None, math.inf):
            raise InputError(
                "for an encoder, --max-norm-ratio goes by the SAE's own record; here it can be only inf"
            )
        special = tuple(sorted(hooked.files.vocabulary.special))
        hooked.exclusion = Exclusion(special, None, self.norm_units).at_most(self.max_norm)


def sample_contexts(files: ModelFiles) -> Tensor:
    """Bundled text, so that precision and the norm limit do not depend on what is scored."""
    length, rng = min(128, files.longest), np.random.default_rng(0)
    if files.tokenizer is None:
        return torch.from_numpy(rng.integers(files.vocabulary.size, size=(SAMPLE_TOKENS // length, length)))
    text = Contexts(Documents(["sample"]), files.vocabulary, length, SAMPLE_TOKENS, seed=0)
    return torch.from_numpy(rng.permutation(text.held_out().tokens))


def target_of(sae: SAE, name: str, config: UseOptions) -> EvalTarget:
    ours = sae.metadata.get("isotrope", {})
    own_model = hub_id(sae.metadata["model_name"]) if sae.metadata.get("model_name") else None
    model = config.model or recorded_model(sae, name)
    layer = recorded_layer(sae) if config.layer is None else config.layer
    if model is None or layer is None:
        raise InputError(
            f"{name} does not name its {'layer' if model else 'model'}; give --model and --layer"
        )
    if sae.metadata.get("hook_head_index") is not None:
        raise InputError(f"{name} reads a single attention head, which isotrope cannot read")
    # Folders are told apart later, by their content.
    on_hub = own_model and not any(
        expanded(each).is_absolute() or Path(each).exists() for each in (model, own_model)
    )
    if own_model and on_hub and not config.transfer and hub_id(model).lower() != own_model.lower():
        raise _other_model(name, own_model, model)
    revision = config.revision or (recorded_revision(sae) if own_model == hub_id(model) else None)
    input_layer = input_at(sae, config.layer)
    # A template in a local file is recorded without its path.
    template = config.chat_template or (
        ours["chat_template"] if is_hub_id(ours.get("chat_template") or "") else None
    )
    chat = ChatOptions(template, config.roles or tuple(ours.get("roles", ())))
    limits, second = norm_limits(sae, config), _second_model(sae, name, config)
    target = EvalTarget(model, revision, layer, *limits, sae.layout.transcodes, input_layer, chat, second)
    if not ours.get("reads"):
        return replace(target, token_type=config.token_type)
    own_type = ours["token_type"] or "patch"
    if config.token_type not in (None, own_type) and not config.transfer:
        raise InputError(f"{name} was trained on {own_type} tokens; add --transfer if others are meant")
    if config.max_norm_ratio and ours.get("median_norm") and not config.transfer:
        target = replace(
            target, max_norm=config.max_norm_ratio * ours["median_norm"], max_norm_ratio=math.inf
        )
    precision = ours["precision"] if not config.transfer else None
    units, token_type = tuple(ours.get("norm_units", ())), config.token_type or ours["token_type"]
    return replace(target, token_type=token_type, precision=precision, norm_units=units)


def _second_model(sae: SAE, name: str, config: UseOptions) -> tuple[str, str | None] | None:
    if (given := config.changed("second_model", "second_revision")) and not sae.layout.shares_whitener:
        raise InputError(f"{given[0]} is for a crosscoder of two models, which {name} is not")
    if config.second_model:
        return config.second_model, config.second_revision
    recorded = recorded_second(sae, name)
    return recorded and (recorded[0], config.second_revision or recorded[1])


def norm_limits(sae: SAE, config: UseOptions) -> tuple[float, float | None]:
    """As in `EvalTarget`."""
    ours = sae.metadata.get("isotrope", {})
    if config.max_norm_ratio or config.transfer or "max_norm" not in ours:
        return math.inf, config.max_norm_ratio
    # The limit of format version 1 lets attention sinks in.
    lets_sinks_in = ours.get("data_version", 1) == 1 and ours["max_norm"]
    return ours["max_norm"] or math.inf, None if lets_sinks_in else math.inf


def check_layout(sae: SAE, name: str, layout: Layout, place: str) -> None:
    if sae.layout.is_joint != layout.is_joint:
        raise InputError(f"{name} is {sae.layout.kind}, but {place} is read for {layout.kind}")
    if sae.layout.transcodes != layout.transcodes:
        raise InputError(
            f"{name} is {'a' if sae.layout.transcodes else 'no'} transcoder, unlike what {place} is read for"
        )
    if sae.layout != layout:
        raise InputError(f"{name} takes {sae.d_in} dimensions, but {place} has {layout.d_in}")


def check_place(sae: SAE, name: str, hooked: HookedModel, transfer: bool) -> None:
    check_layout(sae, name, hooked.layout, f"{hooked.name} of {hooked.files.name or 'this model'}")
    if transfer or not (own := recorded_layer(sae)):
        return
    for part, layer, input_layer in zip(hooked.parts, as_tuple(own), cycle(as_tuple(recorded_input(sae)))):
        asked = locate_spans(part.files.skeleton, layer, sae.layout.transcodes, input_layer)
        for its, used in zip(map(part.proven, asked), part.points, strict=True):
            if its.hook_name != used.hook_name:
                raise InputError(
                    f"{name} was trained on {its.name}, not {used.name}; add --transfer if that is meant"
                )


def check_compatible(sae: SAE, name: str, hooked: HookedModel, transfer: bool) -> None:
    """An SAE on the wrong activations should get an error, not a score."""
    ours, place = sae.metadata.get("isotrope", {}), f"{hooked.name} of {hooked.files.name}"
    if not transfer and (second := ours.get("second")) and len(hooked.parts) == 2:
        _check_model(second["model"], second, name, hooked.parts[1].files)
    trusted = transfer or _check_model(sae.metadata.get("model_name"), ours, name, hooked.files)
    check_place(sae, name, hooked, transfer)
    if trusted or not hooked.files.vocabulary.is_causal:
        return
    rows = hooked.read(tokens := sample_contexts(hooked.files)[:16])
    rows = rows[hooked.kept(rows, tokens)[0]]
    x, target = sae.layout.inputs(rows), sae.layout.targets(rows)
    error = (sae(x) - target).square().sum()
    centred_error = (sae(x - x.mean(1, keepdim=True)) - target + target.mean(1, keepdim=True)).square().sum()
    mostly_centred = target.mean(1).square().sum() * sae.d_out < 0.5 * target.square().sum()
    if centred_error < 0.9 * error and mostly_centred and not sae.normalisation:
        raise InputError(f"{name} expects activations changed by TransformerLens's center_writing_weights")
    if error > (target - target.mean(0)).square().sum():
        raise InputError(f"{name} does worse than the mean on {place}; add --transfer if that is its place")


def _check_model(own: str | None, ours: dict[str, Any], name: str, files: ModelFiles) -> bool:
    """Refuses a model that is known not to be the SAE's. Returns whether it is known to be."""
    for recorded, found in (ours.get("model_content"), files.content), (ours.get("revision"), files.revision):
        if recorded and found:
            if not same_content(recorded, found):
                raise _other_model(name, f"{own} ({recorded[:8]})", f"{files.name} ({found[:8]})")
            return True
    if own and Path(own).is_absolute() and Path(own).resolve() == Path(files.name):
        return True
    # All that is left to go by is the name. A folder may be called as its model is on the Hub.
    if own and Path(hub_id(own)).name.lower() != Path(hub_id(files.name)).name.lower():
        raise _other_model(name, own, files.name)
    return False


def _other_model(name: str, own: str, given: str) -> InputError:
    return InputError(f"{name} was trained on {own}, not {given}; add --transfer if that is meant")
