"""Real processes on Gloo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from distributed import jobs
from helpers import activations

import isotrope
from isotrope.config import flag
from isotrope.tensor_files import read_tensors

TESTS = Path(__file__).parents[1]


def torchrun(processes, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(processes)]
    local = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    variables = {"PYTHONPATH": str(TESTS), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    variables["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return subprocess.run(
        [*launcher, *local, *map(str, arguments)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=240,
    )


def assert_same_sae(a, b, x):
    a, b = isotrope.load(a), isotrope.load(b)
    x = a.layout.inputs(x)
    assert (a.encode(x) - b.encode(x)).norm() < 2e-3 * b.encode(x).norm()
    assert (a(x) - b(x)).norm() < 1e-3 * b(x).norm()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    jobs.variants(out := tmp_path_factory.mktemp("alone"))
    jobs.resumable(out)
    return out


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    """Two processes are killed at the end of their jobs, and three take up their checkpoint."""
    two, three = tmp_path_factory.mktemp("two"), tmp_path_factory.mktemp("three")
    ended = torchrun(2, jobs.__file__, two, "variants", "terminated", "killed")
    assert (two / "resumable").exists(), ended.stderr
    index = json.loads((two / "resumable/checkpoint/index.json").read_text())
    (two / "resumable").rename(three / "resumable")
    resumed = torchrun(3, jobs.__file__, three, "some_variants", "resumable")
    assert resumed.returncode == 0, resumed.stderr
    return {2: two, 3: three, "killed": (ended.returncode, index)}


@pytest.mark.parametrize(
    ("name", "processes"),
    [
        *((name, 2) for name in (*jobs.VARIANTS, "uneven")),
        *((name, 3) for name in (*jobs.BY_THREE, "uneven")),
    ],
)
def test_processes_match_one(alone, together, processes, name):
    assert_same_sae(together[processes] / name, alone / name, activations()[:200])


def test_a_killed_rank_ends_the_job_and_other_ranks_resume_it(alone, together):
    status, index = together["killed"]
    assert status != 0
    assert (index["step"], len(index["parts"])) == (20, 2)
    assert_same_sae(together[3] / "resumable", alone / "resumable", activations()[:200])


def test_a_signal_to_one_rank_stops_all_and_one_process_resumes(alone, together):
    out = together[2] / "terminated"
    assert 20 <= json.loads((out / "resumable/checkpoint/index.json").read_text())["step"] < 40
    jobs.resumable(out)
    assert_same_sae(out / "resumable", alone / "resumable", activations()[:200])


def test_study_collects_trains_and_scores_as_one_process_does(tmp_path, source):
    (file := tmp_path / "study.toml").write_text(
        f"""source = {{ model = "{source["model"]}", layer = 1, data = "{source["data"]}", context = 32 }}
        store = {{ tokens = "40k" }}
        train = {{ k = [4, 9999], batch_size = 256, tokens = "5k", precision = "float32" }}
        grid = {{ closing_tokens = 512 }}
        eval = {{ metrics = "core", context = 32 }}"""
    )
    ended = torchrun(2, "-m", "isotrope", "study", file, "--out", tmp_path / "two")
    assert ended.stdout.count("Report:") == 1, ended.stderr
    assert ended.stdout.count("Failed:") == 3
    report = isotrope.run_study(file, out=tmp_path / "one", quiet=True)
    one, two = (next((tmp_path / name).rglob("shard-*")) for name in ("one", "two"))
    torch.testing.assert_close(read_tensors(one), read_tensors(two))
    for result in (each for each in report.results if not each.failure):
        scores = json.loads(next((tmp_path / "two/scores" / result.run.name).iterdir()).read_text())
        assert scores["metrics"]["explained_variance"]["value"] == pytest.approx(
            result.value("explained_variance"), abs=2e-3
        )


def test_processes_share_the_passes_over_a_models_activations(tmp_path, source):
    options = {name: source[name] for name in ("model", "layer", "data", "context")}
    options |= {"k": 4, "width": 64, "tokens": "90k", "batch_size": 4096, "passes": 2, "precision": "float32"}
    flags = [each for name, value in options.items() for each in (flag(name), value)]
    ended = torchrun(2, "-m", "isotrope", "train", *flags, "--out", tmp_path / "two")
    assert ended.returncode == 0, ended.stderr
    one, two = (isotrope.train(**options, out=tmp_path / name, quiet=True) for name in ("one", "two"))
    assert one.tokens == two.tokens and one.tokens["passes"] == 2
    assert one.scores["explained_variance"] == pytest.approx(two.scores["explained_variance"], abs=1e-3)


def test_whole_model_dictionaries_match_one_process(tmp_path, source):
    for name in "one", "two":
        (tmp_path / name).mkdir()
        (tmp_path / name / "source.json").write_text(json.dumps(source, default=str))
    ended = torchrun(2, jobs.__file__, tmp_path / "two", "whole_model")
    assert ended.returncode == 0, ended.stderr
    # One process goes on from the checkpoint that two have left.
    jobs.whole_model(tmp_path / "one")
    for name in "one", "two":
        isotrope.train(out=tmp_path / name / "cut", quiet=True)
    for name in *jobs.WHOLE_MODEL, "cut", "diff/crosscoder":
        columns = isotrope.load(tmp_path / "one" / name).layout.columns
        assert_same_sae(tmp_path / "two" / name, tmp_path / "one" / name, torch.randn(50, columns) / 2)
