import csv
import random

import numpy as np
import pytest
import torch
from helpers import SMALL, activations, stop_at
from tiny import WORDS, write_rows
from torch.utils.data import DataLoader

import isotrope
from isotrope import InputError
from isotrope.activations.from_iterables import IterableSource
from isotrope.activations.models import ModelFiles
from isotrope.commands.evaluate import Evaluator, load_tasks
from isotrope.text.contexts import Contexts
from isotrope.text.documents import Documents
from isotrope.text.held_out import TrainedOn


@pytest.fixture(scope="module")
def vocabulary(tiny_models):
    return ModelFiles(str(tiny_models["neox"])).vocabulary


def books(count, words):
    """Each has a pair of words of its own."""
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS[2 * i : 2 * i + 2], k=words)) for i in range(count)]


def words_of(rows):
    return set(np.concatenate(list(rows)).tolist()) - {0}


@pytest.mark.parametrize("count", [4, 30])
@pytest.mark.parametrize("form", ["table", "files"])
def test_long_documents_are_held_out_whole_and_alike_for_every_seed(tmp_path, vocabulary, count, form):
    if form == "table":
        write_rows(tmp_path / "a.jsonl", [{"text": text} for text in books(count, 6000)])
    for i, text in enumerate(books(count, 6000) if form == "files" else []):
        (tmp_path / f"{i}.txt").write_text(text)
    text, other = (Contexts(Documents([str(tmp_path)]), vocabulary, 16, 10_000, seed) for seed in (0, 1))
    held_out, trained = words_of(text.held_out(16).tokens), words_of(text.training(0))
    assert not held_out & trained
    assert len(trained) >= 0.75 * 2 * count
    assert words_of(other.held_out(16).tokens) == held_out


def test_of_a_single_document_the_end_is_held_out(tmp_path, vocabulary):
    (tmp_path / "a.txt").write_text("w10 " * 9001 + "w11 " * 999)
    text = Contexts(Documents([str(tmp_path)]), vocabulary, 16, 10_000, 0)
    assert words_of(text.training(0)) == {12}
    assert words_of(text.held_out(16).tokens) == {13}
    scoring = Contexts(Documents([str(tmp_path)]), vocabulary, 1024, None, 1)
    assert words_of(scoring.unseen(99 * 16, TrainedOn([text.training_documents()])).tokens) == {13}


def scored_words(saes, **options):
    evaluator = Evaluator(
        isotrope.EvalConfig(metrics="core", ce_tokens=64, context=32, quiet=True, **options)
    )
    list(evaluator.each({str(i): sae for i, sae in enumerate(saes)}))
    return words_of(evaluator._context.contexts.tokens)


@pytest.mark.parametrize("stored", [False, True])
def test_eval_on_the_training_text_reads_only_what_was_held_out(tmp_path, source, stored):
    texts = books(60, 100)
    options = source | {
        "data": write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts]),
        "seed": 1,
    }
    store = isotrope.collect(**options, tokens=9000, out=tmp_path / "store")
    run = isotrope.train(**({"activations": store} if stored else options) | SMALL, out=tmp_path / "run")
    held_out = words_of(store.held_out_contexts().numpy())
    with (tmp_path / "copy.csv").open("w") as file:
        csv.writer(file).writerows([["text"], *([f"{text} "] for text in texts[::-1])])
    exported = isotrope.export(run, format="sparsify", out=tmp_path / "exported")
    assert scored_words([run], data=options["data"], seed=5) == held_out
    assert scored_words([exported], data=tmp_path / "copy.csv", model=source["model"]) == held_out
    assert 8 <= len(held_out) <= 12

    seen = write_rows(
        tmp_path / "seen.jsonl", [{"text": text} for i, text in enumerate(texts) if 2 * i + 2 not in held_out]
    )
    with pytest.raises(InputError, match="was trained on; give --data other text"):
        scored_words([run], data=seen)
    # A fine-tuned SAE has met that text too, and its own closing scores cannot avoid it.
    tuned = isotrope.train(
        init=run, **source | SMALL | {"data": seen, "tokens": 1280}, out=tmp_path / "tuned"
    )
    assert "flatter" in str(tuned)
    assert scored_words([tuned], data=options["data"]) == held_out


