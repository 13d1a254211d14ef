"""An architecture that isotrope lacks: TopK by absolute value, whose latents may be negative.

python examples/custom_architecture.py runs/abstopk
isotrope train --plugin examples/custom_architecture.py --arch abstopk --synthetic --out runs/other
"""

import sys

import torch

import isotrope
from isotrope.architectures import auxk_loss


@isotrope.register
class AbsTopK(isotrope.Architecture):
    name = "abstopk"
    defaults = {"lr_constant": 8e-3}

    def winners(self, pre):
        return pre.abs().topk(self.k, sorted=False).indices

    def activation(self, pre):
        winners = self.winners(pre)
        return torch.zeros_like(pre).scatter(-1, winners, pre.gather(-1, winners))

    # Optional: the same as a sparse code, so that training skips the zeros.
    def encode(self, batch):
        return batch.select(self.winners)

    def loss(self, batch, latents, x_hat):
        return batch.mse(x_hat) + auxk_loss(self.recipe, batch, latents, x_hat)


@isotrope.register_metric
def negative_share(batch):
    latents = batch.latents.to_dense()
    return (latents < 0).sum(1) / (latents != 0).sum(1)


if __name__ == "__main__":
    data = {"synthetic": True, "dimensions": 64, "features": 256, "active": 4, "tokens": "200k"}
    variants = [{"arch": arch, "out": f"{sys.argv[1]}/{arch}"} for arch in ("topk", "abstopk")]
    runs = isotrope.train_many(variants, width=256, k=6, batch_size=512, **data)
    print(isotrope.evaluate(runs, metrics=["core", "recovery", "negative_share"], tokens="16k"))
