import json
import os
import signal

import numpy as np
import pytest
import torch
from helpers import SMALL, activations, contents, stop_at, weights
from safetensors.torch import save_file

import isotrope
from isotrope import InputError
from isotrope.activations import batches
from isotrope.activations.hooked_model import HookedModel
from isotrope.cli import main
from isotrope.config import RecipeOptions, flag
from isotrope.kernels import PortableKernels
from isotrope.training.trainer import Trainer


def test_from_a_model(trained):
    assert trained.scores["explained_variance"] > 0.6
    assert trained.scores["l0"] == pytest.approx(8, abs=0.1)
    assert trained.scores["ce_loss_score"] > 0
    assert trained.tokens["read"]["special"] > 0
    last = json.loads((trained.folder / "log.jsonl").read_text().splitlines()[-1])
    assert last["explained_variance"] == pytest.approx(trained.scores["explained_variance"], abs=0.05)
    assert isotrope.load(trained).metadata["hook_name"] == "blocks.1.hook_resid_post"


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_other_families_at_a_named_module(tmp_path, source, tiny_models, family):
    options = source | {"model": tiny_models[family], "layer": "blocks.1.hook_mlp_out"}
    assert isotrope.train(**options | SMALL, out=tmp_path).scores["explained_variance"] > 0.5


def test_every_form_of_arrays(tmp_path):
    x = activations()
    np.save(tmp_path / "x.npy", np.asfortranarray(x.numpy()))
    save_file({"any": x}, tmp_path / "x.safetensors")
    forms = [x, x.numpy(), x.view(5, 1200, 24), tmp_path / "x.npy", str(tmp_path / "*.safetensors")]
    results = [
        isotrope.train(activations=form, out=tmp_path / str(i), **SMALL) for i, form in enumerate(forms)
    ]
    assert len(set(map(weights, results))) == 1
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 100, shuffle=True)
    for i, form in enumerate([x.split(100), loader, iter(activations(15_000).split(99))]):
        assert (
            isotrope.train(activations=form, out=tmp_path / f"i{i}", **SMALL).scores["explained_variance"]
            > 0.8
        )


def test_an_iterator_that_ends_early_still_gives_its_sae(tmp_path):
    result = isotrope.train(activations=iter(activations().split(100)), out=tmp_path, **SMALL)
    assert 4000 < result.tokens["trained_on"] < 6000


@pytest.mark.parametrize("whitening", ["pca", "none"])
def test_units_do_not_matter(tmp_path, whitening):
    x = activations()
    a, b = (
        isotrope.train(activations=x * 2.0**e, whitening=whitening, out=tmp_path / str(e), **SMALL)
        for e in (-20, 20)
    )
    assert a.scores["explained_variance"] == pytest.approx(b.scores["explained_variance"], abs=0.005)


def test_high_norm_rows_are_left_out_and_counted(tmp_path):
    x = activations()
    x[::100] *= 100
    result = isotrope.train(activations=x, out=tmp_path / "a", **SMALL)
    assert result.tokens["read"]["high_norm"] > 50
    assert (
        isotrope.train(activations=x, max_norm_ratio="inf", out=tmp_path / "b", **SMALL).tokens["read"][
            "high_norm"
        ]
        == 0
    )


@pytest.mark.parametrize("whitening", ["pca", "none"])
@pytest.mark.parametrize("arch", ["relu", "batchtopk", "matryoshka", "jumprelu", "gated"])
def test_l0_meets_its_target(tmp_path, whitening, arch):
    options = SMALL | {"tokens": "80k", "arch": arch, "whitening": whitening}
    variants = [{"l0": l0, "out": tmp_path / str(l0)} for l0 in (4, 8)]
    results = isotrope.train_many(variants, activations=activations(60_000), **options)
    assert [each.scores["l0"] for each in results] == pytest.approx([4, 8], rel=0.1)
    assert min(each.scores["explained_variance"] for each in results) > 0.6
    assert results[0].sae.architecture == arch


def test_every_option_changes_the_result(tmp_path):
    changes = [{}, {"arch": "relu"}, {"arch": "relu", "l1": 0.1}, {"arch": "relu", "l1": 0.2}]
    single = {"width": 64, "k": 3, "l0": 4, "whitening": "none", "whitener_tokens": 512, "recipe": "paper"}
    single |= {"lr": 1e-3, "batch_size": 64, "tokens": 6400, "seed": 1, "data_seed": 1}
    single |= {"held_out_tokens": 100, "strength": 0.5, "denoise": 0.5, "loss_whitening": 0.5}
    changes += [
        {"whitening": "zca"},
        {"whitening": "pca"},
        {"arch": "matryoshka"},
        {"arch": "matryoshka", "prefixes": 48},
    ]
    changes += [{"arch": "batchtopk"}, {"transcode": True}, {"transcode": True, "skip": True}]
    changes += ({name: value} for name, value in single.items())
    variants = [change | {"out": tmp_path / str(i)} for i, change in enumerate(changes)]
    assert len(set(map(weights, isotrope.train_many(variants, activations=activations(), **SMALL)))) == len(
        changes
    )


