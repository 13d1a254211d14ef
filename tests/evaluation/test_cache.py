"""What `eval` fetches, keeps and says beforehand."""

import json
import re

import datasets
import pytest

import isotrope
from isotrope import InputError
from isotrope.evaluation import cache, context, metrics


@pytest.fixture
def options(tmp_path, corpus, task_file, monkeypatch):
    monkeypatch.setattr(cache, "SHARD_TEXTS", 32)
    sizes = {"context": 32, "tokens": 4096, "ce_tokens": 1024, "probe_seeds": 1}
    chosen = {"data": corpus, "tasks": task_file, "metrics": ["core", "sparse_probing"]}
    return sizes | chosen | {"cache": tmp_path / "kept", "quiet": True}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*/*.safetensors"))


def unreachable(*_, **__):
    raise ConnectionError("no route")


def test_figures_do_not_depend_on_what_is_kept(trained, options):
    (nothing,) = isotrope.evaluate(trained, **options, cache_gb=0)
    assert size_of(options["cache"]) == 0
    (cold,), (warm,) = (isotrope.evaluate(trained, **options) for _ in range(2))
    assert size_of(options["cache"]) > 0
    assert nothing.metrics == cold.metrics == warm.metrics


def test_the_bound_holds_and_spares_other_files(trained, options):
    isotrope.evaluate(trained, **options | {"metrics": "core"})
    core, first = size_of(options["cache"]), set(options["cache"].glob("*/*.safetensors"))
    (own := options["cache"] / "sae_weights.safetensors").write_bytes(bytes(10**6))
    isotrope.evaluate(trained, **options, cache_gb=1.2 * core / 1e9)
    assert set(options["cache"].glob("*/*.safetensors")) == first
    isotrope.evaluate(trained, **options, cache_gb=1.2 * core / 1e9, seed=1)
    assert core <= size_of(options["cache"]) <= 1.2 * core
    assert set(options["cache"].glob("*/*.safetensors")) != first
    assert own.exists()


@pytest.mark.parametrize("tokens", [1024, 10**6])
def test_hub_text_is_fetched_once_and_as_far_as_needed(trained, options, corpus, monkeypatch, tokens):
    def rows():
        for row in every:
            fetched.append(row)
            yield row

    # Reversed, so that it is not the text that was trained on.
    every = [{"text": " ".join(json.loads(line)["text"].split()[::-1])} for line in corpus.open()]
    fetched = []
    monkeypatch.setattr(context, "LEAST_FETCHED", 1)
    monkeypatch.setattr(context, "CHARACTERS_PER_TOKEN", 1)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows())
    options |= {"data": "someone/text", "metrics": "core", "tokens": tokens}
    (online,) = isotrope.evaluate(trained, **options)
    assert sum(online.about["core_tokens"].values()) >= 1024
    assert len(fetched) < len(every) / 4 if tokens == 1024 else len(fetched) >= len(every)
    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    assert isotrope.evaluate(trained, **options)[0].metrics == online.metrics


def test_cost_and_core_figures_come_first_and_survive_a_task(trained, options, monkeypatch, capsys):
    def out_of_memory(*_):
        raise MemoryError

    monkeypatch.setitem(metrics.TASK_METRICS, "sparse_probing", out_of_memory)
    (scores,) = isotrope.evaluate(trained, **options | {"quiet": False})
    assert re.search(
        r"will take .* GB.*Splicing.*Explained variance.*Scoring on ", capsys.readouterr().err, re.S
    )
    assert scores["explained_variance"] > 0
    assert list(scores.skipped.values()) == ["MemoryError"]
    with pytest.raises(MemoryError):
        isotrope.evaluate(trained, **options | {"metrics": "sparse_probing"})


def test_without_the_hub_other_figures_stand(trained, options, task_file, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    options |= {"tasks": [task_file, "saebench"]}
    results = isotrope.evaluate(trained, **options)
    assert {"explained_variance", "sae_top_1_test_accuracy"} <= results[0].metrics.keys()
    assert " ".join(str(results).split()).count("no route") == 5
    assert "lack some tasks" in str(results)
    with pytest.raises(InputError, match="no route"):
        isotrope.evaluate(trained, **options | {"metrics": "sparse_probing"})
