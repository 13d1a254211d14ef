"""Cross-layer transcoders and crosscoders against their losses, written out densely."""

import pytest
import torch
from helpers import ON_GPUS, TRITON, activations, make_trainer, triton_marks
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from isotrope.kernels import SparseCode
from isotrope.layout import Layout
from isotrope.sae.folding import unfold
from isotrope.training.cross_layer import as_matrices

LAYERS, D, WIDTH = 3, 12, 40
ARCHITECTURES = {"topk": {"k": 2}, "batchtopk": {"k": 2}, "jumprelu": {"l0": 3}}
CROSS_LAYER = Layout.of(2 * LAYERS * D, LAYERS * D, LAYERS)


def mlps(rows=6000):
    """Each output depends on the inputs up to its own, and they differ in scale."""
    generator, inputs = (
        torch.Generator().manual_seed(1),
        [activations(rows, D, seed) for seed in range(LAYERS)],
    )
    parts = [(x - 1).relu() @ torch.randn(D, D, generator=generator) for x in inputs]
    return torch.cat([*inputs, *(10**i * sum(parts[: i + 1]) for i in range(LAYERS))], 1)


def cross_layer(arch, back_end="numba", **options):
    options = {"arch": arch, "width": WIDTH, "whitening": "gentle"} | ARCHITECTURES[arch] | options
    return make_trainer(mlps(), back_end, layout=CROSS_LAYER, **options)


def largest(pre, count):
    values, places = pre.relu().topk(count)
    return torch.zeros_like(pre).scatter(-1, places, values)


def plain_loss(trainer, z, p):
    """`p` has the parameters. Activations are [tokens, layer, d], and decoders [from, to, latent, d]."""
    recipe, (x, y) = trainer.recipe, z.view(len(z), 2, LAYERS, D).unbind(1)
    to, source = torch.tril_indices(LAYERS, LAYERS)
    decoders = torch.zeros(LAYERS, LAYERS, WIDTH, D).index_put((source, to), p["decoder"].view(-1, WIDTH, D))
    pre = torch.einsum("tld,lmd->tlm", x, p["encoder"].view(LAYERS, WIDTH, D)) + p["b_enc"].view(LAYERS, -1)
    penalty = 0
    if recipe.arch == "topk":
        f = largest(pre, 2)
    elif recipe.arch == "batchtopk":
        f = largest(pre.flatten(), 2 * LAYERS * len(z)).view_as(pre)
    else:
        threshold = p["log_threshold"].exp().view(LAYERS, -1)
        ramp = -threshold / recipe.bandwidth * (((pre - threshold).abs() < recipe.bandwidth / 2) & (pre > 0))
        f = pre * (pre > threshold) + threshold.detach() * (ramp - ramp.detach())
        mean_l0 = ((pre > threshold) + ramp - ramp.detach()).sum(2).mean()
        penalty = trainer.architecture.penalty.weight.cpu() * mean_l0

    def mse(error):
        return (error.flatten(1).square() @ trainer.squared_error.weights.cpu()).mean()

    error = torch.einsum("tlm,lsmd->tsd", f, decoders) + p["b_dec"].view(LAYERS, D) - y
    silent = trainer.dead.tokens_since_fired.cpu().view(LAYERS, -1) + len(z) >= recipe.dead_after
    dead = largest(pre * (silent & (f == 0).all(0)), recipe.aux_k)
    guess, residual = torch.einsum("tlm,llmd->tld", dead, decoders), -error.detach()
    return mse(error) + penalty + recipe.aux_weight * mse(guess - residual) / mse(residual - residual.mean(0))


@pytest.mark.parametrize(
    "back_end", ["numba", "portable", "numba dense", pytest.param(TRITON, marks=triton_marks), *ON_GPUS]
)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_gradients_match_autograd(back_end, arch):
    size, steps = (8, 2) if back_end == "triton" else (64, 6)
    trainer = cross_layer(arch, back_end, dead_after=size, whitening="pca")
    for batch in mlps().split(size)[-steps:]:
        z = trainer.whiten(batch.to(trainer.device))
        leaves = {name: each.cpu().clone().requires_grad_() for name, each in trainer.weights.named().items()}
        trainer.prepare()
        plain_loss(trainer, z.cpu(), leaves).backward()
        trainer.backward_by_hand(z)
        found, materialise = dict(trainer.gradients.small), trainer.kernels.backend.materialise
        for name in "encoder", "decoder":
            found[name] = materialise(getattr(trainer.gradients, name), getattr(trainer.weights, name))
        for name, leaf in leaves.items():
            assert (found[name].cpu() - leaf.grad).norm() <= 1e-3 * leaf.grad.norm(), name
        trainer.step(z)
    assert arch == "jumprelu" or len(trainer.dead.candidates)


