"""The fast step against dense autograd, written straight from the definitions."""

from dataclasses import replace

import pytest
import torch
from helpers import ON_GPUS, TRITON, activations, make_trainer, needs_cuda, triton_marks
from torch.nn.functional import normalize

from isotrope.kernels import PortableKernels
from isotrope.sae.model import fold
from isotrope.training.trainer import STEPS_AHEAD, Trainer

BACK_ENDS = ["numba", "portable", "numba dense", *ON_GPUS]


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


def gradients(trainer):
    found, weights, settle = trainer.gradients, trainer.weights, trainer.kernels.settle
    return (
        settle(found.encoder, weights.encoder),
        settle(found.decoder, weights.decoder),
        found.b_enc,
        found.b_dec,
    )


def relative(a, b):
    return float((a.cpu() - b.detach()).norm() / b.detach().norm().clamp_min(1e-12))


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("whitening", ["pca", "none"])
@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("sparsity", [{"k": 2}, {"arch": "relu", "l1": 0.1}], ids=["topk", "relu"])
def test_gradients_and_updates_match_autograd(back_end, whitening, recipe, sparsity):
    check_steps(back_end, 64, 8, whitening=whitening, recipe=recipe, **sparsity)


@pytest.mark.parametrize(
    ("back_end", "options"),
    [
        pytest.param(TRITON, {"k": 2}, marks=triton_marks),
        pytest.param(TRITON, {"arch": "relu", "l1": 0.1, "recipe": "paper"}, marks=triton_marks),
        pytest.param(f"{TRITON} dense", {"k": 2, "whitening": "none"}, marks=triton_marks),
    ],
)
def test_triton_matches_autograd(back_end, options):
    """Small, because the interpreter is slow."""
    check_steps(back_end, 6, 1, width=19, **options)


def check_steps(back_end, size, steps, **options):
    x, topk = activations(), "k" in options
    trainer = make_trainer(
        x,
        back_end,
        change=lambda each: replace(each, dead_after=2 * size),
        lr=3e-3,
        batch_size=size,
        **options,
    )
    reference, norms, most_dead = Reference(trainer), [], 0
    # The last batches are out of scale, so that clipping bites.
    for step, batch in enumerate([*x.split(size)[10 : 10 + steps], *(30 * x[-2 * size :]).split(size)]):
        z = trainer.whiten(batch.to(trainer.kernels.device))
        trainer.prepare()
        trainer.backward(z)
        for ours, expected in zip(gradients(trainer), reference.backward(batch, step), strict=True):
            assert relative(ours, expected) < 2e-3
        before = [each.detach().clone() for each in reference.parameters]
        trainer.step(z)
        norms.append(reference.update(step))
        for ours, expected, old in zip(trainer.weights, reference.parameters, before, strict=True):
            assert (ours.cpu() - expected).norm() <= 5e-3 * (expected - old).norm() + 1e-5
        most_dead = max(most_dead, int(reference.dead.sum()) if topk else 0)
    assert max(norms) > 1
    assert not topk or most_dead > 0


@pytest.mark.parametrize("back_end", BACK_ENDS[:-1])
def test_bfloat16_gradients_are_close(back_end):
    x = activations()
    trainer = make_trainer(x, back_end, torch.bfloat16, arch="relu", l1=0.1)
    trainer.prepare()
    trainer.backward(trainer.whiten(x[-512:].to(trainer.kernels.device)))
    for ours, expected in zip(gradients(trainer), Reference(trainer).backward(x[-512:], 0), strict=True):
        assert relative(ours, expected) < 0.1


def test_listing_latents_early_changes_no_update():
    """A GPU lists the latents that may die over many steps at once."""
    x = activations()
    each_step, ahead = (
        make_trainer(x, "portable", change=lambda r: replace(r, dead_after=256), k=2) for _ in range(2)
    )
    ahead.objective.prepare(ahead.idle, STEPS_AHEAD * 64, ahead.world)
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
    trainer.objective._revival.candidates = torch.arange(3000, device="meta")
    trainer.objective._revival.total = 3000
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


@pytest.mark.parametrize(
    "options", [pytest.param(each, marks=needs_cuda) for each in ({"k": 2}, {"arch": "relu", "l0": 8})]
)
def test_captured_steps_match_launched_ones_and_never_wait(options):
    x = activations()
    captured, launched = (
        make_trainer(x, TRITON, change=lambda r: replace(r, dead_after=256), **options) for _ in range(2)
    )
    launched._replay = None
    for step, batch in enumerate(x.cuda().split(64)[:20]):
        captured.step(captured.whiten(batch))
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        try:
            launched.step(launched.whiten(batch))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert captured._replay._captured
    assert relative(captured.weights.decoder, launched.weights.decoder.cpu()) < 1e-3
