"""Several passes over activations that are made once."""

import os
import signal
from collections import Counter

import pytest
import torch
from helpers import CPU, SMALL, activations, stop_at, weights
from hypothesis import given
from hypothesis import strategies as st

import isotrope
from isotrope import InputError
from isotrope.activations import from_model, repeats
from isotrope.activations.coding import Coding
from isotrope.activations.from_model import ModelSource
from isotrope.activations.repeats import Repeats, Rounds
from isotrope.config import SourceOptions

OPTIONS = SMALL | {"k": 4, "tokens": 25_600, "shuffle_tokens": 2048}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(from_model, "CHUNK_TOKENS", 512)


@pytest.fixture
def made(monkeypatch):
    """The rows of each chunk that the model made."""
    real, found = ModelSource._chunk, []
    monkeypatch.setattr(ModelSource, "_chunk", lambda *given: found.append(real(*given)) or found[-1])
    return found


@given(st.integers(1, 5), st.integers(1, 6), st.integers(0, 9), st.integers(0, 80))
def test_each_chunk_has_its_passes_a_round_apart(passes, chunks, first, cut):
    rounds = Rounds(passes, chunks, first)
    order = [rounds.locate(first + place)[2] for place in range(3 * passes * chunks)]
    assert Counter(order) == dict.fromkeys(range(first, first + 3 * chunks), passes)
    assert all(len(set(order[i : i + chunks])) == chunks for i in range(len(order) - chunks))
    cut %= len(order)
    assert rounds.next_fresh(first + cut) == max(order[: cut + 1]) + 1


@pytest.mark.parametrize("seeks", [True, False])
def test_a_stream_from_any_place_is_the_same(tmp_path, source, made, seeks):
    def stream(place, count):
        model = ModelSource(SourceOptions(**source))
        with Repeats(model, Rounds(3, 2), Coding(torch.float32), tmp_path, seeks, repeats.Room()) as kept:
            chunks = kept.stream(place, CPU)
            return [next(chunks).rows for _ in range(count)]

    whole = stream(0, 10)
    assert whole[0].equal(whole[2]) and whole[1].equal(whole[5]) and not whole[0][:9].equal(whole[6][:9])
    assert len(made) == 4
    assert all(map(torch.equal, stream(3, 7), whole[3:]))
    made.clear()
    stream(3, 1)
    assert len(made) == (1 if seeks else 2)


@pytest.mark.parametrize(("passes", "share"), [(None, 1 / 4), (1, 1), (2, 1 / 2)])
def test_the_model_runs_once_for_all_passes(tmp_path, source, made, passes, share):
    result = isotrope.train(**source | OPTIONS, passes=passes, out=tmp_path)
    fresh = len({chunk.rows.sum().item() for chunk in made}) * 512
    assert fresh == pytest.approx(share * 25_600, rel=0.15)
    assert result.tokens["read"]["kept"] == pytest.approx(share * 25_600, rel=0.15)
    assert result.tokens.get("passes", 1) == 1 / share
    assert ("each activation up to" in str(result)) == (share < 1)


@pytest.mark.parametrize("step", [20, 70, 170])
def test_it_resumes_exactly_across_rounds_in_memory_or_on_disk(tmp_path, source, monkeypatch, step):
    monkeypatch.setattr(repeats, "ROUND_NUMBERS", 32 * 4000)
    options = source | OPTIONS | {"passes": 3}
    whole = isotrope.train(**options, out=tmp_path / "whole")
    monkeypatch.setattr(repeats, "MEMORY_SHARE", 0)
    stop_at(monkeypatch, step, lambda _: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        isotrope.train(**options, out=tmp_path / "cut")
    resumed = isotrope.train(**options, out=tmp_path / "cut")
    assert (weights(resumed), resumed.tokens) == (weights(whole), whole.tokens)
    assert {path.name for path in resumed.folder.iterdir()} == {path.name for path in whole.folder.iterdir()}


def test_an_extension_takes_fresh_text(tmp_path, source, made):
    isotrope.train(**source | OPTIONS, out=tmp_path)
    earlier = {chunk.rows.sum().item() for chunk in made}
    made.clear()
    isotrope.train(tokens=51_200, out=tmp_path, quiet=True)
    assert made and earlier.isdisjoint(chunk.rows.sum().item() for chunk in made)


def test_a_full_disk_is_refused_at_the_start(tmp_path, source, monkeypatch):
    monkeypatch.setattr(repeats, "memory_of", lambda _: 0)
    monkeypatch.setattr(repeats, "ROUND_NUMBERS", 10**18)
    with pytest.raises(InputError, match="--passes 1 turns off"):
        isotrope.train(**source | OPTIONS | {"tokens": 10**14}, passes=2, out=tmp_path)


def test_on_stored_rows_passes_set_the_length(tmp_path):
    options = {"activations": activations(20_000), "width": 96, "k": 4, "quiet": True}
    result = isotrope.train(**options, passes=3, out=tmp_path / "a")
    assert result.tokens["epochs"] == 3
    with pytest.raises(InputError, match="give one"):
        isotrope.train(**options, passes=3, tokens="1M", out=tmp_path / "b")


def test_an_iterator_is_read_once(tmp_path):
    batches = iter(activations(30_000).split(500))
    result = isotrope.train(**OPTIONS | {"tokens": 51_200}, activations=batches, passes=4, out=tmp_path)
    assert (result.tokens["trained_on"], result.tokens["passes"]) == (51_200, 4)
    assert next(batches, None) is not None


def test_an_iterator_that_ends_early_still_gets_its_passes(tmp_path):
    batches = iter(activations(12_000).split(500))
    result = isotrope.train(**OPTIONS | {"tokens": 51_200}, activations=batches, passes=4, out=tmp_path)
    assert result.tokens["trained_on"] == pytest.approx(4 * result.tokens["read"]["kept"], abs=128)


def test_the_summary_says_when_training_and_held_out_figures_part(tmp_path):
    options = {"width": 512, "k": 4, "quiet": True, "batch_size": 256}
    noise = torch.randn(60_000, 16, generator=torch.Generator().manual_seed(0))
    few = isotrope.train(activations=noise[:2500], passes=60, **options, out=tmp_path / "few")
    many = isotrope.train(activations=noise, passes=2, **options, out=tmp_path / "many")
    assert "on the training data and" in str(few)
    assert not many.caveats
