"""Fine-tuning and trackers."""

import json

import pytest
import torch
from helpers import activations, random_sae

import isotrope
from isotrope import InputError

SMALL = {"activations": activations(), "batch_size": 128, "tokens": 6400, "quiet": True}


@pytest.mark.parametrize("kind", ["topk", "relu", "jumprelu"])
@pytest.mark.parametrize("whitening", ["pca", "none"])
def test_fine_tuning_starts_at_the_given_sae_and_improves_it(tmp_path, kind, whitening):
    given, x = random_sae(kind, d=24, centres_input=False), activations()[:100]
    options = SMALL | {
        "init": isotrope.export(given, format="saelens", out=tmp_path / "given"),
        "whitening": whitening,
    }
    still = isotrope.train(**options, lr=1e-12, out=tmp_path / "still")
    assert (repr(still.sae.activation), still.sae.width) == (repr(given.activation), 48)
    torch.testing.assert_close(still.sae(x), given(x), atol=1e-3, rtol=1e-3)
    assert (
        isotrope.train(**options, out=tmp_path / "tuned").scores["explained_variance"]
        > still.scores["explained_variance"]
    )


@pytest.mark.parametrize(
    ("kind", "d", "options", "message"),
    [
        ("jumprelu", 24, {"arch": "gated"}, "has arch jumprelu"),
        ("topk", 16, {}, "takes 16"),
        ("topk", 24, {"width": 64}, "has width 48"),
        ("topk", 24, {"l1": 1}, "needs --arch gated or relu"),
    ],
)
def test_an_sae_that_does_not_fit_is_refused(tmp_path, kind, d, options, message):
    given = isotrope.export(random_sae(kind, d=d), format="saelens", out=tmp_path / "given")
    with pytest.raises(InputError, match=message):
        isotrope.train(**SMALL | options, init=given, out=tmp_path / "out")


def test_trackers_get_the_log(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in "CONFIG", "CACHE", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    out = isotrope.train(**SMALL, log_to=["tensorboard", "wandb"], out=tmp_path / "run").folder
    logged = [json.loads(line)["l0"] for line in (out / "log.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("l0")
    assert [event.value for event in events] == pytest.approx(logged)
    assert b"explained_variance" in next(out.glob("wandb/offline-*/*.wandb")).read_bytes()