@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: x.split(50), lambda x: iter(x.repeat(20, 1).split(50))]
)
def test_copies_of_held_out_rows_are_not_trained_on(tmp_path, form):
    """Noise can only be learnt by heart."""
    x, options = torch.randn(300, 64), SMALL | {"width": 512, "k": 2, "batch_size": 64, "held_out_tokens": 30}
    result = isotrope.train(activations=form(torch.cat([x, x])), out=tmp_path, **options)
    assert result.scores["explained_variance"] < 0.35
    assert float(1 - (result.sae(x) - x).square().sum() / x.square().sum()) > 0.7


def test_rows_that_keep_coming_back_are_trained_on(tmp_path):
    x = activations()
    x[::2] = x[0]
    result = isotrope.train(activations=x, out=tmp_path, **SMALL)
    assert (result.sae(x[0]) - x[0]).norm() < 0.05 * (x[0] - x.mean(0)).norm()


class Augmented(torch.utils.data.Dataset):
    """The first column numbers the examples."""

    def __init__(self, x, noise=0.01):
        self.x, self.noise, self.reads, self.rng = x, noise, 0, np.random.default_rng()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        self.reads += 1
        row = self.x[i] + self.noise * torch.from_numpy(self.rng.normal(size=self.x.shape[1])).float()
        return torch.cat([torch.tensor([i / len(self)]), row[1:]])


def test_a_loader_is_read_once_and_its_held_out_examples_never_return():
    data = Augmented(activations(2000))
    source = IterableSource(DataLoader(data, 50, shuffle=True), isotrope.TrainConfig(out=""))
    assert data.reads == len(source.held_out()) == 200
    chunks = source.chunks(0, 1, torch.device("cpu"))
    trained = torch.cat([next(chunks).rows for _ in range(3 * 36)])[:, 0]
    assert data.reads == 200 + 3 * 1800
    assert len(trained.unique()) == 1800
    assert not torch.isin(source.held_out()[:, 0], trained).any()


@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_loader_resumes_but_not_with_other_data(tmp_path, monkeypatch, noise):
    def train(seed):
        loader = DataLoader(Augmented(activations(2000, seed=seed), noise), 50, shuffle=True)
        return isotrope.train(activations=loader, out=tmp_path, **SMALL | {"tokens": 2560})

    def interrupt(_):
        raise KeyboardInterrupt

    stop_at(monkeypatch, 10, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(seed=0)
    with pytest.raises(InputError, match="other content"):
        train(seed=1)
    assert train(seed=0).tokens["trained_on"] == 2560


def test_task_texts_that_differ_only_past_the_context_are_one(tmp_path, trained):
    rng = random.Random(0)
    openings = [(" ".join(rng.choices(WORDS, k=40)), i % 2) for i in range(80)]
    rows = [{"text": f"{text} w{end}", "label": label} for text, label in openings for end in range(5)]
    config = isotrope.EvalConfig(
        tasks=write_rows(tmp_path / "a.jsonl", rows), metrics="sparse_probing", context=32, quiet=True
    )
    evaluator = Evaluator(config)
    list(evaluator.each({"sae": trained}))
    task = evaluator._context.as_read(load_tasks(config)[0])
    assert len({text[:100] for text in task.texts}) == len(task.texts) == 80
    assert [len(part) for part in task.classes["0"].values()] == [32, 8]


def test_of_a_document_that_has_been_added_to_only_the_new_pieces_are_scored(tmp_path, vocabulary):
    texts = books(20, 6000)
    write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    text = Contexts(Documents([str(tmp_path)]), vocabulary, 16, 1000, 0)
    trained = min(words_of(text.training(0))) // 2 - 1
    write_rows(tmp_path / "a.jsonl", [{"text": texts[trained] + " w100" * 9}])
    scoring = Contexts(Documents([str(tmp_path)]), vocabulary, 16, None, 0)
    assert scoring.unseen(10**6, TrainedOn([text.training_documents()])).tokens.size < 2500
