"""AuxK, the auxiliary loss that brings dead latents back (Gao et al., 2024)."""

from dataclasses import replace

import torch
from torch import Tensor

from isotrope.architectures.backward import StepOutput, backward
from isotrope.architectures.batch import Batch, Latents, firing_counts
from isotrope.architectures.parameters import Gradients
from isotrope.kernels import RowGradient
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
    if not len(rows := batch.dead.candidates):
        return
    backend, candidates = batch.kernels.backend, batch.dead.all_candidates

    def room(name: str, matrix: Tensor) -> Tensor:
        return backend.scratch(f"auxk {name}", len(rows), matrix.shape[1], torch.float32)

    # The dead latents as an SAE of their own, whose target is the residual.
    dead = replace(
        batch.at_density(recipe.aux_k / candidates),
        target=-output.error,
        encoder=torch.index_select(batch.encoder, 0, rows, out=room("encoder", batch.encoder)),
        decoder=torch.index_select(batch.decoder, 0, rows, out=room("decoder", batch.decoder)),
        b_enc=batch.b_enc[rows].masked_fill(
            ~batch.dead.are_dead(output.firing.count, len(batch.x)), -torch.inf
        ),
        downstream=None,
    )
    if recipe.aux_k >= candidates and dead.kernels.is_dense:
        code = dead.kernels.local.positive(dead.x, dead.encoder, dead.b_enc)
    else:
        code = dead.kernels.top_k(dead.x, dead.encoder, dead.b_enc, recipe.aux_k)
    extra = Gradients(
        RowGradient(lambda: room("d_encoder", dead.encoder)),
        RowGradient(lambda: room("d_decoder", dead.decoder)),
        {"b_enc": torch.empty_like(dead.b_enc)},
    )
    backward(dead, extra, code, scale=_scale(recipe, batch, output.error))
    out.encoder.extra = rows, backend.materialise(extra.encoder, dead.encoder)
    out.decoder.extra = rows, backend.materialise(extra.decoder, dead.decoder)
    out.b_enc.index_add_(0, rows, extra.b_enc)
