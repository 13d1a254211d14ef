"""The closing phase: training on the model's own output, with the SAE spliced in (Karvonen, 2025)."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.divergence import loss_sums
from isotrope.activations.exclusion import Exclusion
from isotrope.activations.tap import Tap
from isotrope.text.contexts import Contexts
from isotrope.text.version_1 import ContextsV1
from isotrope.training.trainer import Downstream, Trainer


@dataclass(frozen=True)
class Closing:
    tap: Tap
    contexts: Contexts
    exclusion: Exclusion

    def steps(self, trainer: Trainer, loss: str) -> Iterator[tuple[Tensor, Downstream]]:
        """The arguments of each `Trainer.step` that is still to come. A batch is whole contexts."""
        recipe, size = trainer.recipe, trainer.recipe.batch_size // self.contexts.length
        text = itertools.chain.from_iterable(map(self.contexts.training, itertools.count(1)))
        special = self.exclusion.special_ids
        usable = (row for row in text if np.isin(row, special, invert=True).sum() > 1)
        rows = itertools.islice(usable, (trainer.steps_done - recipe.steps) * size, None)
        inverse = trainer.space.whitener.inverse.float().to(self.tap.device)
        for _ in range(trainer.steps_done, recipe.all_steps):
            tokens = torch.from_numpy(np.stack(list(itertools.islice(rows, size)))).to(self.tap.device)
            x = trainer.world.broadcast(self.tap.read(tokens).contiguous(), 0)
            kept, _counts = self.exclusion.apply(x, tokens)
            exact = x[..., self.exclusion.input_columns :]
            yield (
                trainer.whiten(x[kept]),
                partial(self._gradient, trainer, loss, tokens, exact, kept, inverse),
            )

    def _gradient(
        self,
        trainer: Trainer,
        loss: str,
        tokens: Tensor,
        exact: Tensor,
        kept: Tensor,
        inverse: Tensor,
        error: Tensor,
    ) -> Tensor:
        """At the whitened error. It is scaled so that the divergence counts as much as the reconstruction."""
        spliced = exact.index_put((kept,), error @ inverse.T, accumulate=True)
        gradient, divergence = torch.zeros_like(spliced), error.new_zeros(())
        own, size = trainer.world.share(len(tokens)), self.tap.contexts_at_once(tokens.shape[1])
        for start in range(own.start, own.stop, size):
            part = slice(start, min(start + size, own.stop))
            clean = self.tap.logits(tokens[part], exact[part]).log_softmax(-1)
            with torch.enable_grad():
                leaf = spliced[part].requires_grad_()
                logs = self.tap.logits(tokens[part], leaf).log_softmax(-1)
                sums = loss_sums(
                    clean, clean.exp(), logs, tokens[part], kept[part], self.exclusion.special_ids
                )
                # A run of format version 1 goes on with the loss that it began with.
                ce = (sums.ce_all_targets if isinstance(self.contexts, ContextsV1) else sums.ce)[:, 1].sum()
                kl = sums.kl[:, 1].sum()
                (gradient[part],) = torch.autograd.grad(kl if loss == "kl" else ce, leaf)
            divergence += kl.detach()
        balance = trainer.loss(error) / trainer.world.sum(divergence).clamp_min(1e-8)
        return trainer.world.sum(gradient)[kept] @ inverse * balance
