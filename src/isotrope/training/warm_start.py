"""Fine-tuning: a run that starts from an existing SAE."""

from typing import Any

import torch
from torch import Tensor

from isotrope.config import WHITENING_OPTIONS, TrainConfig
from isotrope.errors import InputError
from isotrope.formats import load
from isotrope.formats.common import recorded_layer, recorded_model
from isotrope.migrations import read_record
from isotrope.paths import expanded, is_hub_id
from isotrope.sae import SAE, JumpRelu, TopK, Transcoder
from isotrope.sae.folding import unfold
from isotrope.training.trainer import Trainer


def with_options_of_init(config: TrainConfig, from_python: bool) -> TrainConfig:
    """Options that were left out take the values that the SAE of --init, and its run, recorded."""
    sae, path = load(config.init or ""), expanded(config.init or "") / "run.json"
    ours, run = sae.metadata.get("isotrope", {}), read_record(path).get("config", {}) if path.exists() else {}
    recorded: dict[str, Any] = {}
    if ours and not config.names_whitening:
        known = run | {"whitening": sae.metadata.get("whitening")} | ours
        recorded |= {name: known.get(name) for name in WHITENING_OPTIONS}
    if not (from_python or config.activations or config.synthetic):
        recorded |= {"layer": recorded_layer(sae), "transcode": isinstance(sae, Transcoder)}
        if config.model is None:
            recorded |= {"model": recorded_model(sae, config.init), "revision": ours.get("revision")}
        if config.recipe != "paper":
            recorded["context"] = ours.get("context")
        if "data" not in config.model_fields_set and run.get("model"):
            recorded |= {name: run[name] for name in ("data", "split", "text_column")}
        elif is_hub_id(ours.get("data") or ""):
            recorded["data"] = ours["data"]
        if ours.get("data_version", 1) > 1:
            recorded["max_norm_ratio"] = run.get("max_norm_ratio")
    given = config.model_dump(exclude_unset=True, exclude_none=True)
    return TrainConfig.of({name: value for name, value in recorded.items() if value is not None}, given)


def inherited(config: TrainConfig, sae: SAE, sample: Tensor, inputs: int) -> TrainConfig:
    """The config with the SAE's architecture, width and, unless another is given, sparsity.

    `inputs` of the sample's columns are a module's input.
    """
    if isinstance(sae, Transcoder) != bool(inputs):
        kind = "no transcoder, but the data is for one" if inputs else "a transcoder; add --transcode"
        raise InputError(f"--init {config.init} is {kind}")
    if (sae.d_in, sae.d_out) != (inputs or sample.shape[1], sample.shape[1] - inputs):
        raise InputError(
            f"--init {config.init} takes {sae.d_in} dimensions, but the data has {inputs or sample.shape[1]}"
        )
    sample, skip = sae.sides(sample)[0], isinstance(sae, Transcoder) and sae.W_skip is not None
    own: dict[str, Any] = {"arch": sae.rule.name, "width": sae.width, "skip": skip}
    given = config.model_dump(exclude_unset=True, exclude_none=True)
    if clash := [name for name in own if name in given and getattr(config, name) != own[name]]:
        raise InputError(f"--init {config.init} has {clash[0]} {own[clash[0]]}; leave --{clash[0]} out")
    if not config.changed("k", "l0", "l1"):
        fired = int(sae.encode(sample, sparse=True).values.count_nonzero())
        own |= {"k": sae.rule.k} if isinstance(sae.rule, TopK) else {"l0": max(fired / len(sample), 1)}
    return TrainConfig.of(config, own)


@torch.no_grad()
def start_from(trainer: Trainer, sae: SAE) -> None:
    """The first step sees the very function that `sae` computes."""
    sae = unfold(sae, trainer.space.whitener, trainer.space.input_whitener)
    norms, own, weights = sae.W_dec.norm(dim=1), trainer.latents, trainer.weights
    # One factor for all leaves TopK's winners as they are.
    sae.rescale_(norms.mean().expand_as(norms) if isinstance(sae.rule, TopK) else norms)
    weights.encoder.copy_(sae.W_enc.T[own])
    weights.decoder.copy_(sae.W_dec[own])
    weights.b_enc.copy_(sae.b_enc[own])
    weights.b_dec.copy_(sae.b_dec)
    if isinstance(sae, Transcoder) and sae.W_skip is not None:
        weights.shared["skip"].copy_(sae.W_skip)
    if isinstance(sae.rule, JumpRelu):
        trainer.objective.start(weights, sae.rule.threshold[own].to(weights.b_enc), trainer.world)
