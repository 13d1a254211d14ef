"""One SAE in training: its weights, its optimiser and its step."""

from collections.abc import Iterable

import torch
from torch import Tensor

from isotrope.kernels import DenseKernels, PortableKernels, RowGradient
from isotrope.sae import SAE
from isotrope.sae.objective import Batch, Fit, Gradients, Objective, Weights
from isotrope.sae.penalty import Penalty
from isotrope.sae.relu import ReluObjective
from isotrope.sae.topk import MOST_REVIVED, TopK, TopKObjective
from isotrope.training import initialisation
from isotrope.training.optimiser import Adam
from isotrope.training.recipe import Recipe
from isotrope.training.replay import Replay
from isotrope.training.space import Space, Transform
from isotrope.whitening import Whitener
from isotrope.world import world

# Steps that a GPU runs without the host reading anything back.
STEPS_AHEAD = 32


def memory_needed(d: int, width: int) -> int:
    """Bytes: weights, gradients and two moments of both matrices, small buffers, and the auxiliary loss."""
    return d * width * (2 * 4 * 4 + 5) + d * min(width, MOST_REVIVED) * 20


def _objective(recipe: Recipe, device: torch.device) -> Objective:
    if recipe.penalty is None:
        return TopKObjective(int(recipe.l0 or 0), recipe.width, recipe.dead_after)
    first_l0 = recipe.width / 2 if recipe.paper else recipe.l0 or 64
    return ReluObjective(Penalty(recipe.penalty, first_l0, device), recipe.unit_decoder)


class Trainer:
    """Each process holds a share of the latents, and all see the same batches."""

    def __init__(self, recipe: Recipe, space: Space, kernels: PortableKernels) -> None:
        self.recipe, self.space, self.kernels, self.world = recipe, space, kernels, world()
        self.latents = self.world.share(recipe.width)
        device, width, d = kernels.device, self.latents.stop - self.latents.start, len(space.whitener.mean)
        self.objective = _objective(recipe, device)
        self.weights = Weights(
            kernels.zeros(width, d), kernels.zeros(width, d), kernels.zeros(width), kernels.zeros(d)
        )
        self.gradients = Gradients(
            RowGradient(lambda: kernels.zeros(width, d)),
            RowGradient(lambda: kernels.zeros(width, d), tangent=recipe.unit_decoder),
            kernels.zeros(width),
            kernels.zeros(d),
        )
        self.optimiser = Adam(self.weights, recipe, kernels, self.world)
        self.steps_done = 0
        self.idle = torch.zeros(width, dtype=torch.int64, device=device)
        self.whiten = Transform(space, device, kernels.dtype)
        self._loss_weights = space.loss_weights().to(device)
        self._prepared_until = 0
        # A ReLU batch that takes several products has to wait for the size of each.
        steady = self.world.size == 1 and recipe.batch_size <= kernels.chunk_rows(width)
        self._replay = Replay(self._launch) if kernels.replays and device.type == "cuda" and steady else None

    def _batch(self, x: Tensor) -> Batch:
        return Batch(
            x, self._loss_weights, self.steps_done, self.kernels, DenseKernels(self.kernels), self.world
        )

    def initialise(self, batches: Iterable[Tensor], seed: int) -> None:
        """Takes one batch, and then a token for each latent."""
        generator, whitened = torch.Generator().manual_seed(seed), map(self.whiten, batches)
        if self.recipe.paper:
            initialisation.as_in_paper(self.weights, self.recipe, self._batch(next(whitened)), generator)
        else:
            initialisation.from_data(
                self.weights, self.recipe, self._batch(next(whitened)), whitened, generator
            )

    def _named(self, *names: str) -> dict[str, Tensor]:
        groups = {"weights": self.weights, "mean": self.optimiser.mean, "square": self.optimiser.square}
        return {f"{group}.{name}": getattr(groups[group], name) for group in groups for name in names}

    def latent_state(self) -> dict[str, Tensor]:
        """The live tensors with a row per latent that a checkpoint saves, and that resuming writes into."""
        return self._named("encoder", "decoder", "b_enc") | {"idle": self.idle}

    def shared_state(self) -> dict[str, Tensor]:
        """Those that are the same in every process."""
        return self._named("b_dec") | {
            f"objective.{name}": each for name, each in self.objective.state.items()
        }

    def prepare(self) -> None:
        """Read from the device what the coming steps need to know. `step` calls it when it is due."""
        ahead = 1 if self.kernels.device.type == "cpu" else STEPS_AHEAD
        self.objective.prepare(self.idle, ahead * self.recipe.batch_size, self.world)
        self._prepared_until = self.steps_done + ahead

    @torch.no_grad()
    def step(self, z: Tensor) -> None:
        """One update on a batch that has been through `whiten`."""
        if self.steps_done >= self._prepared_until:
            self.prepare()
        self.optimiser.schedule(self.steps_done)
        if self._replay:
            self._replay(z, self.objective.shape(self.steps_done))
        else:
            self._launch(z)
        self.steps_done += 1

    def _launch(self, z: Tensor) -> None:
        self._last = self.backward(z)
        self.optimiser.update(self.gradients)
        self.idle.add_(len(z)).masked_fill_(self._last[1].usage.count > 0, 0)

    def backward(self, z: Tensor) -> tuple[Batch, Fit]:
        """Fill `gradients`."""
        weights, out = self.weights, self.gradients
        batch = self._batch(z - weights.b_dec)
        fit = self.objective.gradients(batch, weights, out, self.idle)
        # b_dec is added to the output, and subtracted from the encoder's input. Averaging the errors, which
        # differ by rounding, keeps every process's copy the same.
        through_output = fit.error.mean(0) * self._loss_weights * (2 / self.world.size)
        self.world.sum(torch.sub(through_output, out.b_enc @ weights.encoder, out=out.b_dec))
        return batch, fit

    def report(self) -> dict[str, float]:
        """Figures of the last step. This waits for the device."""
        batch, fit = self._last
        shared = [batch.loss(each) / self.world.size for each in (fit.error, batch.x - batch.x.mean(0))]
        own = [fit.usage.count.sum(), (self.idle >= self.recipe.dead_after).float().sum()]
        loss, variance, fired, dead = self.world.sum(torch.stack(shared + own)).tolist()
        return {
            "reconstruction_loss": loss,
            "explained_variance": 1 - loss / (variance or 1),
            "l0": fired / len(batch.x),
            "dead_share": dead / self.recipe.width,
            "lr": self.recipe.learning_rate(self.steps_done - 1),
            **self.objective.report(),
        }

    def release_optimiser(self) -> None:
        """Make room for folding, once the last step is done."""
        del self.gradients, self.optimiser, self._replay

    def is_finite(self) -> bool:
        return all(self.world.gather(all(bool(tensor.sum().isfinite()) for tensor in self.weights)))

    def unfolded(self) -> tuple[SAE, Whitener]:
        """This process's latents so far, and the whitener whose output it takes."""
        encoder, decoder, b_enc, b_dec = self.weights
        # Without whitening, undoing the input's scale leaves unit rows in raw space too.
        scale = 1.0 if self.recipe.whiten else 1 / float(self.space.whitener.gains[0])
        whitener = self.space.whitener.scaled(scale)
        sae = SAE(self.objective.rule, encoder.T, b_enc * scale, decoder, b_dec * scale)
        if isinstance(sae.rule, TopK):
            return sae, whitener
        # Other tools expect unit rows in raw space. For TopK, that would change which latents win.
        return sae.rescaled((decoder * whitener.inverse_gains.float().to(sae.device)).norm(dim=1)), whitener
