"""Files that have been damaged or changed, and surroundings that get in the way."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from helpers import SMALL, activations, random_sae, stop_at

import isotrope
from isotrope import InputError
from isotrope.cli import main
from isotrope.fingerprints import fingerprint, same_content, sampled_fingerprint
from isotrope.paths import cache_folder


def zero_a_part(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size * 3 // 4)
        file.write(bytes(200))


@pytest.fixture(scope="module")
def whole_store(tmp_path_factory, source):
    return isotrope.collect(**source, tokens=5000, held_out_tokens=1000, out=tmp_path_factory.mktemp("store"))


@pytest.fixture
def store(tmp_path, whole_store):
    return shutil.copytree(whole_store, tmp_path / "store")


@pytest.mark.parametrize("name", ["shard-000000", "held-out", "training_documents"])
def test_a_partly_zeroed_store_is_named(tmp_path, store, name):
    zero_a_part(store / f"{name}.safetensors")
    with pytest.raises(InputError, match=f"{name}.safetensors is damaged"):
        isotrope.train(activations=store, out=tmp_path / "out", **SMALL)


def test_a_partly_zeroed_checkpoint_or_sae_and_missing_weights_are_named(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    options = SMALL | {"activations": activations(), "out": tmp_path}
    stop_at(monkeypatch, 10, interrupt)
    with pytest.raises(KeyboardInterrupt):
        isotrope.train(**options)
    zero_a_part(part := next(tmp_path.glob("checkpoint/*.safetensors")))
    with pytest.raises(InputError, match=f"{part.name} is damaged"):
        isotrope.train(**options)
    shutil.rmtree(part.parent)
    zero_a_part(weights := isotrope.train(**options).folder / "sae_weights.safetensors")
    with pytest.raises(InputError, match=f"{weights.name} is damaged"):
        isotrope.load(tmp_path)
    weights.unlink()
    with pytest.raises(InputError, match=f"{weights.name} is missing"):
        isotrope.train(**options)


def test_a_partly_zeroed_cache_is_named_and_made_again(tmp_path, trained, corpus, capsys):
    options = {"data": corpus, "metrics": "core", "tokens": "2k", "context": 32, "quiet": True}
    before = isotrope.evaluate(trained, **options)
    zero_a_part(shard := next((tmp_path / "cache").rglob("*.safetensors")))
    assert isotrope.evaluate(trained, **options) == before
    assert shard.name in capsys.readouterr().err


def test_one_changed_byte_of_a_large_file_is_other_content(tmp_path):
    (path := tmp_path / "a").write_bytes(bytes(2**25))
    before, sampled = fingerprint([path]), sampled_fingerprint([path])
    assert fingerprint([shutil.copyfile(path, tmp_path / "copy")]) == before
    with path.open("r+b") as file:
        file.seek(100_000)
        file.write(b"x")
    assert sampled_fingerprint([path]) == sampled
    assert not same_content(before, fingerprint([path]))
    assert same_content(sampled, before)


def study(folder, rest):
    (folder / "a.toml").write_text("source = { synthetic = true }\n" + rest)
    return ["study", folder / "a.toml", "--out", folder / "out"]


def with_file(folder, name, content):
    (folder / name).write_bytes(content)
    return folder / name


def peer(folder, format, change):
    isotrope.export(random_sae(), format=format, out=folder / "peer")
    change(folder / "peer")
    return ["export", folder / "peer", "--format", "saelens", "--out", folder / "out"]


def edit(path, **entries):
    content = json.loads(path.read_text()) | entries
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


def npz(folder):
    np.savez(folder / "a.npz", activations())
    return (folder / "a.npz").rename(folder / "a.npy")


def train(*arguments):
    return lambda folder, _: ["train", "--synthetic", "--out", folder / "out", *arguments]


def from_store(**entries):
    return lambda folder, store: (
        edit(store / "store.json", **entries) or ["train", "--activations", store, "--out", folder / "out"]
    )


def from_data(name, content):
    return lambda folder, store: [
        *("collect", "--model", json.loads((store / "store.json").read_text())["provenance"]["model"]),
        *("--layer", 1, "--tokens", 9, "--data", with_file(folder, name, content), "--out", folder / "out"),
    ]


NESTED = b"[" * 100_000
MISTAKES = {
    "cache is a number": (lambda f, _: study(f, "eval = { cache = 1 }"), "not a path"),
    "a store's out": (lambda f, _: study(f, "store = { tokens = 9, out = 'a' }"), "sets 'out' itself"),
    "k is true": (lambda f, _: study(f, "train = { k = true }"), "not a count"),
    "nested study": (lambda f, _: study(f, "a = " + "[" * 9999), "cannot read"),
    "nested data": (from_data("a.json", NESTED), "cannot read"),
    "no spreadsheet": (from_data("a.xlsx", b"PK"), "cannot read"),
    "nested config": (
        lambda f, _: peer(f, "saelens", lambda p: with_file(p, "cfg.json", NESTED)),
        "cannot read",
    ),
    "an SAE's k is true": (
        lambda f, _: peer(f, "saelens", lambda p: edit(p / "cfg.json", k=True)),
        "k = True",
    ),
    "damaged pickle": (
        lambda f, _: peer(f, "dictionary_learning", lambda p: with_file(p, "ae.pt", b"\x80\x02R.")),
        "ae.pt",
    ),
    "npz": (lambda f, _: ["train", "--activations", npz(f), "--out", f / "out"], ".npz archive"),
    "huge batch": (train("--batch-size", "2^30"), "--batch-size"),
    "large batch": (train("--batch-size", "2^24"), "--batch-size"),
    "huge rate": (train("--lr", "1e300"), "--lr"),
    "no such user": (train("--out", "~nobody_x/o"), "~nobody_x"),
    "huge held-out set": (train("--held-out-tokens", "1b"), "--held-out-tokens needs"),
    **{
        f"no {key}": (from_store(**{key: None}), "store.json")
        for key in ("shards", "exclusion", "counts", "settings")
    },
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_one_line(tmp_path, store, capsys, name):
    arguments, message = MISTAKES[name]
    assert main(list(map(str, arguments(tmp_path, store)))) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="needs ulimit -v")
def test_a_cap_on_memory_counts(tmp_path):
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**30, before[1]))
    try:
        with pytest.raises(InputError, match="GB of memory"):
            isotrope.train(activations=activations(), **SMALL | {"width": "4M"}, out=tmp_path)
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


def python(code, **environment):
    return subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | environment, text=True
    ).strip()


def test_nothing_needs_a_cache_that_can_be_written(tmp_path, monkeypatch):
    code = """
import numba.core.caching as caching, numpy
caching.CacheImpl._locator_classes = []
from isotrope.evaluation import residual_probes
from isotrope.kernels.cpu import backend, numba_select
numba_select.count_positive(numpy.ones((1, 3), "int32"), counts := numpy.zeros(1, "int64"))
print(counts[0])
"""
    assert python(code) == "3"
    monkeypatch.setenv("XDG_CACHE_HOME", str(with_file(tmp_path, "a file", b"")))
    assert os.access(cache_folder(), os.W_OK)


def test_numba_keeps_off_openmp_on_macos():
    code = """
import sys, numba.extending, isotrope.kernels
platform, sys.platform = sys.platform, "darwin"
from isotrope.kernels.cpu import numba_tools
sys.platform = platform
numba_tools.match_threads()
print(numba.threading_layer())
"""
    assert python(code) == "workqueue"


def test_tests_stay_on_the_cpu_where_there_is_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert isotrope.train(activations=activations(), out=tmp_path, **SMALL).scores["l0"] > 0
