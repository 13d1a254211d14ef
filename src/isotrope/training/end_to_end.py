"""The closing phase: end-to-end fine-tuning on the model's output (Karvonen, 2025)."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.calibration import calibrate_later_blocks
from isotrope.activations.divergence import loss_sums
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.mixed_precision import later_precisions
from isotrope.architectures.batch import Downstream
from isotrope.text.contexts import Contexts
from isotrope.text.padding import by_length, is_special
from isotrope.text.version_1 import ContextsV1
from isotrope.training.trainer import Trainer
from isotrope.world import world


class _Part(NamedTuple):
    tokens: Tensor
    exact: Tensor  # at the hook point
    kept: Tensor


@dataclass(frozen=True)
class EndToEnd:
    hooked: HookedModel
    contexts: Contexts

    def prepare(self, precision: str) -> None:
        """Loads the whole model, and finds the precision of the blocks that the gradient passes through."""
        self.hooked.read_with()
        self.hooked.whole()
        if ladder := later_precisions(self.hooked.device, precision, gradients=True):
            calibrate_later_blocks(self.hooked, torch.from_numpy(self.contexts.held_out().tokens), ladder)

    def steps(self, trainer: Trainer, loss: str) -> Iterator[tuple[Tensor, Downstream]]:
        """The arguments of each `Trainer.step` that is still to come. A batch is whole contexts."""
        recipe, hooked = trainer.recipe, self.hooked
        hooked.read_with()
        text = itertools.chain.from_iterable(
            map(self.contexts.training, itertools.count(1 + recipe.first_step))
        )
        special = hooked.exclusion.special_ids
        usable = (row for row in text if (~is_special(torch.from_numpy(row), special)).sum() > 1)
        batches = (self.contexts.first_rows(usable, recipe.batch_size) for _ in range(recipe.closing_steps))
        (whitener,) = trainer.space.whitener.parts
        inverse = whitener.inverse.float().to(hooked.device)
        for rows in itertools.islice(batches, trainer.steps_done - recipe.steps, None):
            whole, parts, kept_rows = torch.from_numpy(np.stack(rows)), [], []
            # Conversations of like length run together.
            for part in by_length(whole, hooked.files.vocabulary.padding, whole.numel()):
                x = world().broadcast(hooked.read(tokens := whole[part].to(hooked.device)).contiguous(), 0)
                parts.append(_Part(tokens, hooked.layout.targets(x), hooked.kept(x, tokens)[0]))
                kept_rows.append(x[parts[-1].kept])
            yield trainer.whiten(torch.cat(kept_rows)), partial(self._gradient, trainer, loss, parts, inverse)

    def _gradient(
        self, trainer: Trainer, loss: str, parts: list[_Part], inverse: Tensor, error: Tensor
    ) -> Tensor:
        """At the whitened error. It is scaled so that the divergence counts as much as the reconstruction."""
        errors = (error @ inverse.T).split([int(part.kept.sum()) for part in parts])
        gradients, divergences = zip(*map(partial(self._of_part, loss), parts, errors), strict=True)
        balance = trainer.squared_error(error) / world().sum(torch.stack(divergences).sum()).clamp_min(1e-8)
        return world().sum(torch.cat(gradients)) @ inverse * balance

    def _of_part(self, loss: str, part: _Part, error: Tensor) -> tuple[Tensor, Tensor]:
        """This process's share of the gradient at the kept tokens, and of the divergence."""
        (tokens, exact, kept), hooked = part, self.hooked
        spliced = exact.index_put((kept,), error, accumulate=True)
        gradient, divergence = torch.zeros_like(spliced), error.new_zeros(())
        own, size = world().share(len(tokens)), max(hooked.logit_tokens // tokens.shape[1], 1)
        for start in range(own.start, own.stop, size):
            rows = slice(start, min(start + size, own.stop))
            clean = hooked.logits(tokens[rows], exact[rows]).log_softmax(-1)
            with torch.enable_grad():
                leaf = spliced[rows].requires_grad_()
                logs = hooked.logits(tokens[rows], leaf).log_softmax(-1)
                sums = loss_sums(
                    clean, clean.exp(), logs, tokens[rows], kept[rows], hooked.exclusion.special_ids
                )
                # A run of format version 1 goes on with the loss that it began with.
                ce = (sums.ce_all_targets if isinstance(self.contexts, ContextsV1) else sums.ce)[:, 1].sum()
                kl = sums.kl[:, 1].sum()
                (gradient[rows],) = torch.autograd.grad(kl if loss == "kl" else ce, leaf)
            divergence += kl.detach()
        return gradient[kept], divergence
