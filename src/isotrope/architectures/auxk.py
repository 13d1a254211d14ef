"""AuxK, the auxiliary loss that brings dead latents back (Gao et al., 2024)."""

from dataclasses import replace

import torch
from torch import Tensor

from isotrope.architectures.backward import StepOutput, backward
from isotrope.architectures.batch import Batch, Latents, firing_counts
from isotrope.architectures.parameters import Gradients
from isotrope.kernels import RowGradient
from isotrope.kernels.cross_layer import decoder_block
from isotrope.recipe import Recipe


def auxk_loss(recipe: Recipe, batch: Batch, latents: Latents, x_hat: Tensor) -> Tensor:
    """The `aux_k` largest dead latents try to reconstruct what the live ones missed."""
    if not len(rows := batch.dead.candidates):
        return x_hat.new_zeros(())
    residual = (batch.target - x_hat).detach()
    pre = (batch.x @ batch.encoder[rows].T + batch.b_enc[rows]).relu()
    pre = pre * batch.dead.are_dead(firing_counts(latents), len(pre))
    values, chosen = pre.topk(min(recipe.aux_k, len(rows)), sorted=False)
    guess = torch.zeros_like(pre).scatter(1, chosen, values) @ batch.decoder[rows]
    return _scale(recipe, batch, residual) * batch.squared_error(guess - residual)


def _scale(recipe: Recipe, batch: Batch, residual: Tensor) -> Tensor:
    """It makes the loss a fraction of variance unexplained (FVU), times its weight."""
    return recipe.aux_weight / batch.squared_error(residual - residual.mean(0)).clamp_min(1e-12)


def add_auxk_gradients(recipe: Recipe, batch: Batch, out: Gradients, output: StepOutput) -> None:
    """In a cross-layer transcoder, dead latents reconstruct only their own layer."""
    if not len(rows := batch.dead.candidates):
        return
    layers, scale = batch.each_layer(), _scale(recipe, batch, output.error)
    b_enc = batch.b_enc[rows].masked_fill(~batch.dead.are_dead(output.firing.count, len(batch.x)), -torch.inf)
    width, found = len(layers[0].encoder), []
    for layer, own in enumerate(layers):
        own_rows = rows.chunk(len(layers))[layer] - layer * width
        # The dead latents as an SAE of their own, whose target is the residual.
        dead = replace(
            own.at_density(recipe.aux_k / batch.dead.all_candidates),
            target=-output.error.chunk(len(layers), 1)[layer],
            encoder=torch.index_select(own.encoder, 0, own_rows, out=_room(own, "encoder", own.encoder)),
            decoder=torch.index_select(own.decoder, 0, own_rows, out=_room(own, "decoder", own.decoder)),
            b_enc=b_enc.chunk(len(layers))[layer],
            downstream=None,
        )
        found.append(
            (own_rows + decoder_block(layer, layer) * width, *_gradients(recipe, dead, scale, layer))
        )
    decoder_rows, d_encoder, d_decoder, d_bias = (
        torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*found, strict=True)
    )
    out.encoder.extra, out.decoder.extra = (rows, d_encoder), (decoder_rows, d_decoder)
    out.b_enc.index_add_(0, rows, d_bias)


def _gradients(recipe: Recipe, dead: Batch, scale: Tensor, layer: int) -> tuple[Tensor, Tensor, Tensor]:
    """Of the encoder, the decoder and b_enc."""
    if recipe.aux_k >= dead.dead.all_candidates and dead.kernels.is_dense:
        code = dead.kernels.local.positive(dead.x, dead.encoder, dead.b_enc)
    else:
        code = dead.kernels.top_k(dead.x, dead.encoder, dead.b_enc, recipe.aux_k)
    out = Gradients(
        RowGradient(lambda: _room(dead, f"d_encoder {layer}", dead.encoder)),
        RowGradient(lambda: _room(dead, f"d_decoder {layer}", dead.decoder)),
        {"b_enc": torch.empty_like(dead.b_enc)},
    )
    backward(dead, out, code, scale)
    materialise = dead.kernels.backend.materialise
    return materialise(out.encoder, dead.encoder), materialise(out.decoder, dead.decoder), out.b_enc


def _room(batch: Batch, name: str, matrix: Tensor) -> Tensor:
    """For the rows of a layer's candidates."""
    return batch.kernels.backend.scratch(f"auxk {name}", batch.dead.per_layer, matrix.shape[1], torch.float32)
