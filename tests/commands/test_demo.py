import gzip
import json
from functools import partial

from helpers import PAPER_METRICS

import isotrope
from isotrope.commands import demo
from isotrope.evaluation import held_out
from isotrope.text.documents import SAMPLE


def test_demo_shows_all_five_metrics(tmp_path, monkeypatch):
    """On the real model and text, but shorter."""
    monkeypatch.setattr(demo, "LAYER", 0)
    monkeypatch.setattr(demo, "STORED_TOKENS", 30_000)
    monkeypatch.setattr(demo, "CE_TOKENS", 256)
    monkeypatch.setattr(held_out, "CE_TOKENS", 256)
    monkeypatch.setattr(demo, "collect", partial(demo.collect, held_out_tokens=8192))
    monkeypatch.setattr(demo, "evaluate", partial(demo.evaluate, texts_per_class=50))
    monkeypatch.setattr(demo, "TRAINING", {"width": 256, "k": 16, "batch_size": 512, "tokens": 30_000})
    results = isotrope.demo(out=tmp_path / "demo", quiet=True)
    assert [each.name for each in results] == ["plain", "paper", "gentle"]
    assert all(each.metrics.keys() >= PAPER_METRICS for each in results)


def test_bundled_text_is_under_three_megabytes():
    rows = [
        json.loads(line)
        for file in SAMPLE.parent.rglob("*.gz")
        for line in gzip.decompress(file.read_bytes()).splitlines()
    ]
    assert 2e6 < sum(len(row["text"].encode()) for row in rows) < 3e6
