"""The fast step against dense autograd, written straight from the definitions."""

from dataclasses import replace

import pytest
import torch
from helpers import activations, make_trainer
from torch.nn.functional import normalize

from isotrope.kernels import PortableKernels
from isotrope.sae.model import fold
from isotrope.training.trainer import STEPS_AHEAD, Trainer

BACK_ENDS = [
    "numba",
    "portable",
    "dense",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.mps.is_available(), reason="needs MPS")),
]


class Reference:
    def __init__(self, trainer):
        self.recipe, self.space = trainer.recipe, trainer.space
        self.parameters = [each.cpu().double().requires_grad_() for each in trainer.weights]
        self.optimiser = torch.optim.Adam(
            [{"params": self.parameters[:2]}, {"params": self.parameters[2:]}], betas=self.recipe.betas
        )
        self.idle = torch.zeros(self.recipe.width)
        self.unit_rows = self.recipe.arch == "topk" or not self.recipe.paper

    def loss(self, x, step):
        encoder, decoder, b_enc, b_dec = self.parameters
        whitener, recipe = self.space.whitener, self.recipe
        pre = f = ((whitener.whiten(x) - b_dec) @ encoder.T + b_enc).relu()
        if recipe.arch == "topk":
            f = pre * (pre >= pre.topk(int(recipe.l0)).values[:, -1:])
        error = x - whitener.dewhiten(f @ decoder + b_dec)
        loss = error.square().sum(1).mean() / self.space.loss_unit
        self.idle = (self.idle + len(x)) * (f.sum(0) == 0)
        if recipe.arch == "relu":
            l1 = recipe.penalty.weight * recipe.penalty.unit * min(step / recipe.penalty.warmup_steps, 1)
            return loss + l1 * (f * decoder.norm(dim=1)).sum(1).mean()
        self.dead = self.idle >= recipe.dead_after
        if self.dead.any():
            dead, error = pre[:, self.dead], error.detach()
            dead = dead * (dead >= dead.topk(min(x.shape[1] // 2, dead.shape[1])).values[:, -1:])
            guess = dead @ decoder[self.dead] @ whitener.inverse.T
            loss = loss + (error - guess).square().sum() / (error - error.mean(0)).square().sum() / 32
        return loss

    def backward(self, x, step):
        self.optimiser.zero_grad()
        self.loss(x.double(), step).backward()
        decoder = self.parameters[1]
        if self.unit_rows:
            decoder.grad -= (decoder.grad * decoder.data).sum(1, keepdim=True) * decoder.data
        return [each.grad.clone() for each in self.parameters]

    def update(self, step):
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        for group, factor in zip(self.optimiser.param_groups, (1, self.recipe.bias_lr_factor), strict=True):
            group["lr"] = self.recipe.learning_rate(step) * factor
        self.optimiser.step()
        if self.unit_rows:
            self.parameters[1].data = normalize(self.parameters[1].data)
        return norm


def relative(a, b):
    return float((a.cpu() - b.detach()).norm() / b.detach().norm().clamp_min(1e-12))


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("whitening", ["pca", "none"])
@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("sparsity", [{"k": 2}, {"arch": "relu", "l1": 0.1}], ids=["topk", "relu"])
def test_gradients_and_updates_match_autograd(back_end, whitening, recipe, sparsity):
    x = activations()
    options = {"whitening": whitening, "recipe": recipe, "lr": 3e-3, **sparsity}
    trainer = make_trainer(x, back_end, change=lambda each: replace(each, dead_after=128), **options)
    reference, norms, most_dead = Reference(trainer), [], 0
    # The last batches are out of scale, so that clipping bites.
    for step, batch in enumerate([*x.split(64)[10:18], 30 * x[-64:], 30 * x[-128:-64]]):
        z = trainer.whiten(batch.to(trainer.kernels.device))
        trainer.prepare()
        trainer.backward(z)
        for ours, expected in zip(trainer.gradients, reference.backward(batch, step), strict=True):
            assert relative(ours, expected) < 2e-3
        before = [each.detach().clone() for each in reference.parameters]
        trainer.step(z)
        norms.append(reference.update(step))
        for ours, expected, old in zip(trainer.weights, reference.parameters, before, strict=True):
            assert (ours.cpu() - expected).norm() <= 5e-3 * (expected - old).norm() + 1e-5
        most_dead = max(most_dead, int(reference.dead.sum()) if "k" in sparsity else 0)
    assert max(norms) > 1
    assert "k" not in sparsity or most_dead > 0


@pytest.mark.parametrize("back_end", BACK_ENDS[:4])
def test_bfloat16_gradients_are_close(back_end):
    x = activations()
    trainer = make_trainer(x, back_end, torch.bfloat16, arch="relu", l1=0.1)
    trainer.prepare()
    trainer.backward(trainer.whiten(x[-512:].to(trainer.kernels.device)))
    for ours, expected in zip(trainer.gradients, Reference(trainer).backward(x[-512:], 0), strict=True):
        assert relative(ours, expected) < 0.1


def test_listing_latents_early_changes_no_update():
    """A GPU lists the latents that may die over many steps at once."""
    x = activations()
    each_step, ahead = (
        make_trainer(x, "portable", change=lambda r: replace(r, dead_after=256), k=2) for _ in range(2)
    )
    ahead.objective.prepare(ahead.idle, STEPS_AHEAD * 64)
    ahead._prepared_until = STEPS_AHEAD
    for batch in x.split(64)[:12]:
        each_step.step(each_step.whiten(batch))
        ahead.step(ahead.whiten(batch))
    assert (ahead.idle >= 256).any()
    torch.testing.assert_close(ahead.weights.encoder, each_step.weights.encoder, atol=1e-4, rtol=0)


def test_portable_topk_step_never_reads_from_the_device():
    """Meta tensors hold no data, so any read raises."""
    real = make_trainer(activations(), k=4, width=4000)
    trainer = Trainer(real.recipe, real.space, PortableKernels(torch.device("meta"), torch.bfloat16))
    trainer.objective._revival._candidates = torch.arange(3000, device="meta")
    trainer._prepared_until = STEPS_AHEAD
    trainer.step(trainer.whiten(torch.empty(64, 24, device="meta")))
    assert trainer.steps_done == 1


@pytest.mark.parametrize("whitening", ["pca", "none"])
@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("sparsity", [{"k": 4}, {"arch": "relu", "l1": 0.1}], ids=["topk", "relu"])
def test_folded_sae_equals_the_trained_one(whitening, recipe, sparsity):
    x = activations()
    x[:, 3], x[:, 4] = 7.0, x[:, 5] - x[:, 6]
    trainer = make_trainer(x, whitening=whitening, recipe=recipe, lr=0.01, **sparsity)
    for batch in x.split(64)[:30]:
        trainer.step(trainer.whiten(batch))
    unfolded, whitener = trainer.unfolded()
    folded, x = fold(unfolded, whitener), x[-200:]
    latents = unfolded.encode(whitener.whiten(x))
    assert relative(folded.encode(x), latents) < 1e-4
    assert relative(folded(x), whitener.dewhiten(unfolded.decode(latents))) < 1e-5
    encoder, decoder, b_enc, b_dec = trainer.weights
    in_training = (
        trainer.objective.rule.activate((trainer.whiten(x) - b_dec) @ encoder.T + b_enc) @ decoder + b_dec
    )
    assert relative(folded(x), trainer.space.whitener.dewhiten(in_training)) < 1e-5
