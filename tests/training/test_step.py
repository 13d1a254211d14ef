"""The fast step against dense autograd, written straight from the definitions."""

import itertools
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from helpers import (
    CPU,
    ON_GPUS,
    TRITON,
    activations,
    make_trainer,
    needs_cuda,
    transcoder_rows,
    triton_marks,
)
from reference import Reference

from isotrope import Architecture
from isotrope.devices import uses_onednn
from isotrope.kernels import PortableKernels, update
from isotrope.kernels.cpu import backend
from isotrope.training.kernel_trial import _for_trial
from isotrope.training.trainer import STEPS_AHEAD, Trainer

BACK_ENDS = [
    "numba",
    "portable",
    "numba dense",
    *ON_GPUS,
    pytest.param("portable cuda dense", marks=needs_cuda),
]


ARCHITECTURES = {
    "topk": {"k": 2},
    "relu": {"arch": "relu", "l1": 0.1},
    "batchtopk": {"arch": "batchtopk", "k": 2},
    "matryoshka": {"arch": "matryoshka", "k": 2},
    "jumprelu": {"arch": "jumprelu", "l0": 4},
    "gated": {"arch": "gated", "l1": 0.1},
}
SPACES = {
    "pca": {},
    "none": {"whitening": "none"},
    "gentle": {"whitening": "gentle"},
    "zca": {"whitening": "zca", "strength": 0.7, "denoise": 0.3, "loss_whitening": 0.5},
    "transcoder": {"inputs": 24, "loss_whitening": 1},
    "skip": {"inputs": 24, "skip": True, "whitening": "none"},
}


def gradients(trainer):
    found, weights, materialise = trainer.gradients, trainer.weights, trainer.kernels.backend.materialise
    return (
        materialise(found.encoder, weights.encoder),
        materialise(found.decoder, weights.decoder),
        *found.small.values(),
    )


def relative(a, b):
    return float((a.cpu() - b.detach()).norm() / b.detach().norm().clamp_min(1e-12))


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_gradients_and_updates_match_autograd(back_end, space, arch):
    check_steps(back_end, 64, 8, **SPACES[space], **ARCHITECTURES[arch])


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("space", ["pca", "none"])
@pytest.mark.parametrize("arch", ["topk", "relu", "jumprelu"])
def test_the_papers_recipe_matches_autograd(back_end, space, arch):
    check_steps(back_end, 64, 8, recipe="paper", **SPACES[space], **ARCHITECTURES[arch])


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_downstream_loss_takes_half_the_place_of_the_reconstruction_loss(back_end, arch):
    x = activations()
    trainer, batch = make_trainer(x, back_end, **ARCHITECTURES[arch]), x[-64:]
    whitener = trainer.space.whitener
    expected = Reference(trainer, lambda output: output.sin().sum(1).mean()).backward(batch, 0)

    def downstream(error):
        inverse = whitener.inverse.to(error)
        return (batch.to(error) + error @ inverse.T).cos() @ inverse / len(error)

    trainer.prepare()
    for backward in trainer.backward_by_autograd, trainer.backward_by_hand:
        backward(trainer.whiten(batch.to(trainer.device)), downstream)
        assert max(map(relative, gradients(trainer), expected)) < 2e-3


@pytest.mark.skipif(not uses_onednn(CPU), reason="the shortlist needs an x86 processor")
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_hand_written_gradients_match_the_loss_where_the_int8_shortlist_runs(arch, monkeypatch):
    real, screened = backend.estimates, []
    monkeypatch.setattr(backend, "estimates", lambda *given: screened.append(1) or real(*given))
    x = activations(8192, d=256)
    options = {"arch": arch, "l0": 8, "width": 2048, "batch_size": 512, "tokens": "1M", "lr": 1e-3}
    trainer = make_trainer(x, change=lambda recipe: replace(recipe, dead_after=1024), **options)
    for batch in x.split(512)[:3]:
        trainer.step(trainer.whiten(batch))
    trainer.prepare()
    screened.clear()
    z = trainer.whiten(x[-1024:])
    # Without tokens whose last winner rounding decides.
    last, next_one = trainer.batch(z).pre_activations.topk(9).values[:, -2:].T
    trainer.backward_by_hand(z := z[last - next_one > 1e-4][:512])
    assert screened
    by_hand = [each.clone() for each in gradients(trainer)]
    # The dense definition, which no kernel of ours has a part in.
    if arch == "topk":
        monkeypatch.setattr(type(trainer.architecture), "encode", Architecture.encode)
    screened.clear()
    trainer.backward_by_autograd(z)
    assert not screened
    assert max(map(relative, by_hand, gradients(trainer))) < 5e-3


