"""One SAE in training: its weights, its optimiser and its step."""

from collections.abc import Iterable

import torch
from torch import Tensor

from isotrope.kernels import AdamStep, DenseKernels, PortableKernels
from isotrope.sae import SAE
from isotrope.sae.objective import Batch, Fit, Objective, Weights
from isotrope.sae.penalty import Penalty
from isotrope.sae.relu import ReluObjective
from isotrope.sae.topk import TopK, TopKObjective
from isotrope.training import initialisation
from isotrope.training.recipe import Recipe
from isotrope.training.space import Space, Transform
from isotrope.whitening import Whitener

MAX_GRADIENT_NORM = 1.0
ADAM_EPSILON = 1e-8
# Steps that a GPU runs without the host reading anything back.
STEPS_AHEAD = 32


def memory_needed(d: int, width: int) -> int:
    """Bytes: weights, gradients and two moments of both matrices, and two 16-bit buffers."""
    return d * width * (2 * 4 * 4 + 2 * 2)


def _objective(recipe: Recipe, device: torch.device) -> Objective:
    if recipe.penalty is None:
        return TopKObjective(int(recipe.l0 or 0), recipe.dead_after)
    first_l0 = recipe.width / 2 if recipe.paper else recipe.l0 or 64
    return ReluObjective(Penalty(recipe.penalty, first_l0, device), unit_decoder=not recipe.paper)


class Trainer:
    def __init__(self, recipe: Recipe, space: Space, kernels: PortableKernels) -> None:
        self.recipe, self.space, self.kernels = recipe, space, kernels
        device, width, d = kernels.device, recipe.width, len(space.whitener.mean)
        self.objective = _objective(recipe, device)
        self.weights, self.gradients, self._mean, self._square = (
            Weights(kernels.zeros(width, d), kernels.zeros(width, d), kernels.zeros(width), kernels.zeros(d))
            for _ in range(4)
        )
        self.steps_done = 0
        self.idle = torch.zeros(width, dtype=torch.int64, device=device)
        self.whiten = Transform(space, device, kernels.dtype)
        self._dense = DenseKernels(kernels)
        self._loss_weights = space.loss_weights().to(device)
        self._prepared_until = 0

    def initialise(self, batches: Iterable[Tensor], seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        whitened = map(self.whiten, batches)
        if self.recipe.paper:
            initialisation.as_in_paper(self.weights, self.recipe, next(whitened), generator)
        else:
            initialisation.from_data(
                self.weights, self.recipe, whitened, self._loss_weights, self.kernels, generator
            )

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint saves, and that resuming writes into."""
        groups = {"weights": self.weights, "mean": self._mean, "square": self._square}
        tensors = {f"{group}.{name}": each for group in groups for name, each in vars(groups[group]).items()}
        return (
            tensors
            | {f"objective.{name}": each for name, each in self.objective.state.items()}
            | {"idle": self.idle}
        )

    def prepare(self) -> None:
        """Read from the device what the coming steps need to know. `step` calls it when it is due."""
        ahead = 1 if self.kernels.device.type == "cpu" else STEPS_AHEAD
        self.objective.prepare(self.idle, ahead * self.recipe.batch_size)
        self._prepared_until = self.steps_done + ahead

    @torch.no_grad()
    def step(self, z: Tensor) -> None:
        """One update on a batch that has been through `whiten`."""
        if self.steps_done >= self._prepared_until:
            self.prepare()
        self._last = self.backward(z)
        self._update()
        self.idle.add_(len(z)).masked_fill_(self._last[1].usage.count > 0, 0)
        self.steps_done += 1

    def backward(self, z: Tensor) -> tuple[Batch, Fit]:
        """Fill `gradients`."""
        weights, out = self.weights, self.gradients
        batch = Batch(z - weights.b_dec, self._loss_weights, self.steps_done, self.kernels, self._dense)
        fit = self.objective.gradients(batch, weights, out, self.idle)
        # b_dec is added to the output, and subtracted from the encoder's input.
        out.b_dec.copy_(2 * self._loss_weights * fit.error.mean(0) - out.b_enc @ weights.encoder)
        if self.objective.unit_decoder:
            self.kernels.project(out.decoder, weights.decoder)
        return batch, fit

    def _update(self) -> None:
        # Row by row, because one float32 sum over millions of squares loses digits.
        norm = torch.stack([gradient.norm(dim=-1).norm() for gradient in self.gradients]).norm()
        clip = (MAX_GRADIENT_NORM / (norm + 1e-6)).clamp_max(1)
        (beta1, beta2), count = self.recipe.betas, self.steps_done + 1
        rate = self.recipe.learning_rate(self.steps_done) / (1 - beta1**count)
        for tensors in zip(self.weights, self.gradients, self._mean, self._square, strict=True):
            factor = self.recipe.bias_lr_factor if tensors[0].ndim == 1 else 1
            step = AdamStep(rate * factor, beta1, beta2, (1 - beta2**count) ** 0.5, ADAM_EPSILON, clip)
            rows, gradient, mean, square = map(torch.atleast_2d, tensors)
            unit_rows = self.objective.unit_decoder and tensors[0] is self.weights.decoder
            self.kernels.adam(rows, gradient, mean, square, step, unit_rows)

    def report(self) -> dict[str, float]:
        """Figures of the last step. This waits for the device."""
        batch, fit = self._last
        loss = batch.loss(fit.error)
        return {
            "reconstruction_loss": float(loss),
            "explained_variance": float(1 - loss / batch.loss(batch.x - batch.x.mean(0))),
            "l0": float(fit.usage.count.sum()) / len(batch.x),
            "dead_share": float((self.idle >= self.recipe.dead_after).float().mean()),
            "lr": self.recipe.learning_rate(self.steps_done - 1),
            **self.objective.report(),
        }

    def release_optimiser(self) -> None:
        """Make room for folding, once the last step is done."""
        del self.gradients, self._mean, self._square

    def is_finite(self) -> bool:
        return all(bool(tensor.sum().isfinite()) for tensor in self.weights)

    def unfolded(self) -> tuple[SAE, Whitener]:
        """The SAE so far, and the whitener whose output it takes."""
        encoder, decoder, b_enc, b_dec = self.weights
        # Without whitening, undoing the input's scale leaves unit rows in raw space too.
        scale = 1.0 if self.recipe.whiten else 1 / float(self.space.whitener.gains[0])
        whitener = self.space.whitener.scaled(scale)
        sae = SAE(self.objective.rule, encoder.T, b_enc * scale, decoder, b_dec * scale)
        if isinstance(sae.rule, TopK):
            return sae, whitener
        # Other tools expect unit rows in raw space. For TopK, that would change which latents win.
        return sae.rescaled((decoder * whitener.inverse_gains.float().to(sae.device)).norm(dim=1)), whitener
