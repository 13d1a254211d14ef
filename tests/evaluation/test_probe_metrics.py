"""The pooled, sparse metrics against padded, dense versions that encode and decode every token."""

import numpy as np
import pytest
import torch
from helpers import CPU
from sklearn.linear_model import LogisticRegression

import isotrope
from isotrope.evaluation import residual_probes
from isotrope.evaluation.cache_room import CacheRoom
from isotrope.evaluation.context import EvalContext
from isotrope.evaluation.scr import scr
from isotrope.evaluation.sparse_probing import sparse_probing
from isotrope.evaluation.target import target_of
from isotrope.evaluation.task_files import read_task
from isotrope.evaluation.tasks import Problem
from isotrope.evaluation.tpp import tpp
from isotrope.text.held_out import TrainedOn


class Dense:
    def __init__(self, sae, task_file, cache):
        config = isotrope.EvalConfig(precision="float32", probe_seeds=1, context=32, cache=cache, quiet=True)
        target = target_of(sae, "sae", config)
        self.sae, self.context = (
            sae,
            EvalContext(target.hooked(CPU), target, config, None, TrainedOn([]), CacheRoom(cache, 1)),
        )
        self.task = read_task(task_file, "task", 2500, 32, seed=0)
        self.prepared, (self.latents,) = self.context.pooled(self.task, [sae])
        ids = [[0, *each[:31]] for each in self.context.hooked.files.tokenizer(self.task.texts)["input_ids"]]
        tokens = torch.tensor([each + [0] * (32 - len(each)) for each in ids])
        self.mask = (tokens != 0)[..., None]
        self.x = self.context.hooked.read(tokens) * self.mask
        self.f = (sae.encode(self.x) * self.mask).sum(1).numpy() / self.mask.sum(1).numpy()

    def pooled(self, sae):
        return self.context.pooled(self.task, [sae])[1][0]

    def difference(self, problem):
        return self.f[problem.positives].mean(0) - self.f[problem.negatives].mean(0)

    def accuracy(self, probe, test, ablated=(), corrected=False):
        x, mask = self.x[test.texts], self.mask[test.texts]
        f = self.sae.encode(x)
        error = x - self.sae.decode(f)
        f[..., list(ablated)] = 0
        x = (self.sae.decode(f) + error) * (mask if corrected else 1)
        return ((((x.sum(1) / mask.sum(1)).numpy() @ probe.weight + probe.bias) > 0) == test.labels).mean()

    def top(self, probed, size, signed, corrected=False):
        difference, alignment = self.difference(probed.train), self.sae.W_dec.numpy() @ probed.probe.weight
        scores = difference.clip(0) * alignment if signed else np.abs(difference * alignment)
        top = torch.tensor(scores).topk(min(size, int(np.count_nonzero(scores)))).indices.numpy()
        return top[scores[top] > 0] if corrected else top


@pytest.fixture(scope="module")
def dense(trained, task_file, tmp_path_factory):
    return Dense(trained.sae, task_file, tmp_path_factory.mktemp("cache"))


@pytest.mark.parametrize("k", [1, 5])
def test_sparse_probing(dense, k):
    norms, accuracies = dense.sae.W_dec.norm(dim=1).numpy(), []
    for train, test in dense.prepared.classes[0]:
        top = np.argsort(-np.abs(dense.difference(train) * norms))[:k]
        f = (dense.f * norms)[:, top]
        accuracies.append(
            LogisticRegression().fit(f[train.texts], train.labels).score(f[test.texts], test.labels)
        )
    ((_, found),) = sparse_probing(dense.prepared, dense.latents)
    assert found[f"sae_top_{k}_test_accuracy"][0] == pytest.approx(np.mean(accuracies), abs=1e-3)


def test_only_the_training_scale_depends_on_how_latents_are_scaled(dense):
    a, b = dense.latents, dense.pooled(dense.sae)
    factors = np.random.default_rng(0).lognormal(0, 2, len(a.decoder)).astype(np.float32)
    b = type(b)(
        b.pooled.multiply(factors).tocsr(),
        b.decoder / factors[:, None],
        b.at_zero * factors,
        b.training_scale,
    )
    first, second = (next(sparse_probing(dense.prepared, each))[1] for each in (a, b))
    changed = [key for key in first if abs(first[key][0] - second[key][0]) > 1e-6]
    assert changed and all("training_scale" in key for key in changed)


@pytest.mark.parametrize("size", [2, 20, 500])
@pytest.mark.parametrize("variant", ["", "_corrected"])
def test_tpp(dense, size, variant):
    row = dense.prepared.class_probes[0]
    drops = np.array(
        [
            [
                dense.accuracy(p, test) - dense.accuracy(p, test, dense.top(c, size, True, variant), variant)
                for _, test, p in row
            ]
            for c in row
        ]
    )
    expected = np.mean(drops.diagonal() - (drops.sum(1) - drops.diagonal()) / 2)
    ((_, found),) = tpp(dense.prepared, dense.latents)
    assert found[f"tpp_threshold_{size}_total_metric{variant}"][0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("size", [2, 20])
@pytest.mark.parametrize("variant", ["", "_corrected"])
def test_scr(dense, size, variant):
    attribute, label, biased = dense.prepared.pair_probes[0][0]
    directions = []
    for source, target in (attribute, label), (label, attribute):
        base, oracle = (dense.accuracy(each.probe, target.test) for each in (biased, target))
        after = dense.accuracy(biased.probe, target.test, dense.top(source, size, False), variant)
        directions.append((base, (after - base) / (oracle - base)))
    _, found = next(scr(dense.prepared, dense.latents))
    assert found[f"scr_metric_threshold_{size}{variant}"][0] == pytest.approx(min(directions)[1], abs=1e-3)


def test_probe_training_matches_torch():
    rows, labels = torch.randn(70, 9), torch.rand(70) > 0.5
    rows[:, -1] = 1
    order = np.stack([np.random.default_rng(epoch).permutation(70) for epoch in range(20)])
    history, w = np.empty((20, 9), np.float32), torch.full((9,), 0.05, requires_grad=True)
    residual_probes._train(rows.numpy(), order, labels.numpy()[order], 70, w.detach().numpy().copy(), history)
    optimiser = torch.optim.AdamW([w], lr=1e-3)
    for batch in (batch for epoch in torch.from_numpy(order) for batch in epoch.split(16)):
        optimiser.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(rows[batch] @ w, labels[batch].float())
        (loss + 1e-3 * w[:-1].abs().sum()).backward()
        optimiser.step()
    np.testing.assert_allclose(history[-1], w.detach(), atol=1e-5)


def test_probes_learn():
    x = np.random.default_rng(0).normal(size=(2000, 4)) + np.repeat([2, -2], 1000)[:, None]
    problem = Problem(np.arange(1000), np.arange(1000, 2000))
    (probe,) = residual_probes.train_probes(x, [(problem, problem)], np.random.default_rng(0))
    assert ((x @ probe.weight + probe.bias > 0) == problem.labels).mean() > 0.99