@pytest.mark.parametrize(
    ("back_end", "options"),
    [
        pytest.param(TRITON, {"k": 2}, marks=triton_marks),
        pytest.param(TRITON, {"arch": "relu", "l1": 0.1, "recipe": "paper"}, marks=triton_marks),
        pytest.param(TRITON, {"arch": "matryoshka", "k": 2, "whitening": "zca"}, marks=triton_marks),
        pytest.param(TRITON, {"arch": "gated", "l1": 0.1}, marks=triton_marks),
        pytest.param(f"{TRITON} dense", {"k": 2, "whitening": "none"}, marks=triton_marks),
    ],
)
def test_triton_matches_autograd(back_end, options):
    """Small, because the interpreter is slow."""
    check_steps(back_end, 6, 1, width=19, **options)


def check_steps(back_end, size, steps, **options):
    x, topk = transcoder_rows(d_out=18) if "inputs" in options else activations(), "k" in options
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
        z = trainer.whiten(batch.to(trainer.device))
        if step == 8 and trainer.coupling:
            # Ahead of the step, whose own then changes nothing, so that both take gradients at one place.
            trainer.coupling.before_step(step)
            reference.couple()
        wanted, state = reference.backward(batch, step), deepcopy(dict(trainer.architecture.named_buffers()))
        trainer.prepare()
        for backward in trainer.backward_by_autograd, trainer.backward_by_hand:
            backward(z)
            for ours, expected in zip(gradients(trainer), wanted, strict=True):
                assert relative(ours, expected) < 2e-3
        for name, value in state.items():
            trainer.architecture.get_buffer(name).copy_(value)
        before = [each.detach().clone() for each in reference.parameters]
        trainer.step(z)
        norms.append(reference.update(step))
        for ours, expected, old in zip(
            trainer.weights.named().values(), reference.parameters, before, strict=True
        ):
            assert (ours.cpu() - expected).norm() <= 5e-3 * (expected - old).norm() + 1e-5
        most_dead = max(most_dead, int(reference.dead.sum()) if topk else 0)
    assert max(norms) > 1
    assert not topk or most_dead > 0


@pytest.mark.parametrize("back_end", BACK_ENDS[:4])
def test_bfloat16_gradients_are_close(back_end):
    x = activations()
    trainer = make_trainer(x, back_end, torch.bfloat16, arch="relu", l1=0.1)
    trainer.prepare()
    trainer.backward_by_hand(trainer.whiten(x[-512:].to(trainer.device)))
    for ours, expected in zip(gradients(trainer), Reference(trainer).backward(x[-512:], 0), strict=True):
        assert relative(ours, expected) < 0.1


@pytest.mark.parametrize("back_end", ["numba", "numba dense"])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_int16_gradients_are_close(back_end, arch):
    x = activations()
    trainer = make_trainer(
        x, back_end, torch.int16, lambda each: replace(each, dead_after=64), **ARCHITECTURES[arch]
    )
    trainer.prepare()
    trainer.backward_by_hand(trainer.whiten(x[-64:]))
    for ours, expected in zip(gradients(trainer), Reference(trainer).backward(x[-64:], 0), strict=True):
        # One entry that rounds into JumpReLU's band moves its thresholds' gradient by more.
        assert relative(ours, expected) < (0.1 if arch == "jumprelu" else 0.02)


def test_listing_latents_early_changes_no_update():
    """A GPU lists the latents that may die over many steps at once."""
    x = activations()
    each_step, ahead = (
        make_trainer(x, "portable", change=lambda r: replace(r, dead_after=256), k=2) for _ in range(2)
    )
    ahead.dead.list_candidates(STEPS_AHEAD * 64)
    ahead._prepared_until = STEPS_AHEAD
    for batch in x.split(64)[:12]:
        each_step.step(each_step.whiten(batch))
        ahead.step(ahead.whiten(batch))
    assert (ahead.dead.tokens_since_fired >= 256).any()
    torch.testing.assert_close(ahead.weights.encoder, each_step.weights.encoder, atol=1e-4, rtol=0)


@pytest.mark.parametrize("density", [0, 1])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_portable_step_never_reads_from_the_device(arch, density):
    """Meta tensors hold no data, so any read raises."""
    real = make_trainer(activations(), width=4000, **ARCHITECTURES[arch])
    trainer = Trainer(real.recipe, real.space, PortableKernels(torch.device("meta"), torch.bfloat16))
    if real.recipe.aux_weight:
        trainer.dead.candidates, trainer.dead.all_candidates = torch.arange(3000, device="meta"), 3000
    trainer._prepared_until, trainer._by_hand = STEPS_AHEAD, trainer.kernels.at_density(density)
    trainer.kernels.room.fit(1000)
    trainer.step(trainer.whiten(torch.empty(64, 24, device="meta")))
    assert trainer.steps_done == 1