@pytest.mark.parametrize("whitening", ["none", "pca", "gentle"])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_layer_is_learnt_and_folding_changes_nothing(arch, whitening):
    trainer, rows = cross_layer(arch, whitening=whitening, tokens=64 * 180), mlps()
    for batch in rows.split(64)[:90] * 2:
        trainer.step(trainer.whiten(batch))
    folded, space = trainer.folded(), trainer.space
    x, y = rows.chunk(2, 1)
    in_training = trainer.unfolded()(CROSS_LAYER.inputs(trainer.whiten(rows)))
    assert (folded(x) - space.whitener.dewhiten(in_training)).norm(dim=1).quantile(0.99) < 1e-3 * y.std()
    unexplained = (folded(x) - y).square().mean(0).view(LAYERS, D).sum(1) / y.var(0).view(LAYERS, D).sum(1)
    assert unexplained.max() < 0.5
    again = as_matrices(unfold(folded, space.whitener, space.input_whitener))
    torch.testing.assert_close(again.W_dec, trainer.weights.decoder, atol=1e-3, rtol=0)
    torch.testing.assert_close(again.b_dec, trainer.weights.b_dec, atol=1e-3, rtol=0)


def test_a_layer_never_depends_on_later_ones():
    trainer, x = cross_layer("batchtopk"), mlps(50)[:, : LAYERS * D]
    for batch in mlps().split(64)[:20]:
        trainer.step(trainer.whiten(batch))
    sae, changed = trainer.folded(), torch.cat([x[:, :D], x[:, D : 2 * D].roll(1, 0), x[:, 2 * D :]], 1)
    first, second, third = (sae(changed) - sae(x)).abs().chunk(LAYERS, 1)
    assert first.max() < 1e-5 < min(second.max(), third.max())
    torch.testing.assert_close(sae.decode(sae.encode(x, sparse=True)), sae(x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(
        sae.encode(x.view(5, 10, -1), sparse=True).to_dense().flatten(0, 1), sae.encode(x)
    )


@given(
    st.integers(1, 9),
    st.lists(st.integers(1, 7), min_size=1, max_size=4),
    st.floats(0, 1),
    st.integers(0, 99),
)
def test_codes_join_side_by_side_and_part_again(tokens, widths, density, seed):
    values = torch.rand(tokens, sum(widths), generator=torch.Generator().manual_seed(seed))
    dense = values * (values < density)
    code = SparseCode.side_by_side([SparseCode.from_dense(part) for part in dense.split(widths, 1)])
    assert torch.equal(code.to_dense(), dense)
    assert torch.equal(code.part(widths[0], sum(widths)).to_dense(), dense[:, widths[0] :])


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("whitening", ["none", "gentle", "zca"])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_crosscoder_lowers_its_architectures_plain_loss(arch, whitening, shared):
    x = activations(d=D)
    rows = torch.cat([x, 3 * x.roll(1, 1) + 5], 1)
    options = ARCHITECTURES[arch] | {"arch": arch, "whitening": whitening, "dead_after": 64}
    trainer = make_trainer(rows, layout=Layout.of(2 * D, 0, 2, shared), **options)
    for batch in rows.split(64)[:5]:
        trainer.step(z := trainer.whiten(batch))
    trainer.prepare()
    found, weights = [], trainer.weights
    for backward in trainer.backward_by_autograd, trainer.backward_by_hand:
        backward(z)
        pairs = (trainer.gradients.encoder, weights.encoder), (trainer.gradients.decoder, weights.decoder)
        found.append(
            normalize(
                torch.cat([trainer.kernels.backend.materialise(*pair) for pair in pairs]).flatten(), dim=0
            )
        )
    assert (found[0] - found[1]).norm() < 1e-3
    sae, (first, second) = trainer.folded(), trainer.space.whitener.parts
    assert torch.equal(first.matrix, second.matrix) == shared
    torch.testing.assert_close(
        sae(batch), trainer.space.whitener.dewhiten(trainer.unfolded()(z)), atol=1e-3, rtol=0
    )
    assert sae.decoders.shape == (100, 2, D)
