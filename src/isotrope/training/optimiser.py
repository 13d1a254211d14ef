"""Adam with a clipped gradient, over one process's latents."""

from collections.abc import Iterable

import torch
from torch import Tensor

from isotrope.architectures.parameters import Gradients, Weights
from isotrope.kernels.sharded import ShardedKernels
from isotrope.kernels.update import AdamScalars, dense_adam
from isotrope.recipe import Recipe


class Adam:
    def __init__(
        self,
        weights: Weights,
        recipe: Recipe,
        kernels: ShardedKernels,
        per_latent: set[str],
        bias_powers: dict[str, float],
    ) -> None:
        """The last two are as in `Architecture`, for all of `weights.small`."""
        self.weights, self.recipe, self.kernels = weights, recipe, kernels
        self._per_latent, self._bias_powers = per_latent, bias_powers
        self.exp_avg, self.exp_avg_sq = self._zeros(), self._zeros()
        beta1, beta2 = recipe.betas
        constants = AdamScalars(0, 1 - beta1, 1 - beta2, 1, recipe.adam_epsilon, 1)
        # A row for each learning rate. They live on the device, so that a captured step sees new values.
        self._powers = sorted({0, *bias_powers.values()})
        self._scalars = torch.tensor([constants] * len(self._powers), device=kernels.backend.device)
        self._columns = AdamScalars(*self._scalars.T)

    def _zeros(self) -> Weights:
        weights = self.weights
        small = {name: torch.zeros_like(each) for name, each in weights.small.items()}
        return Weights(torch.zeros_like(weights.encoder), torch.zeros_like(weights.decoder), small)

    def schedule(self, step: int) -> None:
        (beta1, beta2), updates = self.recipe.betas, step - self.recipe.first_step + 1
        step_size = self.recipe.learning_rate(step) / (1 - beta1**updates)
        for row, power in enumerate(self._powers):
            self._columns.step_size[row].fill_(step_size * self.recipe.bias_lr_factor**power)
        self._columns.root_correction.fill_((1 - beta2**updates) ** 0.5)

    def update(self, gradients: Gradients) -> None:
        weights, backend = self.weights, self.kernels.backend
        own = backend.squared_norm(gradients.encoder, weights.encoder)
        own = own + _squares(each for name, each in gradients.small.items() if name in self._per_latent)
        own += backend.squared_norm(gradients.decoder, weights.decoder)
        shared = _squares(each for name, each in gradients.small.items() if name not in self._per_latent)
        norm = (self.kernels.total(own) + shared).sqrt()
        self._columns.clip.copy_((self.recipe.max_grad_norm / (norm + 1e-6)).clamp_max(1))

        scalars = dict(zip(self._powers, self._scalars, strict=True))
        backend.adam(
            weights.encoder, gradients.encoder, self.exp_avg.encoder, self.exp_avg_sq.encoder, scalars[0]
        )
        backend.adam(
            weights.decoder, gradients.decoder, self.exp_avg.decoder, self.exp_avg_sq.decoder, scalars[0]
        )
        for name, parameter in weights.small.items():
            moments = self.exp_avg.small[name], self.exp_avg_sq.small[name]
            dense_adam(parameter, gradients.small[name], *moments, scalars[self._bias_powers.get(name, 0)])


def _squares(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack([each.square().sum() for each in tensors]).sum()
