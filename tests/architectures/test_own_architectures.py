"""Architectures, losses, callbacks and metrics from outside the package."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from helpers import SMALL, activations, make_kernels, make_trainer, stop_at, transcoder_rows, weights
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import isotrope
from isotrope import InputError, SparseCode
from isotrope.architectures import ARCHITECTURES, TopK
from isotrope.cli import main
from isotrope.evaluation.metrics import TOKEN_METRICS
from isotrope.kernels import autograd

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/custom_architecture.py"


@pytest.fixture(autouse=True)
def private_registries():
    before = dict(ARCHITECTURES), dict(TOKEN_METRICS)
    yield
    for registry, content in zip((ARCHITECTURES, TOKEN_METRICS), before, strict=True):
        registry.clear()
        registry.update(content)


class Mixing(isotrope.Architecture):
    """A parameter that is no vector, a buffer, an option, and random numbers."""

    name, options, defaults = "mixing", {"rank": 2}, {"lr": 0.004}

    def __init__(self, recipe):
        super().__init__(recipe)
        self.mix = nn.Parameter(0.01 * torch.randn(2, recipe.arch_options["rank"], recipe.width))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def activation(self, pre):
        pre = nn.functional.dropout(pre + pre @ self.mix[0].T @ self.mix[1], 0.01, self.training)
        return pre.relu() * (pre >= pre.topk(self.k).values[..., -1:])

    def after_step(self, step, l0):
        self.steps += 1


def test_the_example_trains_and_scores_what_we_lack(tmp_path, monkeypatch, capsys):
    assert len(EXAMPLE.read_text().splitlines()) <= 60
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    shown = capsys.readouterr().out
    topk, signed = map(float, re.search(r"negative_share +(\S+) \[.*?\] +(\S+)", shown).groups())
    assert topk == 0 < signed
    assert float(re.search(r"Explained variance +\S+ \[.*?\] +(\S+)", shown)[1]) > 0.6


def test_the_page_on_extending_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL):
        exec(code, names)
    assert names["scores"]["largest_latent"] > 0


def test_a_plugin_gets_every_command(tmp_path, source, task_file):
    def run(*arguments):
        assert main([*map(str, arguments), "--plugin", str(EXAMPLE)]) == 0

    data, sae = ["--data", source["data"], "--context", 32, "--quiet"], tmp_path / "sae"
    run(
        "train",
        "--model",
        source["model"],
        "--layer",
        1,
        *data,
        "--arch",
        "abstopk",
        "--k",
        4,
        "--tokens",
        "10k",
        "--batch-size",
        256,
        "--closing-tokens",
        512,
        "--out",
        sae,
    )
    run("eval", sae, *data, "--tasks", task_file, "--tokens", "2k", "--json", tmp_path / "a.json")
    run("browse", sae, *data, "--tokens", "2k", "--out", tmp_path / "pages")
    (tmp_path / "a.toml").write_text(
        """source = { synthetic = true, dimensions = 16, features = 48, active = 2 }
        train = { k = 3, width = 64, batch_size = 256, tokens = "4k", seed = [0, 1, 2] }
        compare = { arch = ["topk", "abstopk"] }
        eval = { tokens = "8k", metrics = ["core", "negative_share"] }"""
    )
    run("study", tmp_path / "a.toml", "--out", tmp_path / "study", "--quiet")
    (scores,) = json.loads((tmp_path / "a.json").read_text())["results"]
    assert (scores["metrics"]["l0"]["value"], scores["about"]["architecture"]) == (4, "abstopk")
    assert "tpp_threshold_20_total_metric_corrected" in scores["metrics"]
    assert (tmp_path / "pages/index.html").exists()
    assert "raises negative\\_share" in (tmp_path / "study/report.md").read_text()


def test_it_resumes_exactly_saves_whole_and_loads_without_running_code(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    isotrope.register(Mixing)
    options = SMALL | {"activations": activations(), "arch": "mixing", "arch_options": {"rank": 3}}
    whole = isotrope.train(**options, out=tmp_path / "whole")
    stop_at(monkeypatch, 30, interrupt)
    with pytest.raises(KeyboardInterrupt):
        isotrope.train(**options, out=tmp_path / "cut")
    with pytest.raises(InputError, match="different job"):
        isotrope.train(**options | {"arch_options": {}}, out=tmp_path / "cut")
    assert weights(isotrope.train(**options, out=tmp_path / "cut")) == weights(whole)
    assert whole.scores["explained_variance"] > 0.7

    sae, x = whole.sae, activations(50)
    assert (sae.activation.mix.shape, int(sae.activation.steps), sae.activation.recipe.lr) == (
        (2, 3, 96),
        100,
        0.004,
    )
    assert torch.equal(isotrope.load(sae.save(tmp_path / "copy"))(x), sae(x))
    tuned = isotrope.train(activations=activations(), init=whole, lr=1e-12, out=tmp_path / "tuned", **SMALL)
    torch.testing.assert_close(tuned.sae(x), sae(x), atol=1e-3, rtol=1e-3)
    with pytest.raises(InputError, match="cannot hold"):
        sae.save(tmp_path / "peer", format="sparsify")
    del ARCHITECTURES["mixing"]
    with pytest.raises(InputError, match=r"unknown architecture 'mixing'.*--plugin"):
        isotrope.load(whole)


@pytest.mark.parametrize(
    "options", [{}, {"whitening": "none"}, {"whitening": "zca", "inputs": 24, "skip": True}]
)
def test_whitening_folds_in(tmp_path, options):
    isotrope.register(Mixing)
    rows = transcoder_rows(d_out=18) if "inputs" in options else activations()
    trainer = make_trainer(rows, arch="mixing", **options)
    for batch in rows.split(64)[:10]:
        trainer.step(trainer.whiten(batch))
    sae, layout = isotrope.load(trainer.folded().save(tmp_path)), trainer.space.layout
    expected = trainer.space.whitener.dewhiten(trainer.unfolded()(layout.inputs(trainer.whiten(rows[:99]))))
    torch.testing.assert_close(sae(layout.inputs(rows[:99])), expected, atol=1e-3, rtol=1e-3)


def test_an_activation_sees_only_matrices_and_may_log_tensors(tmp_path):
    @isotrope.register
    class ByColumn(Mixing):
        name = "by-column"

        def activation(self, pre):
            return torch.zeros_like(pre).scatter(1, *reversed(pre.topk(self.k, dim=1)))

        def log(self):
            return {"mix": self.mix.norm()}

    x = activations()
    sae = isotrope.train(activations=x, arch="by-column", out=tmp_path, **SMALL).sae
    torch.testing.assert_close(sae.encode(x[:40].view(2, 20, -1)).flatten(0, 1), sae.encode(x[:40]))
    assert json.loads((tmp_path / "log.jsonl").read_text().splitlines()[0])["mix"] > 0


def test_a_subclass_inherits_no_shortcut_that_it_has_outdated():
    class Renamed(TopK):
        defaults = {"lr": 0.1}

    class FurtherLoss(TopK):
        def loss(self, batch, latents, x_hat):
            return super().loss(batch, latents, x_hat) + 1

    class Squared(TopK):
        def activation(self, pre):
            return super().activation(pre) ** 2

    assert Renamed.gradients is TopK.gradients
    assert (FurtherLoss.gradients, FurtherLoss.encode, FurtherLoss.saved) == (None, TopK.encode, TopK.saved)
    assert (Squared.encode, Squared.saved) == (isotrope.Architecture.encode, isotrope.Architecture.saved)


@pytest.mark.parametrize(
    ("attributes", "options", "message"),
    [
        ({"name": "topk"}, {}, "isotrope's own"),
        ({"name": "No name"}, {}, "needs a `name`"),
        ({"defaults": {"learning_rate": 1}}, {}, "no option of a recipe"),
        ({}, {"arch_options": {"rnak": 1}}, "no option 'rnak'; it has rank"),
        ({}, {"arch_options": {"rank": "two"}}, "takes a number"),
        ({"activation": lambda _, pre: pre.topk(4).values}, {}, "its input's shape"),
        ({}, {"l1": 0.1}, "needs --arch"),
        ({"loss": lambda _, batch, latents, x_hat: x_hat}, {}, "must be one number"),
    ],
)
def test_mistakes_are_named(tmp_path, attributes, options, message):
    with pytest.raises(InputError, match=message):
        isotrope.register(type("Mine", (Mixing,), {"name": "mine"} | attributes))
        isotrope.train(activations=activations(), arch="mine", out=tmp_path, **SMALL | options)


@pytest.mark.parametrize("back_end", ["numba", "portable"])
@given(tokens=st.integers(1, 40), width=st.integers(1, 70), share=st.floats(0, 1), seed=st.integers(0, 99))
def test_sparse_building_blocks_match_dense_ones(back_end, tokens, width, share, seed):
    generator, kernels = torch.Generator().manual_seed(seed), make_kernels(back_end)
    shapes = (tokens, 9), (width, 9), (width,), (width, 5)
    x, encoder, bias, decoder = leaves = [
        torch.randn(each, generator=generator).requires_grad_() for each in shapes
    ]
    dense = (x @ encoder.T + bias) * (torch.rand(tokens, width, generator=generator) < share)
    code = autograd.tracked(kernels, SparseCode.from_dense(dense.detach()), x, encoder, bias)
    outputs = autograd.decode(kernels, code.with_values(code.values.tanh()), decoder), dense.tanh() @ decoder
    found, expected = ([output, *torch.autograd.grad(output.sin().sum(), leaves)] for output in outputs)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-3)


def test_a_callback_sees_the_sae_and_adds_to_the_log(tmp_path):
    x, seen = activations(), []

    def error(line):
        seen.append(line.figures["step"])
        return {"error": (line.sae()(x[:99]) - x[:99]).square().mean()}

    result = isotrope.train(activations=x, callbacks=[error], out=tmp_path / "a", **SMALL)
    log = [json.loads(line) for line in (result.folder / "log.jsonl").read_text().splitlines()]
    assert seen == [line["step"] for line in log] == list(range(1, 101))
    assert log[-1]["error"] == pytest.approx(float((result.sae(x[:99]) - x[:99]).square().mean()), rel=1e-4)
    assert weights(result) == weights(isotrope.train(activations=x, out=tmp_path / "b", **SMALL))
