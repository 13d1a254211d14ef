import json

import pytest
import torch
from helpers import SMALL, activations, stop_at, weights

import isotrope
from isotrope import InputError
from isotrope.activations import batches
from isotrope.training.trainer import Trainer


@pytest.fixture
def trained_rows(monkeypatch):
    """Raw, as they are whitened for a step."""
    real, rows = Trainer.step, []

    def step(trainer, z, *rest):
        rows.append(trainer.space.whitener.dewhiten(z))
        real(trainer, z, *rest)

    monkeypatch.setattr(Trainer, "step", step)
    return rows


@pytest.mark.parametrize("stored", [False, True])
def test_more_tokens_extend_a_run_on_text_that_it_has_not_seen(
    tmp_path, source, trained_rows, monkeypatch, stored
):
    monkeypatch.setattr(batches, "WINDOW_ROWS", 8192)
    data = (
        {"activations": isotrope.collect(**source, tokens="40k", out=tmp_path / "store")}
        if stored
        else source
    )
    first = isotrope.train(**data | SMALL, out=(out := tmp_path / "run"))
    before = weights(first)
    extended = isotrope.train(tokens=32_000, out=out, quiet=True)
    assert extended.tokens["trained_on"] == extended.sae.metadata["training_tokens"] == 32_000
    assert extended.scores["explained_variance"] > first.scores["explained_variance"]
    assert (out / "snapshots/12800/sae_weights.safetensors").read_bytes() == before
    assert [json.loads(line)["step"] for line in (out / "log.jsonl").read_text().splitlines()] == list(
        range(1, 251)
    )
    # Contexts that open with the same token give the same row, and are a thirtieth of all.
    earlier, later = torch.cat(trained_rows).split([12_800, 19_200])
    assert (torch.cdist(later[::8], earlier).amin(1) < 0.01).float().mean() < 0.07
    assert isotrope.train(out=out) == extended
    with pytest.raises(InputError, match="--tokens was 32000, now 20000"):
        isotrope.train(tokens=20_000, out=out)


@pytest.mark.parametrize("whitening", ["gentle", "none"])
@pytest.mark.parametrize("arch", isotrope.architectures.ARCHITECTURES)
def test_every_architecture_goes_on_from_where_it_was(tmp_path, arch, whitening):
    options = SMALL | {"activations": activations(40_000), "arch": arch, "l0": 4, "whitening": whitening}
    first = isotrope.train(**options, out=tmp_path)
    extended = isotrope.train(**options | {"tokens": 32_000}, out=tmp_path)
    log = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert log[100]["explained_variance"] == pytest.approx(first.scores["explained_variance"], abs=0.05)
    assert extended.scores["explained_variance"] > first.scores["explained_variance"]
    assert (extended.scores["l0"], extended.sae.architecture) == (pytest.approx(4, rel=0.15), arch)


def test_an_interrupted_extension_resumes_exactly_and_other_changes_are_refused(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    options = SMALL | {"activations": activations(40_000)}
    for name in "ab":
        isotrope.train(**options, out=tmp_path / name)
    longer = options | {"tokens": 25_600}
    with pytest.raises(InputError, match="--k was None"):
        isotrope.train(**longer, k=3, out=tmp_path / "a")
    stop_at(monkeypatch, 150, interrupt)
    with pytest.raises(KeyboardInterrupt):
        isotrope.train(**longer, out=tmp_path / "a")
    assert isotrope.load(tmp_path / "a").metadata["training_tokens"] == 12_800
    assert len({weights(isotrope.train(**longer, out=tmp_path / name)) for name in "ab"}) == 1
