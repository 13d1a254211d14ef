"""One SAE in training: its weights, its optimiser and its step."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from isotrope.kernels import DenseKernels, PortableKernels
from isotrope.kernels.product import linear
from isotrope.sae import SAE, TopK, Transcoder
from isotrope.sae.batch import Batch, Fit
from isotrope.sae.folding import fold
from isotrope.sae.parameters import Weights
from isotrope.sae.revival import MOST_REVIVED
from isotrope.training import initialisation
from isotrope.training.architectures import objective_for
from isotrope.training.optimiser import Adam
from isotrope.training.recipe import Recipe
from isotrope.training.replay import Replay
from isotrope.training.space import Space, Transform
from isotrope.world import world

Downstream = Callable[[Tensor], Tensor]  # as in `Batch`
# Steps that a GPU runs without the host reading anything back.
STEPS_AHEAD = 32


def memory_needed(recipe: Recipe, processes: int = 1) -> int:
    """Bytes: both matrices with their gradients and moments, buffers, the auxiliary loss, and a batch."""
    d, width = (recipe.d_in + recipe.d_out) // 2, -(-recipe.width // processes)
    batch = recipe.batch_size * 32 * (d + int(recipe.l0 or 64))
    return d * width * (2 * 4 * 4 + 10) + d * min(width, MOST_REVIVED) * 20 + batch


class Trainer:
    """Each process holds a share of the latents, and all see the same batches."""

    def __init__(self, recipe: Recipe, space: Space, kernels: PortableKernels) -> None:
        self.recipe, self.space, self.kernels, self.world = recipe, space, kernels, world()
        self.latents = self.world.share(recipe.width)
        device, width, zeros = kernels.device, self.latents.stop - self.latents.start, kernels.zeros
        self.objective = objective_for(recipe, device)
        self.weights = Weights(
            zeros(width, recipe.d_in),
            zeros(width, recipe.d_out),
            {name: zeros(width) for name in ("b_enc", *self.objective.vectors)},
            {"b_dec": zeros(recipe.d_out)}
            | ({"skip": zeros(recipe.d_out, recipe.d_in)} if recipe.skip else {}),
        )
        self.gradients = self.weights.empty_gradients(zeros, recipe.unit_decoder)
        self.optimiser = Adam(self.weights, recipe, kernels, self.world)
        self.steps_done = 0
        self.idle = torch.zeros(width, dtype=torch.int64, device=device)
        self.whiten = Transform(space, device, kernels.dtype)
        self.loss, self._raw_loss = space.loss(device, recipe.whitening.loss_whitening), space.loss(device)
        self._prepared_until = 0
        # A ReLU batch that takes several products has to wait for the size of each.
        steady = self.world.size == 1 and recipe.batch_size <= kernels.chunk_rows(width)
        self._replay = Replay(self._launch) if kernels.replays and device.type == "cuda" and steady else None

    def _batch(self, z: Tensor, downstream: Downstream | None = None) -> Batch:
        x = target = z[:, -self.recipe.d_out :] - self.weights.b_dec
        if self.recipe.transcode:
            x = z[:, : self.recipe.d_in].contiguous()
        if self.recipe.skip:
            target -= linear(x, self.weights.shared["skip"])
        kernels = self.kernels, DenseKernels(self.kernels)
        return Batch(x, target, self.loss, self.steps_done, *kernels, self.world, downstream)

    def initialise(self, batches: Iterable[Tensor], seed: int) -> None:
        """Takes one batch, and then a token for each latent."""
        generator, whitened = torch.Generator().manual_seed(seed), map(self.whiten, batches)
        batch = self._batch(next(whitened))
        if self.recipe.paper and self.recipe.arch in ("topk", "relu") and not self.recipe.transcode:
            initialisation.as_in_paper(self.weights, self.recipe, batch, generator)
        else:
            initialisation.from_data(self.weights, self.recipe, self.objective, batch, whitened, generator)

    def _named(self, tensors: Callable[[Weights], dict[str, Tensor]]) -> dict[str, Tensor]:
        groups = {"weights": self.weights, "mean": self.optimiser.mean, "square": self.optimiser.square}
        return {f"{group}.{name}": each for group in groups for name, each in tensors(groups[group]).items()}

    def latent_state(self) -> dict[str, Tensor]:
        """The live tensors with a row per latent that a checkpoint saves, and that resuming writes into."""
        named = self._named(lambda each: {"encoder": each.encoder, "decoder": each.decoder} | each.vectors)
        return named | {"idle": self.idle}

    def shared_state(self) -> dict[str, Tensor]:
        """Those that are the same in every process."""
        return self._named(lambda each: each.shared) | {
            f"objective.{name}": each for name, each in self.objective.state.items()
        }

    def prepare(self) -> None:
        """Read from the device what the coming steps need to know. `step` calls it when it is due."""
        ahead = 1 if self.kernels.device.type == "cpu" else STEPS_AHEAD
        self.objective.prepare(self.idle, ahead * self.recipe.batch_size, self.world)
        self._prepared_until = self.steps_done + ahead

    @torch.no_grad()
    def step(self, z: Tensor, downstream: Downstream | None = None) -> None:
        """One update on a batch that has been through `whiten`."""
        if self.steps_done >= self._prepared_until:
            self.prepare()
        self.optimiser.schedule(self.steps_done)
        if self._replay and not downstream:
            self._replay(z, self.objective.shape(self.steps_done))
        else:
            self._launch(z, downstream)
        self.steps_done += 1

    def _launch(self, z: Tensor, downstream: Downstream | None = None) -> None:
        self._last = z, self.backward(z, downstream)
        self.optimiser.update(self.gradients)
        self.idle.add_(len(z)).masked_fill_(self._last[1].usage.count > 0, 0)

    def backward(self, z: Tensor, downstream: Downstream | None = None) -> Fit:
        """Fill `gradients`."""
        weights, out, batch = self.weights, self.gradients, self._batch(z, downstream)
        fit = self.objective.gradients(batch, weights, out, self.idle)
        # Averaging what differs between the processes by rounding keeps their copies the same.
        torch.div(fit.d_output.sum(0), self.world.size, out=out.b_dec)
        if not self.recipe.transcode:
            out.b_dec.sub_(self.objective.d_projection(weights, out) @ weights.encoder)
        if self.recipe.skip:
            torch.mm(fit.d_output.T, batch.x, out=out.shared["skip"]).div_(self.world.size)
        for each in out.shared.values():
            self.world.sum(each)
        return fit

    def report(self) -> dict[str, float]:
        """Figures of the last step. This waits for the device."""
        wanted, fit = self._last[0][:, -self.recipe.d_out :], self._last[1]
        losses = self.loss(fit.error), self._raw_loss(fit.error), self._raw_loss(wanted - wanted.mean(0))
        shared = [each / self.world.size for each in losses]
        own = [fit.usage.count.sum(), (self.idle >= self.recipe.dead_after).float().sum()]
        loss, error, variance, fired, dead = self.world.sum(torch.stack(shared + own)).tolist()
        return {
            "reconstruction_loss": loss,
            "explained_variance": 1 - error / (variance or 1),
            "l0": fired / len(wanted),
            "dead_share": dead / self.recipe.width,
            "lr": self.recipe.learning_rate(self.steps_done - 1),
            **self.objective.report(),
        }

    def release_optimiser(self) -> None:
        """Make room for folding, once the last step is done."""
        del self.gradients, self.optimiser, self._replay

    def is_finite(self) -> bool:
        return all(self.world.gather(all(bool(tensor.sum().isfinite()) for tensor in self.weights)))

    def unfolded(self) -> SAE:
        """This process's latents so far, on whitened activations."""
        rule, encoder, b_enc = self.objective.trained(weights := self.weights)
        parts = rule, encoder.T, b_enc, weights.decoder, weights.b_dec
        return Transcoder(*parts, W_skip=weights.shared.get("skip")) if self.recipe.transcode else SAE(*parts)

    def folded(self) -> SAE:
        """The same on raw activations, on the CPU."""
        whitener = self.space.whitener
        sae = fold(self.unfolded(), whitener, self.space.input_whitener)
        # Without whitening, what is left of the whitener is a change of units, which need not be kept.
        unit = 1.0 if self.recipe.whiten else 1 / float(whitener.gains[0])
        sae.whitener = whitener.scaled(unit)
        # Other tools expect unit rows in raw space. For TopK, that would change which latents win.
        norms = sae.W_dec.norm(dim=1)
        return sae.rescale_(torch.full_like(norms, unit) if isinstance(sae.rule, TopK) else norms)
