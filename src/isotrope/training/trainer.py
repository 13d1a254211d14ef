"""One SAE in training: its weights, its optimiser and its step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from isotrope.architectures import Batch, architecture_named
from isotrope.architectures.batch import Downstream, firing_counts
from isotrope.architectures.parameters import Gradients, Weights
from isotrope.errors import InputError
from isotrope.kernels import PortableKernels, RowGradient
from isotrope.kernels.cross_layer import CrossLayerKernels, decoder_blocks
from isotrope.kernels.dead_latents import MOST_CANDIDATES, DeadLatents
from isotrope.kernels.matmul import linear
from isotrope.kernels.room import EntryRoom
from isotrope.kernels.sharded import ShardedKernels
from isotrope.recipe import Recipe
from isotrope.sae import SAE, Crosscoder, TopK, Transcoder
from isotrope.sae.folding import fold
from isotrope.training.coupling import Coupling
from isotrope.training.cross_layer import as_layers
from isotrope.training.optimiser import Adam
from isotrope.training.replay import Replay
from isotrope.training.space import Whiten, WhitenedSpace
from isotrope.whitening import side_by_side
from isotrope.world import World, world

# Steps that a GPU runs without the host reading anything back.
STEPS_AHEAD = 32


def memory_needed(recipe: Recipe, processes: int = 1) -> int:
    """Bytes: both matrices with gradients and moments, buffers, AuxK's copies, a batch and the whitener."""
    by_hand = architecture_named(recipe.arch).gradients is not None
    shares, d = processes if by_hand else 1, (recipe.d_in + recipe.d_out) // 2
    width, numbers = -(-recipe.width // shares), recipe.numbers // shares
    batch = recipe.batch_size * 32 * (d + int(recipe.l0 or 64) * decoder_blocks(recipe.layers))
    # Its moments, basis and their temporaries, in float64.
    whitener = 6 * 8 * (recipe.d_out**2 + recipe.transcode * recipe.d_in**2) // recipe.sources
    autograd = 0 if by_hand else 8 * d * width + 24 * recipe.batch_size * width
    matrices = numbers * (4 * 4 + 5 + 2 * bool(recipe.encoder_coupling))
    return matrices + d * min(width, MOST_CANDIDATES // recipe.layers) * 20 + batch + autograd + whitener


class Trainer:
    """All processes see the same batches. With hand-written gradients, each holds a share of the latents.

    A loss in plain PyTorch may mix latents in any way, so there each process holds them all.
    """

    def __init__(self, recipe: Recipe, space: WhitenedSpace, backend: PortableKernels) -> None:
        self.recipe, self.space, self.device = recipe, space, backend.device
        self.steps_done = self._prepared_until = recipe.first_step
        with self.seeded():
            self.architecture = architecture_named(recipe.arch)(recipe).to(self.device)
        self.world = world() if self.architecture.gradients else World()
        self.own_latents = self.world.share(recipe.width)  # of each layer
        backend = CrossLayerKernels(backend, recipe.layers) if recipe.layers > 1 else backend
        self.kernels = ShardedKernels(backend, self.world, self.own_latents, EntryRoom(self.device))
        self._by_hand, self._ahead = self.kernels, 1  # the kernels for the present density
        self.per_latent = {"b_enc", *self.architecture.per_latent}
        self.weights = weights = self._zero_weights()
        self.gradients = Gradients(
            RowGradient(lambda: torch.zeros_like(weights.encoder)),
            RowGradient(lambda: torch.zeros_like(weights.decoder), tangent=recipe.unit_decoder),
            {name: torch.zeros_like(each) for name, each in weights.small.items()},
        )
        bias_powers = {"b_enc": 1.0, "b_dec": 1.0} | self.architecture.bias_powers
        self.optimiser = Adam(weights, recipe, self.kernels, self.per_latent, bias_powers)
        self.coupling = Coupling(weights, recipe, space.whitener) if recipe.encoder_coupling else None
        self.dead = DeadLatents(len(weights.b_enc), recipe.dead_after, self.device, self.world, recipe.layers)
        self.times_fired = torch.zeros_like(weights.b_enc, dtype=torch.int64)  # since it was last zeroed
        self.whiten = Whiten(space, self.device, backend.dtype)
        self.squared_error = space.squared_error(self.device, recipe.whitening.loss_whitening)
        self._raw_squared_error = space.squared_error(self.device)
        captures = (
            backend.replays
            and self.device.type == "cuda"
            and self.world.size == 1
            and self.architecture.gradients
        )
        self._replay = Replay(self._launch) if captures else None

    def _zero_weights(self) -> Weights:
        recipe, zeros = self.recipe, partial(torch.zeros, device=self.device)
        width, layers = self.own_width, recipe.layers
        small = {"b_enc": zeros(layers * width), "b_dec": zeros(recipe.d_out)}
        if recipe.skip:
            small["skip"] = zeros(recipe.d_out, recipe.d_in)
        for name, parameter in self.architecture.named_parameters():
            if name in ("encoder", "decoder", "b_enc", "b_dec", "skip"):
                raise InputError(f"{recipe.arch} has a parameter '{name}'; that name is the trainer's")
            if name in self.per_latent:
                parameter.data = self.own_rows(parameter.data).clone()
            small[name] = parameter.data
        encoder = zeros(layers * width, recipe.d_in // layers)
        return Weights(encoder, zeros(decoder_blocks(layers) * width, recipe.d_out // layers), small)

    @property
    def own_width(self) -> int:
        return self.own_latents.stop - self.own_latents.start

    def own_rows(self, whole: Tensor) -> Tensor:
        """This process's part of a tensor that is one or more blocks with a row for each latent."""
        return whole.unflatten(0, (-1, self.recipe.width))[:, self.own_latents].flatten(0, 1)

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """An architecture's random numbers depend on the seed and the step alone, so resuming is exact."""
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            seed = hash((self.recipe.seed, self.steps_done)) % 2**63
            torch.default_generator.manual_seed(seed)
            if self.device.type == "cuda":
                torch.cuda.manual_seed(seed)
            yield

    def batch(self, z: Tensor, downstream: Downstream | None = None, weights: Weights | None = None) -> Batch:
        weights, layout = weights or self.weights, self.space.layout
        target = layout.targets(z) - weights.b_dec
        x = layout.inputs(z) if layout.transcodes else target
        if self.recipe.skip:
            target = target - linear(x, weights.small["skip"])
        matrices = weights.encoder, weights.b_enc, weights.decoder
        return Batch(
            x, target, *matrices, self.steps_done, self.squared_error, self.dead, self.kernels, downstream
        )

    def prepare(self) -> None:
        """Read from the device what the coming steps need to know. `step` calls it when it is due."""
        ahead = self._ahead
        if self.recipe.aux_weight:
            self.dead.list_candidates(ahead * self.recipe.batch_size)
        self._by_hand = self.kernels.at_density(self.architecture.density())
        self.kernels.room.read()
        self._prepared_until = self.steps_done + ahead
        # A run changes fastest at its start.
        self._ahead = 1 if self.device.type == "cpu" else min(2 * ahead, STEPS_AHEAD)

    @torch.no_grad()
    def step(self, z: Tensor, downstream: Downstream | None = None) -> None:
        """One update on a batch that has been through `whiten`."""
        if self.steps_done >= self._prepared_until:
            self.prepare()
        self.optimiser.schedule(self.steps_done)
        if self.coupling:
            self.coupling.before_step(self.steps_done)
        if self._replay and not downstream:
            key = self.architecture.graph_key(self.steps_done)
            shapes = self.dead.all_candidates, self._by_hand.is_dense, self.kernels.room.entries
            self._replay(z, None if key is None else (key, shapes))
        else:
            self._launch(z, downstream)
        self.steps_done += 1

    def _launch(self, z: Tensor, downstream: Downstream | None = None) -> None:
        backward = self.backward_by_hand if self.architecture.gradients else self.backward_by_autograd
        error, counts = backward(z, downstream)
        l0 = self.kernels.total(counts.sum()) / len(z)
        self.architecture.after_step(self.steps_done, l0 / self.recipe.layers)
        self.optimiser.update(self.gradients)
        self.dead.update(counts, len(z))
        self.times_fired += counts.long()
        self._last = z, error, l0

    @torch.enable_grad()
    def backward_by_autograd(self, z: Tensor, downstream: Downstream | None = None) -> tuple[Tensor, Tensor]:
        """Fill `gradients` from the architecture's loss. Returns the error and the latents' firing counts."""
        leaves = {name: each.detach().requires_grad_() for name, each in self.weights.named().items()}
        leaves |= dict(self.architecture.named_parameters())
        batch = self.batch(z, downstream, Weights(leaves["encoder"], leaves["decoder"], leaves))
        with self.seeded():
            latents = self.architecture.encode(batch)
            batch.output = x_hat = batch.decode(latents)
            loss = self.architecture.loss(batch, latents, x_hat)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise InputError(f"the loss of {self.recipe.arch} must be one number that depends on the weights")
        learning = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        gradients = torch.autograd.grad(loss, list(learning.values()), materialize_grads=True)
        found = dict(zip(learning, gradients, strict=True))
        for name, matrix in ("encoder", self.gradients.encoder), ("decoder", self.gradients.decoder):
            matrix.reset()
            matrix.values = found.pop(name).contiguous()
        for name, gradient in found.items():
            self.gradients.small[name].copy_(gradient)
        return (x_hat - batch.target).detach(), firing_counts(latents)

    @torch.no_grad()
    def backward_by_hand(self, z: Tensor, downstream: Downstream | None = None) -> tuple[Tensor, Tensor]:
        """The same from the architecture's hand-written gradients."""
        out, processes = self.gradients, self.world.size
        batch = replace(self.batch(z, downstream), kernels=self._by_hand)
        out.encoder.reset()
        out.decoder.reset()
        output = self.architecture.gradients(batch, out)  # type: ignore[misc]
        # Averaging what differs between the processes by rounding keeps their copies the same.
        torch.div(output.d_output.sum(0), processes, out=out.b_dec)
        if not self.space.layout.transcodes:
            d_projection = out.b_enc if output.d_projection is None else output.d_projection
            out.b_dec.sub_(self.kernels.backend.weighted_rows(d_projection, batch.encoder))
        self.world.sum(out.b_dec)
        if self.recipe.skip:
            self.world.sum(torch.mm(output.d_output.T, batch.x, out=out.small["skip"]).div_(processes))
        return output.error, output.firing.count

    @torch.no_grad()
    def report(self) -> dict[str, float]:
        """Figures of the last step. This waits for the device."""
        z, error, l0 = self._last
        target = self.space.layout.targets(z)
        dead = self.kernels.total((self.dead.tokens_since_fired >= self.recipe.dead_after).float().sum())
        losses = (
            self.squared_error(error),
            self._raw_squared_error(error),
            self._raw_squared_error(target - target.mean(0)),
        )
        loss, raw_loss, variance, mean_l0, dead_count = torch.stack([*losses, l0, dead]).tolist()
        figures = {
            "reconstruction_loss": loss,
            "explained_variance": 1 - raw_loss / (variance or 1),
            "l0": mean_l0,
            "dead_share": dead_count / self.recipe.latents,
            "lr": self.recipe.learning_rate(self.steps_done - 1),
            **{name: float(value) for name, value in self.architecture.log().items()},
        }
        # Processes decide on these, and must not differ by rounding.
        return world().gather(figures)[0]

    def release_optimiser(self) -> None:
        """Make room for folding, once the last step is done."""
        del self.gradients, self.optimiser, self.coupling, self._replay

    def is_finite(self) -> bool:
        return all(world().gather(all(bool(each.sum().isfinite()) for each in self.weights.named().values())))

    @torch.no_grad()
    def unfolded(self) -> SAE:
        """This process's latents so far, on whitened activations."""
        weights = self.weights
        activation, encoder, b_enc = self.architecture.saved(weights.encoder, weights.b_enc)
        parts = activation, encoder.T, b_enc.detach(), weights.decoder, weights.b_dec
        if self.recipe.layers > 1:
            return as_layers(self.recipe.layers, *parts)
        return Transcoder(*parts, W_skip=weights.small.get("skip")) if self.recipe.transcode else SAE(*parts)

    def folded(self) -> SAE:
        """The whole SAE on raw activations, on the CPU. Other processes than the first get a part."""
        whitener, layout = self.space.whitener, self.space.layout
        sae = fold(self.unfolded(), whitener, self.space.input_whitener)
        sae = sae.joined(lambda rows: self.world.joined(rows, self.recipe.width))
        if not self.recipe.whiten:
            # What is left of the whitener is a change of units, which need not be kept.
            sae.whitener = side_by_side(each.scaled(1 / float(each.gains[0])) for each in whitener.parts)
        if not layout.cross_layer and not (self.recipe.whiten and isinstance(sae.activation, TopK)):
            # Other tools expect unit rows in raw space.
            sae.rescale_(sae.activation.free_scales(sae.W_dec.norm(dim=1)))
        return Crosscoder(sae, layout) if layout.is_joint and not layout.transcodes else sae