@pytest.mark.parametrize("arch", ["relu", "jumprelu", "gated"])
def test_padding_changes_no_bit_and_a_full_code_keeps_its_strongest(arch):
    x = activations()
    padded, exact = (make_trainer(x, "portable", **ARCHITECTURES[arch]) for _ in range(2))
    for batch in x.split(64)[:5]:
        exact.kernels.room.entries = None
        for trainer in padded, exact:
            trainer.step(trainer.whiten(batch))
    assert torch.equal(padded.weights.encoder, exact.weights.encoder)
    batch, room = padded.batch(padded.whiten(x[:64])), padded.kernels.room
    room.entries = 10
    code = batch.kernels.positive(batch.x, batch.encoder, batch.b_enc)
    torch.testing.assert_close(code.values.sort().values, batch.pre_activations.flatten().sort().values[-10:])
    room.read()
    assert room.entries > 10


@pytest.mark.parametrize("device", ["", pytest.param("cuda", marks=needs_cuda)])
def test_the_compiled_update_matches_autograd_and_repeats(device, monkeypatch):
    monkeypatch.setattr(update, "COMPILED_FROM", 0)
    check_steps(f"portable {device}", 64, 3, k=2)
    x = activations().to(device or "cpu")
    twins = [
        make_trainer(x.cpu(), f"portable {device}", change=lambda r: replace(r, dead_after=128), k=2)
        for _ in range(2)
    ]
    for trainer, batch in itertools.product(twins, x.split(64)[:5]):
        trainer.step(trainer.whiten(batch))
    assert torch.equal(twins[0].weights.decoder, twins[1].weights.decoder)
    assert not update._failures


def test_without_a_compiler_the_update_runs_as_it_stands(monkeypatch, capsys):
    def failing(*_, **__):
        raise torch._dynamo.exc.TorchDynamoException("no compiler")

    monkeypatch.setattr(update, "COMPILED_FROM", 0)
    monkeypatch.setattr(update, "_failures", [])
    monkeypatch.setattr(torch._dynamo, "maybe_mark_dynamic", lambda *_: None)
    monkeypatch.setattr(torch, "compile", failing)
    monkeypatch.setattr(update, "measure", update._fused(update.measure.__wrapped__))
    check_steps("portable", 64, 2, k=2)
    assert capsys.readouterr().err.count("no compiler") == 1


@pytest.mark.parametrize("back_end", ["portable", "numba"])
def test_the_bfloat16_copy_follows_the_weights(back_end):
    x = activations()
    trainer = make_trainer(x, back_end, torch.bfloat16, k=2, lr=0.01, warmup_steps=0)
    backend, encoder = trainer.kernels.backend, trainer.weights.encoder
    for batch in x.split(64)[:3]:
        trainer.step(trainer.whiten(batch))
        assert backend.rounded("weight", encoder, torch.bfloat16) is backend._copies[encoder][1]
        assert torch.equal(backend._copies[encoder][1], encoder.bfloat16())
    encoder.mul_(2)
    assert torch.equal(backend.rounded("weight", encoder, torch.bfloat16), encoder.bfloat16())


@pytest.mark.parametrize("space", [*SPACES.values(), {"recipe": "paper", "whitening": "none"}], ids=str)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_folded_sae_equals_the_trained_one(space, arch):
    rows = transcoder_rows(d_out=18) if "inputs" in space else activations()
    rows[:, 3], rows[:, 4] = 7.0, rows[:, 5] - rows[:, 6]
    trainer = make_trainer(rows, lr=0.01, **space, **ARCHITECTURES[arch])
    for batch in rows.split(64)[:30]:
        trainer.step(trainer.whiten(batch))
    unfolded, folded, rows = trainer.unfolded(), trainer.folded(), rows[-200:]
    x, z = folded.layout.inputs(rows), unfolded.layout.inputs(trainer.whiten(rows))
    latents = unfolded.encode(z)
    # Rounding decides for a ReLU latent that is all but 0.
    differing = (folded.encode(x) > 0) != (latents > 0)
    assert differing.sum() <= (arch == "relu")
    assert (latents[differing] < 1e-4).all()
    assert (folded.encode(x)[differing] < 1e-4).all()
    assert relative(folded(x), trainer.space.whitener.dewhiten(unfolded(z))) < 1e-5
    if arch not in ("batchtopk", "matryoshka"):
        trainer.prepare()
        in_training = (
            trainer.backward_by_hand(trainer.whiten(rows))[0] + trainer.whiten(rows)[:, -folded.d_out :]
        )
        assert relative(folded(x), trainer.space.whitener.dewhiten(in_training)) < 1e-5


@pytest.mark.parametrize("options", [pytest.param(each, marks=needs_cuda) for each in ARCHITECTURES.values()])
def test_captured_steps_match_launched_ones_and_never_wait(options):
    x = activations()
    captured, launched = (
        make_trainer(x, TRITON, change=lambda r: _for_trial(r, 1), **options) for _ in range(2)
    )
    launched._replay = None
    for step, batch in enumerate(x.cuda().split(64)[:60]):
        captured.step(captured.whiten(batch))
        torch.cuda.set_sync_debug_mode("error" if step < launched._prepared_until else "default")
        try:
            launched.step(launched.whiten(batch))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert captured._replay._captured
    assert relative(captured.weights.decoder, launched.weights.decoder.cpu()) == 0
