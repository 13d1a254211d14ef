import csv
import io
import sys

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import isotrope
from isotrope import InputError
from isotrope.evaluation import sae_probes, sae_probes_tasks
from isotrope.evaluation.l1_logistic import fit


def write(path, rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(zstandard.compress(text.getvalue().encode()))


@pytest.fixture
def package(tmp_path, monkeypatch):
    """In its layout. Only a text's last word tells its class, and one task's texts are too long."""
    data, rng = tmp_path / "sae_probes/data", np.random.default_rng(0)
    kinds = {
        "1_short": "Binary Classification",
        "2_long": "Binary Classification",
        "3_year": "Continuous Data",
    }
    index = ([f"cleaned_data/{name}.csv", kind] for name, kind in kinds.items())
    write(data / sae_probes_tasks.INDEX, [["Dataset save name", "Data type"], *index])
    for name, words in ("1_short", 5), ("2_long", 1100):
        texts = (" ".join(f"w{each}" for each in rng.integers(120, size=words)) for _ in range(240))
        rows = ([f"{text},\nw{i % 2}", i % 2] for i, text in enumerate(texts))
        write(data / f"cleaned_data/{name}.csv.zst", [["prompt", "target"], *rows])
    (data.parent / "__init__.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    return data.parent


def test_tasks_come_from_the_package_or_a_folder(package, trained):
    (scores,) = isotrope.evaluate(trained, tasks=package, metrics="sparse_probing", quiet=True)
    assert scores.tasks.keys() == {"1_short", "2_long"}
    assert all(each["sae_probes_top_5_test_accuracy"]["value"] > 0.8 for each in scores.tasks.values())
    quick = isotrope.evaluate(
        trained, tasks="sae-probes-quick", metrics="sparse_probing", references=True, quiet=True
    )
    assert quick[0].tasks == {"1_short": scores.tasks["1_short"]}
    assert "sae-probes, top 1" in str(quick)
    assert "sae_probes" not in sys.modules


def test_a_missing_package_is_named(monkeypatch, trained):
    monkeypatch.setattr(sae_probes_tasks, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install --no-deps sae-probes"):
        isotrope.evaluate(trained, tasks="sae-probes", metrics="sparse_probing")


@given(st.integers(100, 2500))
def test_splits_are_balanced_and_apart(each):
    train, test = sae_probes_tasks.split(labels := np.arange(2 * each) % 2 == 0)
    assert (len(train), len({*train, *test})) == (min(2 * each - 100, 1024), 2 * each - 1)
    assert all(2 * labels[rows].sum() - len(rows) in (0, 1) for rows in (train, test))


@given(st.integers(0, 1000), st.integers(1, 5), st.sampled_from([0.1, 3.0, 30.0, 1000.0]))
def test_the_solver_finds_scikit_learns_optimum(seed, k, penalty):
    rng = np.random.default_rng(seed)
    x = rng.exponential(size=(300, k)) * (rng.random((300, k)) < 0.3)
    labels = x @ rng.normal(size=k) + rng.normal(size=300) > 0
    right = LogisticRegression(alpha=penalty, solver="newton-cd", l1_ratio=1, tol=1e-8)
    found = fit(np.column_stack([x, np.ones(300)]), labels, penalty, np.zeros(k + 1))
    assert np.allclose(found[:-1], right.fit(x, labels).coef_[0], atol=0.01)


@given(st.integers(0, 1000))
def test_figures_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(101) < 40
    scores = rng.integers(-2, 3, 101) + labels
    figures = sae_probes._figures(scores, labels, rng)
    assert figures["accuracy"][0] == pytest.approx(metrics.accuracy_score(labels, scores > 0))
    assert figures["auc"][0] == pytest.approx(metrics.roc_auc_score(labels, scores))
    assert figures["f1"][0] == pytest.approx(metrics.f1_score(labels, scores > 0, average="weighted"))


def test_a_latents_scale_does_not_decide_its_rank():
    labels = np.arange(100) < 50
    latents = np.stack([100.0 * (np.arange(100) < 10), 0.01 * labels, np.zeros(100)], 1)
    assert sae_probes.ranked(sparse.csr_array(latents), labels).tolist() == [1, 0, 2]
