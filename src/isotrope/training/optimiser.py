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
        self._per_latent = per_latent
        self._factors = dict.fromkeys(weights.named(), 1.0) | {"encoder": recipe.encoder_lr_factor}
        self._factors |= {name: recipe.bias_lr_factor**power for name, power in bias_powers.items()}
        self.exp_avg, self.exp_avg_sq = self._zeros(), self._zeros()
        beta1, beta2 = recipe.betas
        constants = AdamScalars(0, 1 - beta1, 1 - beta2, 1, recipe.adam_epsilon, 1)
        # A row for each learning rate. They live on the device, so that a captured step sees new values.
        self._rates = sorted(set(self._factors.values()))
        self._scalars = torch.tensor([constants] * len(self._rates), device=kernels.backend.device)
        self._columns = AdamScalars(*self._scalars.T)

    def _zeros(self) -> Weights:
        weights = self.weights
        small = {name: torch.zeros_like(each) for name, each in weights.small.items()}
        return Weights(torch.zeros_like(weights.encoder), torch.zeros_like(weights.decoder), small)

    def schedule(self, step: int) -> None:
        (beta1, beta2), updates = self.recipe.betas, step - self.recipe.first_step + 1
        step_size = self.recipe.learning_rate(step) / (1 - beta1**updates)
        for row, factor in enumerate(self._rates):
            self._columns.step_size[row].fill_(step_size * factor)
        self._columns.root_correction.fill_((1 - beta2**updates) ** 0.5)

    def update(self, gradients: Gradients) -> None:
        weights, backend = self.weights, self.kernels.backend
        own = backend.squared_norm(gradients.encoder, weights.encoder)
        own = own + _squares(each for name, each in gradients.small.items() if name in self._per_latent)
        own += backend.squared_norm(gradients.decoder, weights.decoder)
        shared = _squares(each for name, each in gradients.small.items() if name not in self._per_latent)
        norm = (self.kernels.total(own) + shared).sqrt()
        self._columns.clip.copy_((self.recipe.max_grad_norm / (norm + 1e-6)).clamp_max(1))

        scalars = {name: self._scalars[self._rates.index(factor)] for name, factor in self._factors.items()}
        exp_avg, exp_avg_sq = self.exp_avg.named(), self.exp_avg_sq.named()
        for name, gradient in ("encoder", gradients.encoder), ("decoder", gradients.decoder):
            backend.adam(getattr(weights, name), gradient, exp_avg[name], exp_avg_sq[name], scalars[name])
        for name, parameter in weights.small.items():
            dense_adam(parameter, gradients.small[name], exp_avg[name], exp_avg_sq[name], scalars[name])


def _squares(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack([each.square().sum() for each in tensors]).sum()
