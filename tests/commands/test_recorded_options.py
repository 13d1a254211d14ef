"""What options mean when they are left out."""

import json
import shutil

import pytest
from helpers import SMALL, activations, stop_at, weights

import isotrope
from isotrope import InputError, TrainConfig
from isotrope.cli import main


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("gentle", 0.25, 1)),
        ({"whitening": "gentle", "strength": 0.5}, ("gentle", 0.5, 1)),
        ({"whitening": "pca"}, ("pca", 1, 0)),
        ({"recipe": "paper"}, ("pca", 1, 0)),
        ({"recipe": "paper", "whitening": "gentle"}, ("gentle", 0.25, 1)),
        ({"strength": 1}, ("pca", 1, 0)),
        ({"strength": 0.5}, ("pca", 0.5, 0)),
        ({"denoise": 0.5}, ("pca", 1, 0)),
        ({"loss_whitening": 1}, ("pca", 1, 1)),
    ],
)
def test_the_default_whitening_is_gentle_and_others_keep_their_meaning(options, expected):
    config = TrainConfig.of(TrainConfig(**options, out="a"), {"k": 3})
    assert (config.whitening, config.strength, config.loss_whitening) == expected


def test_gentle_is_its_two_settings(tmp_path):
    variants = [{"out": tmp_path / "a"}, {"strength": 0.25, "loss_whitening": 1, "out": tmp_path / "b"}]
    assert len(set(map(weights, isotrope.train_many(variants, activations=activations(), **SMALL)))) == 1


def test_a_folder_is_continued_by_its_name_alone(tmp_path, source, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    options = source | SMALL | {"arch": "relu", "l1": 0.1, "whitening": "zca", "strength": 0.5, "seed": 2}
    stop_at(monkeypatch, 10, interrupt)
    with pytest.raises(KeyboardInterrupt):
        isotrope.train(**options, out=tmp_path / "cut")
    with pytest.raises(InputError, match="different job"):
        isotrope.train(l0=5, model=source["model"], layer=1, out=tmp_path / "cut")
    assert main(["train", "--l1", "0.1", "--out", str(tmp_path / "cut"), "--quiet"]) == 0
    assert weights(isotrope.train(out=tmp_path / "cut")) == weights(
        isotrope.train(**options, out=tmp_path / "a")
    )


def test_a_layer_added_to_a_store_takes_the_others_options(tmp_path, source):
    isotrope.collect(**source | {"layer": [0, 1]}, tokens=500, held_out_tokens=300, out=tmp_path)
    stores = isotrope.collect(layer=[2, 1], out=tmp_path, quiet=True)
    assert stores[2].held_out_contexts().equal(stores[1].held_out_contexts())


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        ({"whitening": "none"}, {}, ("none", 1, 0)),
        ({"strength": 0.5}, {}, ("pca", 0.5, 0)),
        ({}, {"whitening": "pca"}, ("pca", 1, 0)),
        ({}, {"strength": 0.5}, ("pca", 0.5, 0)),
    ],
)
def test_fine_tuning_keeps_the_whitening_and_the_count_of_tokens(tmp_path, first, then, expected):
    options = SMALL | {"activations": activations(), "tokens": 1280}
    isotrope.export(
        isotrope.train(**options, **first, out=tmp_path / "a"), format="saelens", out=tmp_path / "b"
    )
    for _ in "run", "again":
        metadata = isotrope.train(**options, **then, init=tmp_path / "b", out=tmp_path / "c").sae.metadata
    assert (
        tuple(metadata["isotrope"][name] for name in ("whitening", "strength", "loss_whitening")) == expected
    )
    assert metadata["training_tokens"] == 2560


def test_fine_tuning_finds_the_model_and_the_text(tmp_path, trained):
    tuned = isotrope.train(init=trained, tokens=1024, batch_size=256, out=tmp_path / "tuned", quiet=True)
    for key in "model_name", "hook_name", "context_size", "dataset_path":
        assert tuned.sae.metadata[key] == trained.sae.metadata[key]


def test_a_run_from_a_store_names_the_stores_text(tmp_path, source):
    store = isotrope.collect(**source, tokens=1000, held_out_tokens=300, out=tmp_path / "store")
    record = (
        isotrope.train(activations=store, out=tmp_path / "run", **SMALL).folder / "run.json"
    ).read_text()
    assert json.loads(record)["source"]["data"] == "corpus.jsonl"
    assert "pile" not in record


def test_no_shared_file_holds_a_path_and_a_moved_folder_works(tmp_path, source):
    model = shutil.copytree(source["model"], tmp_path / "private/gpt2")
    store = isotrope.collect(
        **source | {"model": model}, tokens=1000, held_out_tokens=300, out=model.parent / "store"
    )
    isotrope.train(activations=store, snapshots=1280, out=model.parent / "run", **SMALL)
    moved = model.parent.rename(tmp_path / "moved")
    scoring = {"data": source["data"], "metrics": "core", "tokens": 500, "context": 32, "quiet": True}
    assert len(isotrope.evaluate([moved / "run", moved / "run/snapshots/1280"], **scoring)) == 2
    assert isotrope.train(activations=moved / "store", out=moved / "new", **SMALL).scores["ce_loss_score"] > 0
    shared = [moved / "run/cfg.json"]
    for name in "saelens", "sparsify", "dictionary_learning":
        shared += isotrope.export(moved / "run", format=name, out=tmp_path / name).iterdir()
    assert not any(tmp_path.name.encode() in file.read_bytes() for file in shared)
    assert isotrope.evaluate(tmp_path / "sparsify", **scoring)[0]["l0"] > 0
    shutil.rmtree(tmp_path / "cache")
    # Its name is that of a model on the Hub, which is not this one.
    with pytest.raises(InputError, match="local model, gpt2; give --model"):
        isotrope.evaluate(tmp_path / "sparsify", **scoring)


def test_a_moved_run_goes_on_from_another_directory(tmp_path, source, monkeypatch):
    (first := tmp_path / "first").mkdir()
    shutil.copytree(source["model"], first / "model"), shutil.copy(source["data"], first / "a.jsonl")
    monkeypatch.chdir(first)
    options = SMALL | {"whitening": "gentle", "loss_whitening": 0, "tokens": 1280, "held_out_tokens": 500}
    isotrope.collect(model=first / "model", layer=1, data="a.jsonl", tokens=2000, out="store", quiet=True)
    isotrope.train(model=first / "model", layer=1, data="a.jsonl", out="run", **options)
    isotrope.train(activations="store", snapshots=640, out="stored", **SMALL | {"tokens": 1280})
    monkeypatch.chdir(tmp_path)
    first.rename("moved")
    assert isotrope.train(tokens=2560, out="moved/run", quiet=True).tokens["trained_on"] == 2560
    tuned = isotrope.train(init="moved/stored/snapshots/640", out="tuned", **SMALL | {"tokens": 1280})
    assert tuned.sae.metadata["dataset_path"] == "a.jsonl"
    for change in {"whitening": "none"}, {"l0": 8, "k": None}, {"arch": "relu"}:
        with pytest.raises(InputError, match="different job"):
            isotrope.train(out="moved/run", **change)
