"""The objective that a recipe asks for."""

import torch

from isotrope.sae.batchtopk import BatchTopKObjective
from isotrope.sae.gated import GatedObjective
from isotrope.sae.jumprelu import JumpReluObjective
from isotrope.sae.matryoshka import MatryoshkaObjective
from isotrope.sae.objective import Objective
from isotrope.sae.penalty import Penalty
from isotrope.sae.relu import ReluObjective
from isotrope.sae.topk import TopKObjective
from isotrope.training.recipe import Recipe

# JumpReLU's, as a share of the input's norm. Above this L0 it narrows as thresholds fall, or the band would
# hold several times as many entries as fire.
BANDWIDTH, NARROWS_ABOVE = 0.02, 32


def objective_for(recipe: Recipe, device: torch.device) -> Objective:
    l0 = recipe.l0 or 64
    if recipe.penalty:
        starts_dense = recipe.paper and recipe.arch == "relu"
        penalty = Penalty(recipe.penalty, recipe.width / 2 if starts_dense else l0, device)
        if recipe.arch == "jumprelu":
            norm = 1 if recipe.paper and not recipe.whiten else recipe.d_in**0.5
            return JumpReluObjective(penalty, BANDWIDTH * norm * min(NARROWS_ABOVE / (recipe.l0 or 1), 1))
        return (
            GatedObjective(penalty) if recipe.arch == "gated" else ReluObjective(penalty, recipe.unit_decoder)
        )
    if recipe.arch == "topk":
        return TopKObjective(int(l0), recipe.width, recipe.dead_after)
    shared = l0, recipe.dead_after, min(max(recipe.steps // 50, 1), 1000), device
    return MatryoshkaObjective(recipe.prefixes, *shared) if recipe.prefixes else BatchTopKObjective(*shared)
