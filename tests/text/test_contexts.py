import numpy as np
import pytest
from tiny import write_rows

from isotrope import InputError
from isotrope.activations.models import ModelFiles
from isotrope.text.contexts import Contexts
from isotrope.text.documents import Documents
from isotrope.text.held_out import TrainedOn


@pytest.fixture(scope="module")
def vocabulary(tiny_models):
    return ModelFiles(str(tiny_models["neox"])).vocabulary


def contexts(path, vocabulary, seed=0):
    return Contexts(Documents([str(path)]), vocabulary, 16, 1000, seed)


def test_seed_and_epoch_fix_the_order(corpus, vocabulary):
    first, again, other = (
        np.stack(list(contexts(corpus, vocabulary, seed).training(0))) for seed in (0, 0, 1)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first[:50], other[:50])
    assert not np.array_equal(first[0], next(contexts(corpus, vocabulary).training(1)))
    assert (first[:, 0] == 0).all()


def test_no_copy_of_a_held_out_document_is_trained_on(tmp_path, vocabulary):
    text = contexts(
        write_rows(tmp_path / "a.jsonl", [{"text": f"w{i} " * 30} for i in range(100)] * 2), vocabulary
    )
    held_out = set(text.held_out(16).tokens.flat) - {0}
    for epoch in 0, 1:
        trained = np.concatenate(list(text.training(epoch)))
        assert not held_out & set(trained)
        assert np.count_nonzero(trained) == (100 - len(held_out)) * 60
    assert set(text.unseen(10**6, TrainedOn([text.training_documents()])).tokens.flat) - {0} == held_out


def test_chats_go_through_the_template(vocabulary):
    assert vocabulary.encode([[{"role": "user", "content": "w7"}]])[0].tolist() == [2, 9]


def test_foreign_token_ids_are_refused(vocabulary):
    with pytest.raises(InputError, match="vocabulary"):
        vocabulary.encode([np.array([5, 500])])
