"""Files that the release of format version 1 wrote (scripts/write_released_files.py), since moved."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import contents
from safetensors.torch import load_file

import isotrope
from isotrope import InputError
from isotrope.activations.coding import Coding
from isotrope.activations.store import Store, shard_path, write_shard

JOBS = "from-model", "from-text-file", "from-store", "from-array"


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path / "moved", filter="data")
    monkeypatch.chdir(tmp_path / "moved")


def same_command(name):
    return json.loads(Path("jobs.json").read_text())[name] | {"precision": "float32"}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("options", [same_command, lambda _: {}], ids=["same command", "only out"])
def test_a_begun_run_ends_as_it_would_have(name, options):
    resumed = isotrope.train(**options(name), out=f"begun/{name}", quiet=True)
    expected = isotrope.load(f"finished/{name}")
    torch.testing.assert_close(resumed.sae.state_dict(), expected.state_dict(), atol=2e-3, rtol=2e-3)
    record = json.loads(Path(f"finished/{name}/run.json").read_text())
    assert resumed.tokens == record["tokens"] | {"read": record["tokens"]["read"] | {"damaged": 0}}
    # The array has copies of most of its held-out rows, which are no longer scored.
    assert name == "from-array" or resumed.scores["explained_variance"] == pytest.approx(
        record["scores"]["explained_variance"], abs=1e-3
    )
    assert resumed.sae.metadata["whitening"] == expected.metadata["whitening"] != "gentle"


@pytest.mark.parametrize("name", JOBS)
def test_a_finished_run_is_left_alone(name):
    before = contents(Path("finished"))
    assert "explained variance" in str(isotrope.train(**same_command(name), out=f"finished/{name}"))
    with pytest.raises(InputError, match="different job"):
        isotrope.train(**same_command(name) | {"whitening": "gentle"}, out=f"finished/{name}")
    assert contents(Path("finished")) == before


def test_a_begun_store_ends_as_it_would_have():
    write_shard(shard_path(Path("begun/store"), 0), torch.ones(10, 32), Coding(torch.float32))
    store = isotrope.collect(out="begun/store", quiet=True)
    torch.testing.assert_close(
        load_file(shard_path(store.folder, 1))["activations"],
        load_file("finished/shard-000001.safetensors")["activations"],
        atol=1e-4,
        rtol=1e-4,
    )


def test_a_store_trains_a_new_run_with_todays_defaults():
    result = isotrope.train(activations="store", width=32, batch_size=128, tokens=2560, out="new", quiet=True)
    assert result.sae.metadata["whitening"] == "gentle"
    assert result.scores["held_out_tokens"] == len(Store(Path("store")).held_out())
    assert result.scores["ce_loss_increase"] is not None


def test_a_study_keeps_its_runs_and_its_conditions_as_it_grows():
    before = contents(Path("study/runs"))
    report = isotrope.run_study("study.toml", out="study", quiet=True)
    assert not report.failures
    assert [each.run.condition for each in report.results] == ["whitening = none", "whitening = pca"]
    assert all("ce_loss_increase" in each.final for each in report.results)
    assert contents(Path("study/runs")) == before

    Path("study.toml").write_text(
        Path("study.toml").read_text() + "compare = { a = { k = 2 }, b = { k = 3 } }"
    )
    Path("study.toml").write_text(Path("study.toml").read_text().replace("k = 4,", ""))
    grown = isotrope.run_study("study.toml", out="study", quiet=True)
    assert [each.run.options.whitening for each in grown.results] == ["pca", "pca"]
    assert len(list(Path("study/activations").iterdir())) == 1


def test_an_sae_finds_its_moved_model_and_exports_no_path():
    (scores,) = isotrope.evaluate(
        "finished/from-model", data="text.jsonl", metrics="core", tokens="1k", quiet=True
    )
    assert "does not record" in scores.notes[0]
    isotrope.export("finished/from-store", format="saelens", out="exported")
    assert json.loads(Path("exported/cfg.json").read_text())["metadata"]["model_name"] == "model"


def test_fine_tuning_keeps_the_whitening_of_an_sae():
    options = {"activations": "store", "batch_size": 128, "tokens": 1280, "quiet": True}
    tuned = isotrope.train(init="finished/from-text-file", out="tuned", **options).sae.metadata
    assert (tuned["whitening"], tuned["isotrope"]["strength"], tuned["training_tokens"]) == ("pca", 0.5, 6400)


def test_a_finished_run_is_extended_and_keeps_its_sae():
    before = Path("finished/from-model/sae_weights.safetensors").read_bytes()
    extended = isotrope.train(tokens=10_240, out="finished/from-model", quiet=True)
    assert extended.tokens["trained_on"] == 10_240 + 512
    assert extended.tokens["read"]["kept"] >= 10_240 - 512
    assert Path("finished/from-model/snapshots/5632/sae_weights.safetensors").read_bytes() == before


def test_fine_tuning_says_that_the_held_out_text_may_have_been_trained_on():
    options = {"model": "model", "data": "text.jsonl", "batch_size": 128, "tokens": 1280, "quiet": True}
    tuned = isotrope.train(init="finished/from-model", out="tuned", **options)
    assert "may flatter" in str(tuned)
    (scores,) = isotrope.evaluate(tuned, data="text.jsonl", metrics="core", tokens="1k", quiet=True)
    assert any("does not record" in note for note in scores.notes)


@pytest.mark.parametrize("name", JOBS)
def test_a_report_shows_a_begun_and_a_finished_run(name):
    page = isotrope.report({"a": f"begun/{name}", "b": f"finished/{name}"}, out="report").read_text()
    assert "unfinished, 2,560 of" in page and "has recorded none" in page
