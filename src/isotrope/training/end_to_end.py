"""The closing phase: end-to-end fine-tuning on the model's output (Karvonen, 2025)."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.calibration import calibrate_later_blocks
from isotrope.activations.divergence import loss_sums
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.mixed_precision import later_precisions
from isotrope.architectures.batch import Downstream
from isotrope.text.contexts import Contexts
from isotrope.text.padding import is_special
from isotrope.text.version_1 import ContextsV1
from isotrope.training.trainer import Trainer
from isotrope.world import world


@dataclass(frozen=True)
class EndToEnd:
    hooked: HookedModel
    contexts: Contexts

    def prepare(self, precision: str) -> None:
        """Loads the whole model, and finds the precision of the blocks that the gradient passes through."""
        self.hooked.whole()
        if ladder := later_precisions(self.hooked.device, precision, gradients=True):
            calibrate_later_blocks(self.hooked, torch.from_numpy(self.contexts.held_out().tokens), ladder)

    def steps(self, trainer: Trainer, loss: str) -> Iterator[tuple[Tensor, Downstream]]:
        """The arguments of each `Trainer.step` that is still to come. A batch is whole contexts."""
        recipe, size = trainer.recipe, trainer.recipe.batch_size // self.contexts.length
        text = itertools.chain.from_iterable(
            map(self.contexts.training, itertools.count(1 + recipe.first_step))
        )
        special = self.hooked.exclusion.special_ids
        usable = (row for row in text if (~is_special(torch.from_numpy(row), special)).sum() > 1)
        rows = itertools.islice(usable, (trainer.steps_done - recipe.steps) * size, None)
        inverse = trainer.space.whitener.inverse.float().to(self.hooked.device)
        for _ in range(trainer.steps_done, recipe.all_steps):
            tokens = torch.from_numpy(np.stack(list(itertools.islice(rows, size)))).to(self.hooked.device)
            x = world().broadcast(self.hooked.read(tokens).contiguous(), 0)
            kept, _counts = self.hooked.kept(x, tokens)
            exact = self.hooked.layout.targets(x)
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
        own, size = world().share(len(tokens)), max(self.hooked.logit_tokens // tokens.shape[1], 1)
        for start in range(own.start, own.stop, size):
            part = slice(start, min(start + size, own.stop))
            clean = self.hooked.logits(tokens[part], exact[part]).log_softmax(-1)
            with torch.enable_grad():
                leaf = spliced[part].requires_grad_()
                logs = self.hooked.logits(tokens[part], leaf).log_softmax(-1)
                sums = loss_sums(
                    clean, clean.exp(), logs, tokens[part], kept[part], self.hooked.exclusion.special_ids
                )
                # A run of format version 1 goes on with the loss that it began with.
                ce = (sums.ce_all_targets if isinstance(self.contexts, ContextsV1) else sums.ce)[:, 1].sum()
                kl = sums.kl[:, 1].sum()
                (gradient[part],) = torch.autograd.grad(kl if loss == "kl" else ce, leaf)
            divergence += kl.detach()
        balance = trainer.squared_error(error) / world().sum(divergence).clamp_min(1e-8)
        return world().sum(gradient)[kept] @ inverse * balance
