"""Matryoshka BatchTopK: each of several prefixes of the latents has to reconstruct on its own
(Bussmann et al., 2025)."""

from dataclasses import replace

import torch
from torch import Tensor

from isotrope.kernels import SparseCode
from isotrope.sae.batch import Batch, Fit
from isotrope.sae.batchtopk import BatchTopKObjective
from isotrope.sae.parameters import Gradients


class MatryoshkaObjective(BatchTopKObjective):
    """The loss is the mean over the prefixes. The last of them is the whole width."""

    def __init__(
        self, prefixes: tuple[int, ...], k: float, dead_after: int, memory: int, device: torch.device
    ) -> None:
        super().__init__(k, dead_after, memory, device)
        self.prefixes = torch.tensor(prefixes, dtype=torch.int32, device=device)
        self.width = prefixes[-1]

    def fit(self, batch: Batch, code: SparseCode, decoder: Tensor, out: Gradients) -> Fit:
        kernels, tokens, groups = batch.sparse, len(batch.x), len(self.prefixes)
        # A token's entries come by latent, so new offsets split it into one row for each group of latents.
        group = torch.bucketize(code.latents + batch.world.share(self.width).start, self.prefixes, right=True)
        counts = (code.tokens() * groups + group).bincount(minlength=tokens * groups)
        split = SparseCode.from_counts(counts, code.latents, code.values, code.width)

        parts = batch.world.sum(kernels.decode(split, decoder)).view(tokens, groups, -1)
        error, d_prefixes = -batch.target, []
        for i in range(groups):
            error = error + parts[:, i]
            d_prefixes.append(batch.output_gradient(error, 1 / groups, auxiliary=i < groups - 1))
        # A group lies in its own prefix and in all longer ones.
        parts[:, -1] = d_prefixes[-1]
        for i in reversed(range(groups - 1)):
            torch.add(parts[:, i + 1], d_prefixes[i], out=parts[:, i])
        d_parts = parts.flatten(0, 1)
        d_pre = kernels.pull_back(split, decoder, d_parts, decoder.new_zeros(len(decoder)))
        repeated = replace(batch, x=batch.x.repeat_interleave(groups, 0))
        return Fit(error, parts[:, 0], repeated.fill(out, kernels, split, d_pre, d_parts))
