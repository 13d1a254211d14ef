"""A run that starts from an existing SAE."""

from typing import Any

import torch
from torch import Tensor

from isotrope.architectures import ARCHITECTURES, Architecture, architecture_named
from isotrope.config import WHITENING_OPTIONS, TrainConfig
from isotrope.errors import InputError
from isotrope.formats.common import (
    input_at,
    recorded_layer,
    recorded_model,
    recorded_revision,
)
from isotrope.formats.local_models import run_folder
from isotrope.layout import Layout
from isotrope.paths import expanded, is_hub_id
from isotrope.sae import SAE, CrossLayerTranscoder, JumpRelu, Relu, TopK, Transcoder
from isotrope.sae.folding import unfold
from isotrope.sae.normalisation import SCALING
from isotrope.training.cross_layer import as_matrices
from isotrope.training.trainer import Trainer


def with_options_of_init(config: TrainConfig, sae: SAE, from_python: bool) -> TrainConfig:
    """Options that were left out take the values that the SAE of --init, and its run, recorded."""
    if sae.layout.is_joint:
        raise InputError(f"--init takes an SAE or a transcoder, and {config.init} is {sae.layout.kind}")
    ours, run = (
        sae.metadata.get("isotrope", {}),
        TrainConfig.recorded(run_folder(expanded(config.init or ""))),
    )
    given, recorded = config.model_dump(exclude_unset=True, exclude_none=True), dict[str, Any]()
    if ours and not config.names_whitening:
        known = run | {"whitening": sae.metadata.get("whitening")} | ours
        recorded |= {name: known.get(name) for name in WHITENING_OPTIONS}
    own_source = not (
        from_python or config.activations or config.synthetic or given.keys() & {"model", "data", "layer"}
    )
    if own_source and run.get("activations"):
        recorded |= {name: run.get(name) for name in ("activations", "transcode", "held_out_tokens")}
    elif not (from_python or config.activations or config.synthetic):
        recorded |= {"layer": recorded_layer(sae), "transcode": sae.layout.transcodes}
        recorded["input_layer"] = input_at(sae, config.layer)
        if config.model is None:
            recorded |= {"model": recorded_model(sae, config.init), "revision": recorded_revision(sae)}
        if config.recipe != "paper":
            recorded["context"] = ours.get("context")
        if "data" not in given:
            recorded |= {name: run.get(name) for name in ("split", "text_column", "chat_template", "roles")}
            recorded["data"] = run.get("data") or _hub_data(ours.get("data"), config.init)
    if run.get("data_version") != 1 and not config.synthetic and not config.activations:
        recorded["max_norm_ratio"] = run.get("max_norm_ratio")
    return TrainConfig.of({name: value for name, value in recorded.items() if value is not None}, given)


def _hub_data(name: str | None, init: str | None) -> str | None:
    if name and not is_hub_id(name):
        raise InputError(f"--init {init} was trained on {name}, and does not say where that is; give --data")
    return name


def inherited(config: TrainConfig, sae: SAE, sample: Tensor, layout: Layout) -> TrainConfig:
    """The config with the SAE's architecture, width and, unless another is given, sparsity."""
    if sae.normalisation in SCALING:
        raise InputError(
            f"--init {config.init} scales each token ({sae.normalisation}), which training cannot"
        )
    if sae.layout.transcodes != layout.transcodes:
        kind = (
            "no transcoder, but the data is for one" if layout.transcodes else "a transcoder; add --transcode"
        )
        raise InputError(f"--init {config.init} is {kind}")
    if (sae.d_in, sae.d_out) != (layout.d_in, layout.d_out):
        raise InputError(f"--init {config.init} takes {sae.d_in} dimensions, but the data has {layout.d_in}")
    activation, given = sae.activation, config.model_dump(exclude_unset=True, exclude_none=True)
    own: dict[str, Any] = {"arch": activation.name, "width": sae.width}
    own["skip"] = isinstance(sae, Transcoder) and sae.W_skip is not None
    # A subclass, such as one with a further loss, can go on from its base's SAE.
    if "arch" in given and issubclass(architecture_named(config.arch), ARCHITECTURES[activation.name]):
        own["arch"] = config.arch
    if clash := [name for name in own if name in given and getattr(config, name) != own[name]]:
        raise InputError(f"--init {config.init} has {clash[0]} {own[clash[0]]}; leave --{clash[0]} out")
    if isinstance(activation, Architecture):
        own["arch_options"] = activation.recipe.arch_options | config.arch_options
    if not config.changed("k", "l0", "l1"):
        if isinstance(activation, TopK):
            own["k"] = activation.k
        elif isinstance(activation, Architecture) and activation.recipe.l0:
            own["l0"] = activation.recipe.l0
        else:
            fired = int(sae.encode(layout.inputs(sample), sparse=True).values.count_nonzero())
            own["l0"] = max(fired / len(sample), 1)
    # Normalising its rows in a new space would change its function.
    if not isinstance(activation, Relu | JumpRelu):
        own["decoder_norm"] = config.decoder_norm or "free"
    return TrainConfig.of(config, own)


@torch.no_grad()
def start_from(trainer: Trainer, sae: SAE, state: dict[str, float] | None = None) -> None:
    """The first step sees the very function that `sae` computes. `state` sets buffers of the architecture."""
    sae = unfold(sae, trainer.space.whitener, trainer.space.input_whitener)
    if isinstance(sae, CrossLayerTranscoder):
        sae = as_matrices(sae)
    else:
        sae.rescale_(sae.activation.free_scales(sae.W_dec.norm(dim=1)))
    own, weights, architecture = trainer.own_rows, trainer.weights, trainer.architecture
    weights.encoder.copy_(own(sae.W_enc.T))
    weights.decoder.copy_(own(sae.W_dec))
    weights.b_enc.copy_(own(sae.b_enc))
    weights.b_dec.copy_(sae.b_dec)
    if isinstance(sae, Transcoder) and sae.W_skip is not None:
        weights.small["skip"].copy_(sae.W_skip)
    if isinstance(sae.activation, JumpRelu):
        no_tokens = weights.b_dec.new_zeros(0, trainer.space.layout.columns)
        architecture.start_at(trainer.batch(no_tokens), own(sae.activation.threshold).to(weights.b_enc))
    elif isinstance(sae.activation, Architecture):
        architecture.load_state_dict(sae.activation.state_dict(), strict=False)
    for name, value in (state or {}).items():
        architecture.get_buffer(name).fill_(value)
