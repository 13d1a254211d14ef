"""What the readers of all formats share."""

import pickle
import re
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from isotrope.errors import InputError, explained
from isotrope.sae import SAE, JumpRelu, TopK, Transcoder
from isotrope.sae.activations import Activation

# TransformerLens's short names, and the Hub ids that they stand for.
_HUB_IDS = {
    r"gpt2(-small)?": "openai-community/gpt2",
    r"(gpt2-(medium|large|xl))": r"openai-community/\1",
    r"(distilgpt2|distillgpt2)": "distilbert/distilgpt2",
    r"(pythia-.*)": r"EleutherAI/\1",
    r"(gemma-.*)": r"google/\1",
    r"mistral-7b": "mistralai/Mistral-7B-v0.1",
    r"qwen3-([\d.]+)b": r"Qwen/Qwen3-\1B",
}


def hub_id(model_name: str) -> str:
    matches = ((re.fullmatch(pattern, model_name), full) for pattern, full in _HUB_IDS.items())
    return next((match.expand(full) for match, full in matches if match), model_name)


def _frozen(place: Any) -> Any:
    return tuple(place) if isinstance(place, list) else place


def recorded_layer(sae: SAE) -> Any:
    """Of what it predicts: a name, a tuple of them, or None."""
    metadata = sae.metadata
    ours = metadata.get("isotrope", {}).get("module")
    return _frozen(ours or metadata.get("hook_name_out") or metadata.get("hook_name"))


def recorded_input(sae: SAE) -> Any:
    """Where a transcoder reads, if it says. Otherwise that is the input of what it predicts."""
    if (ours := sae.metadata.get("isotrope", {})).get("module"):
        return _frozen(ours.get("input_module"))
    read, written = sae.metadata.get("hook_name"), sae.metadata.get("hook_name_out")
    return _frozen(read) if sae.layout.transcodes and written and read != written else None


def block_in(place: str) -> int | None:
    """The number in the name of a hook or a module."""
    return int(found[1]) if (found := re.search(r"\.(\d+)\b", place)) else None


def source_names(sae: SAE) -> list[str]:
    """For each layer or model that a crosscoder or a cross-layer transcoder predicts."""
    ours, places = sae.metadata.get("isotrope", {}), recorded_layer(sae) or ()
    if second := ours.get("second"):
        names = [Path(each["model"]).name for each in (ours, second)]
        return names if names[0] != names[1] else [f"{names[0]} ({i})" for i in (1, 2)]
    blocks = list(map(block_in, places))
    if None not in blocks and len(set(blocks)) == sae.layout.sources:
        return [f"layer {block}" for block in blocks]
    return list(places) or [f"part {i}" for i in range(sae.layout.sources)]


def input_at(sae: SAE, layer: object) -> Any:
    """The same when a `layer` may be given. One that read its branch's input does so there too."""
    read, written = recorded_input(sae), recorded_layer(sae)
    is_own_input = read == f"{written}.input" or str(sae.metadata.get("hook_name")).endswith(".hook_in")
    blocks = {block_in(str(each)) for each in (read, written)}
    return None if layer is not None and is_own_input and len(blocks) == 1 else read


def recorded_revision(sae: SAE) -> str | None:
    given = sae.metadata.get("model_from_pretrained_kwargs") or {}
    # TransformerLens names a checkpoint of Pythia by its step.
    step = f"step{given['checkpoint_value']}" if given.get("checkpoint_value") is not None else None
    return sae.metadata.get("isotrope", {}).get("revision") or given.get("revision") or step


def _located(model: str, origin: dict[str, Any], name: object, flag: str) -> str:
    # A folder may be called as a model on the Hub is, and yet hold other weights.
    if not origin.get("model_content"):
        return hub_id(model)
    if not Path(model).is_dir():
        raise InputError(f"{name} was trained on a local model, {Path(model).name}; give {flag} its folder")
    return model


def recorded_model(sae: SAE, name: object) -> str | None:
    """Its Hub id or its folder."""
    model = sae.metadata.get("model_name")
    return _located(model, sae.metadata.get("isotrope", {}), name, "--model") if model else None


def recorded_second(sae: SAE, name: object) -> tuple[str, str | None] | None:
    """The same for a crosscoder's second model, with its revision."""
    if not (second := sae.metadata.get("isotrope", {}).get("second")):
        return None
    return _located(second["model"], second, name, "--second-model"), second["revision"]