@pytest.fixture
def tokens_read(monkeypatch):
    real, counts = HookedModel.read_rows, []
    monkeypatch.setattr(
        HookedModel, "read_rows", lambda hooked, tokens: counts.append(tokens.numel()) or real(hooked, tokens)
    )
    return counts


def test_saes_share_one_pass_and_match_lone_runs(tmp_path, source, tokens_read):
    alone = isotrope.train(**source | SMALL, arch="relu", out=tmp_path / "alone")
    one = sum(tokens_read)
    variants = [{"whitening": "none", "out": tmp_path / "a"}, {"arch": "relu", "out": tmp_path / "b"}]
    assert weights(isotrope.train_many(variants, **source | SMALL)[1]) == weights(alone)
    assert sum(tokens_read) == 2 * one


@pytest.mark.parametrize(
    ("arch", "number"),
    [
        ("topk", signal.SIGINT),
        ("relu", signal.SIGTERM),
        ("matryoshka", signal.SIGINT),
        ("gated", signal.SIGTERM),
    ],
)
def test_a_signal_saves_and_resuming_is_exact(tmp_path, source, monkeypatch, tokens_read, arch, number):
    monkeypatch.setattr(batches, "WINDOW_ROWS", 8192)
    options = source | SMALL | {"arch": arch, "batch_size": 1024, "tokens": "100k", "whitener_tokens": 2048}
    options["passes"] = 1
    whole = isotrope.train(**options, out=tmp_path / "whole")
    uninterrupted = sum(tokens_read)
    stop_at(monkeypatch, 85, lambda _: os.kill(os.getpid(), number))
    with pytest.raises(KeyboardInterrupt):
        isotrope.train(**options, out=tmp_path / "cut")
    with pytest.raises(InputError, match="unfinished"):
        isotrope.load(tmp_path / "cut")
    tokens_read.clear()
    resumed = isotrope.train(**options, out=tmp_path / "cut")
    assert weights(resumed) == weights(whole)
    assert resumed.tokens == whole.tokens
    assert sum(tokens_read) < 0.6 * uninterrupted
    assert len((resumed.folder / "log.jsonl").read_text().splitlines()) == 97


def test_a_diverging_run_keeps_its_checkpoint_and_spares_the_rest(tmp_path, monkeypatch):
    variants = [{"out": tmp_path / "bad"}, {"out": tmp_path / "good", "k": 3}]
    options = SMALL | {"activations": activations(), "checkpoint_seconds": 1e-9, "tokens": 2560}
    stop_at(monkeypatch, 10, lambda trainer: trainer.weights.decoder.fill_(torch.nan))
    with pytest.raises(InputError, match=r"bad diverged.*checkpoint is kept"):
        isotrope.train_many(variants, **options)
    assert isotrope.load(tmp_path / "good").width == 96
    assert isotrope.train_many(variants, **options)[0].scores["explained_variance"] > 0.5


def test_finished_runs_and_other_files_are_left_alone(tmp_path):
    x, out = activations(), tmp_path / "run"
    first = isotrope.train(activations=x, snapshots="6400", out=out, **SMALL)
    before = contents(out)
    assert isotrope.load(out / "snapshots" / "6400").metadata["training_tokens"] == 6400
    assert isotrope.train(activations=x, snapshots=6400, out=out, **SMALL) == first
    for change, message in ({"k": 3}, "--k was None, now 3"), ({"activations": x + 1}, "other content"):
        with pytest.raises(InputError, match=message):
            isotrope.train(**SMALL | {"activations": x, "snapshots": 6400} | change, out=out)
    with pytest.raises(InputError, match="not empty"):
        isotrope.train(activations=x, out=tmp_path, **SMALL)
    assert contents(tmp_path) == before


def spoilt(value):
    x = activations()
    x[4321, 2] = value
    return x


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": spoilt(torch.nan)}, "NaN or infinite.*row 4,321"),
        ({"activations": spoilt(torch.inf)}, "NaN or infinite"),
        ({"activations": activations(40)}, "too few tokens to fit a whitener"),
        ({"activations": torch.ones(0, 4)}, "too few"),
        ({"activations": torch.ones(500)}, r"must be \[n, d\]"),
        ({"activations": torch.ones(500, 4)}, "constant"),
        ({"activations": torch.zeros(500, 4)}, "nothing but padding"),
        ({"activations": torch.ones(500, 4).long()}, "floating point"),
        ({"activations": iter([]), "tokens": None}, "give tokens"),
        ({"k": 97}, "above the width"),
        ({"k": 999, "width": None}, "above the width"),
        ({"width": "100B"}, "GB of memory"),
        ({"layer": 3}, "--layer has no effect"),
        ({"l1": 0.1}, "needs --arch gated or relu"),
        ({"arch": "jumprelu", "k": 3}, "for jumprelu give --l0"),
        ({"arch": "matryoshka", "prefixes": [8, 97]}, "above the width"),
        ({"prefixes": 8}, "needs --arch matryoshka"),
        ({"bandwidth": 0.1}, "needs --arch jumprelu"),
        ({"arch": "relu", "aux_k": 4}, "--aux-k needs --arch"),
        ({"arch": "topkk"}, "did you mean 'topk'"),
        ({"betas": 0.9}, "--betas: give two numbers"),
        ({"betas": [0.9, 1]}, "--betas"),
        ({"whitening": "none", "denoise": 0.5}, "--denoise has no effect"),
        ({"strength": 1.5}, "--strength"),
        ({"skip": True}, "add --transcode"),
        ({"transcode": True, "activations": activations(d=7)}, "two halves"),
        ({"closing_tokens": "1k"}, "needs a model"),
        ({"closing_loss": "ce"}, "needs --closing-tokens"),
        ({"zipf": 2}, "needs --synthetic"),
        ({"synthetic": True}, "not both"),
        ({"widht": 3}, "did you mean 'width'"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        isotrope.train(**SMALL | {"activations": activations()} | options, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.split(100)])
