import os

import pytest
import tiny
import torch
from hypothesis import settings

import isotrope

# Tests that are not marked `gpu` compare with references on the CPU, and so do the processes that they start.
os.environ["ISOTROPE_DEVICE"] = "cpu"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    return {name: tiny.model(tmp_path_factory.mktemp(name), name) for name in tiny.FAMILIES}


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return tiny.corpus(tmp_path_factory.mktemp("data") / "corpus.jsonl")


@pytest.fixture(scope="session")
def source(tiny_models, corpus):
    return {"model": tiny_models["neox"], "layer": 1, "data": corpus, "context": 32, "quiet": True}


@pytest.fixture(scope="session")
def task_rows():
    return tiny.task_rows()


@pytest.fixture(scope="session")
def task_file(tmp_path_factory):
    return tiny.task(tmp_path_factory.mktemp("tasks") / "crossed.jsonl")


@pytest.fixture(scope="session")
def trained(tmp_path_factory, source):
    out = tmp_path_factory.mktemp("trained")
    return isotrope.train(**source, width=128, k=8, batch_size=256, tokens="30k", out=out)