def unrecorded_data(sae: SAE) -> list[str]:
    """The names of data that it was trained on, and of whose documents it has no record."""
    names = [sae.metadata.get("dataset_path")] if sae.training_documents is None else []
    return [
        name
        for name in (*names, *sae.metadata.get("isotrope", {}).get("unrecorded_data", ()))
        if isinstance(name, str)
    ]


def without_paths(metadata: Any) -> Any:
    """A local model or data set goes by its name alone: SAEs are shared, and folder names can be private."""
    if isinstance(metadata, dict):
        return {key: without_paths(value) for key, value in metadata.items()}
    if isinstance(metadata, list | tuple):
        return list(map(without_paths, metadata))
    is_path = isinstance(metadata, str) and re.match(r"[/~]|[A-Za-z]:[/\\]|\\\\", metadata)
    return PureWindowsPath(metadata).name if is_path else metadata


def refuse(source: object, what: str) -> InputError:
    return InputError(f"{source} uses {what}, which isotrope cannot represent exactly")


class Tensors:
    """A file's tensors, each of which must be taken, so that no part of an SAE is silently lost."""

    def __init__(self, tensors: dict[str, Any], source: Path) -> None:
        self.left, self.source = dict(tensors), source

    def ignore_the_rest(self) -> None:
        """For formats whose files hold notes from training too, which their own loaders skip."""
        self.left.clear()

    def take(self, name: str) -> Tensor:
        if not isinstance(tensor := self.left.pop(name, None), Tensor):
            raise InputError(f"{self.source} has no tensor '{name}'")
        if not tensor.isfinite().all():
            raise InputError(f"tensor '{name}' of {self.source} holds NaN or infinite values")
        # Copied, so that the SAE does not depend on a mapped file.
        return tensor.float().clone()

    def sae(
        self,
        activation: Activation,
        W_enc: Tensor,
        b_enc: Tensor,
        W_dec: Tensor,
        b_dec: Tensor,
        metadata: dict[str, Any],
        centres_input: bool = True,
        transcodes: bool = False,
        W_skip: Tensor | None = None,
    ) -> SAE:
        if self.left:
            raise refuse(self.source, f"the tensor '{min(self.left)}'")
        d_out, width = b_dec.numel(), b_enc.numel()
        d_in = W_enc.shape[0] if transcodes and W_enc.ndim else d_out
        shapes = [(W_enc, (d_in, width)), (W_dec, (width, d_out)), (b_dec, (d_out,)), (b_enc, (width,))]
        shapes += [(activation.threshold, (width,))] if isinstance(activation, JumpRelu) else []
        shapes += [] if W_skip is None else [(W_skip, (d_out, d_in))]
        if any(tensor.shape != shape for tensor, shape in shapes):
            raise InputError(f"the tensors of {self.source} have shapes that do not fit together")
        if isinstance(activation, TopK) and not (type(activation.k) is int and 0 < activation.k <= width):
            raise InputError(f"{self.source} has k = {activation.k} for {width} latents")
        known = {key: value for key, value in metadata.items() if value is not None}
        if transcodes:
            return Transcoder(activation, W_enc, b_enc, W_dec, b_dec, known, W_skip)
        return SAE(activation, W_enc, b_enc, W_dec, b_dec, known, centres_input)


def read_pickled(path: Path) -> dict[str, Any]:
    # What a damaged pickle raises depends on where the damage is.
    with explained(f"cannot read {path}", Exception):
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise InputError(
                f"{path} is damaged or holds pickled code, which isotrope does not run"
            ) from None
    if not isinstance(state, dict):
        raise InputError(f"{path} does not hold named tensors")
    return state


def for_unscaled_inputs(sae: SAE, scale: float) -> SAE:
    """In place, from an SAE that was trained on activations times `scale`."""
    sae.W_enc.mul_(scale)
    sae.W_dec.div_(scale)
    sae.b_dec.div_(scale)
    return sae


def mlp_hooks(layer: int | str, reads: str = "mlp.hook_in") -> dict[str, str]:
    return {"hook_name": f"blocks.{layer}.{reads}", "hook_name_out": f"blocks.{layer}.hook_mlp_out"}


def block_of(metadata: dict[str, Any]) -> int | None:
    """The block whose output an SAE reads, if it reads one."""
    match = re.fullmatch(r"blocks\.(\d+)\.hook_resid_(post|pre)", str(metadata.get("hook_name")))
    return int(match[1]) - (match[2] == "pre") if match else None


def after_block(layer: int | str) -> str:
    return f"blocks.{layer}.hook_resid_post"
