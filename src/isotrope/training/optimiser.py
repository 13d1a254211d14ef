"""Adam with a clipped gradient, over one process's latents."""

import torch
from torch import Tensor

from isotrope.kernels.portable import PortableKernels, dense_adam
from isotrope.sae.parameters import Gradients, Weights
from isotrope.training.recipe import Recipe
from isotrope.world import World

MAX_GRADIENT_NORM = 1.0
EPSILON = 1e-8


class Adam:
    def __init__(self, weights: Weights, recipe: Recipe, kernels: PortableKernels, world: World) -> None:
        self.weights, self.recipe, self.kernels, self.world = weights, recipe, kernels, world
        self.mean, self.square = (weights.zeros_like(kernels.zeros) for _ in range(2))
        # As `PortableKernels.adam` takes them, for matrices, logarithms and biases. They live on the
        # device, so that a captured step sees new values.
        constants = [0, 1 - recipe.betas[0], 1 - recipe.betas[1], 1, EPSILON, 1]
        self._numbers = torch.tensor([constants] * 3, device=kernels.device)

    def schedule(self, step: int) -> None:
        (beta1, beta2), numbers = self.recipe.betas, self._numbers
        rate = self.recipe.learning_rate(step) / (1 - beta1 ** (step + 1))
        for kind in range(3):
            numbers[kind, 0].fill_(rate * self.recipe.bias_lr_factor ** (kind / 2))
        numbers[:, 3].fill_((1 - beta2 ** (step + 1)) ** 0.5)

    def update(self, gradients: Gradients) -> None:
        weights, kernels = self.weights, self.kernels
        own = kernels.squared_norm(gradients.encoder, weights.encoder) + _squares(gradients.vectors)
        own += kernels.squared_norm(gradients.decoder, weights.decoder)
        norm = (self.world.sum(own) + _squares(gradients.shared)).sqrt()
        self._numbers[:, 5] = (MAX_GRADIENT_NORM / (norm + 1e-6)).clamp_max(1)
        matrices, logarithms, biases = self._numbers
        kernels.adam(weights.encoder, gradients.encoder, self.mean.encoder, self.square.encoder, matrices)
        kernels.adam(weights.decoder, gradients.decoder, self.mean.decoder, self.square.decoder, matrices)
        for name in weights.small:
            numbers = biases if name.startswith("b_") else matrices if name == "skip" else logarithms
            parameter, gradient, mean, square = (
                each.small[name] for each in (weights, gradients, self.mean, self.square)
            )
            dense_adam(parameter, gradient, mean, square, numbers)


def _squares(tensors: dict[str, Tensor]) -> Tensor:
    return torch.stack([each.square().sum() for each in tensors.values()]).sum()