def test_one_changed_row_is_other_data(tmp_path, form):
    x = activations()
    isotrope.train(activations=form(x), out=tmp_path, **SMALL)
    x[-1, 0] += 1
    with pytest.raises(InputError, match="other content"):
        isotrope.train(activations=form(x), out=tmp_path, **SMALL)


def test_a_run_that_blows_up_without_nan_is_stopped(tmp_path):
    with pytest.raises(InputError, match="diverged"):
        isotrope.train(activations=activations(), lr=100, out=tmp_path, **SMALL)
    assert not (tmp_path / "sae_weights.safetensors").exists()


def test_strength_0_is_no_whitening(tmp_path):
    variants = [{"strength": 0, "out": tmp_path / "a"}, {"whitening": "none", "out": tmp_path / "b"}]
    a, b = (
        each.sae(activations()) for each in isotrope.train_many(variants, activations=activations(), **SMALL)
    )
    torch.testing.assert_close(a, b)


def test_a_record_from_before_an_option_existed_counts_as_its_default(tmp_path):
    first = isotrope.train(activations=activations(), out=tmp_path, **SMALL)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["settings"]["seed"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert isotrope.train(activations=activations(), out=tmp_path, **SMALL) == first
    with pytest.raises(InputError, match="--seed was 0"):
        isotrope.train(activations=activations(), seed=1, out=tmp_path, **SMALL)


def test_each_run_of_many_gets_its_own_kernels(tmp_path, monkeypatch):
    real, used = Trainer.step, set()
    monkeypatch.setattr(
        Trainer, "step", lambda it, *z: used.add((it.recipe.l0, type(it.kernels.backend))) or real(it, *z)
    )
    variants = [{"k": 2, "out": tmp_path / "a"}, {"k": 3, "kernels": "portable", "out": tmp_path / "b"}]
    isotrope.train_many(variants, activations=activations(), **SMALL)
    assert [kind is PortableKernels for _, kind in sorted(used)] == [False, True]


def test_a_missed_l0_is_flagged(tmp_path):
    result = isotrope.train(
        activations=activations(), arch="relu", l0=4, recipe="paper", out=tmp_path, **SMALL
    )
    assert f"L0 missed its target: it is {result.scores['l0']:.1f}, not 4" in str(result)


def test_every_number_of_the_recipe_changes_the_result(tmp_path):
    """From flags, and with nothing left out: an option that is added has to be listed here."""
    numbers = {"lr": 0.001, "bias_lr_factor": 9, "warmup_steps": 0, "decay_steps": 0, "betas": "0.5 0.9"}
    numbers |= {
        "adam_epsilon": 1e-3,
        "max_grad_norm": 0.01,
        "initialisation": "uniform",
        "decoder_norm": "free",
    }
    numbers |= {"dead_after": 256, "aux_weight": 0, "aux_k": 1, "shuffle_tokens": 512, "threshold_steps": 9}
    numbers |= {"encoder_lr_factor": 2, "encoder_coupling": 0.1}
    of_jumprelu = {"bandwidth": 0.5, "penalty_warmup_steps": 9, "steering_rate": 0}
    elsewhere = {"recipe", "tokens", "passes", "batch_size", "closing_tokens", "closing_loss", "closing_lr"}
    assert {*numbers, *of_jumprelu, *elsewhere} == set(RecipeOptions.model_fields)
    np.save(tmp_path / "x.npy", activations().numpy())
    shared = f"train --activations {tmp_path}/x.npy --width 300 --batch-size 128 --tokens 2560"
    shared += " --l0 2 --dead-after 128 --quiet"
    found = set()
    for arch, options in ("batchtopk", numbers), ("jumprelu", of_jumprelu):
        for name, value in {"seed": 0, **options}.items():
            out = tmp_path / f"{arch} {name}"
            assert main([*f"{shared} --arch {arch} {flag(name)} {value} --out".split(), str(out)]) == 0
            found.add((out / "sae_weights.safetensors").read_bytes())
    assert len(found) == len(numbers) + len(of_jumprelu) + 2
