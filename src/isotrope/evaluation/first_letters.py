"""Prompts that ask for a word's first letter, and probes that find it in the model (Chanin et al., 2024)."""

import re
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from threadpoolctl import threadpool_limits
from torch import Tensor

from isotrope.analysis.spelling import Speller
from isotrope.text.vocabulary import Vocabulary

LETTERS, SOLVED_LINES, TEST_SHARE = len(ascii_uppercase), 10, 0.2
FEWEST_WORDS = 20 * LETTERS
EPOCHS, FIRST_RATE, LAST_RATE = 50, 1e-2, 1e-5
# NumPy's and PyTorch's threads both spin while they wait, and starve each other when they take turns.
one_blas_thread = threadpool_limits.wrap(1, "blas")


class Words(NamedTuple):
    """Each prompt ends at its word."""

    prompts: list[np.ndarray]
    letters: np.ndarray


def word_prompts(vocabulary: Vocabulary, seed: int) -> list[Words]:
    """For training, for testing, and the latter's words in new prompts. Empty if there are too few words."""
    speller, rng = Speller(vocabulary.tokenizer), np.random.default_rng([seed, 2])
    spelled = map(speller.spell, range(min(len(vocabulary.tokenizer or ()), vocabulary.size)))
    letter_of = {
        token: ascii_uppercase.index(match[1].upper())
        for token, text in enumerate(spelled)
        if (match := re.fullmatch(" ?([A-Za-z])[A-Za-z]*", text))
    }
    if len(words := rng.permutation(list(letter_of))) < FEWEST_WORDS:
        return []
    # After another token, since some tokenizers begin a text with a space.
    texts = "\n", *(f" has the first letter: {letter}" for letter in ascii_uppercase)
    newline, *answers = (ids[1:].tolist() for ids in vocabulary.encode([f"a{text}" for text in texts]))

    def asked(queries: np.ndarray, examples: np.ndarray) -> Words:
        prompts = []
        for word in queries.tolist():
            drawn = rng.choice(examples, SOLVED_LINES + 1, replace=False).tolist()
            solved = [each for each in drawn if each != word][:SOLVED_LINES]
            lines = (token for each in solved for token in (*newline, each, *answers[letter_of[each]]))
            prompts.append(np.array([vocabulary.padding, *lines, *newline, word]))
        return Words(prompts, np.array([letter_of[word] for word in queries.tolist()]))

    test, train = np.split(words, [round(TEST_SHARE * len(words))])
    return [asked(train, train), asked(test, test), asked(test, words)]


def letter_probes(
    x: np.ndarray | sparse.csr_array, letters: np.ndarray, batch: int, l2: float, l1: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """[d, letters] weights and their biases, of each letter against the rest with the two weighted alike.

    It is Adam for a fixed time, since where that stops is part of SAEBench's figure.
    """
    rng, (count, d) = np.random.default_rng([seed, 3]), x.shape
    is_letter = letters[:, None] == np.arange(LETTERS)
    loss_weights = np.where(is_letter, count / is_letter.sum(0).clip(1) - 1, 1).astype(np.float32) / LETTERS
    # The last row is the biases.
    weights, gradient, exp_avg, exp_avg_sq = torch.zeros(4, d + 1, LETTERS)
    steps = torch.zeros(())
    state: Any = [weights], [gradient], [exp_avg], [exp_avg_sq], [], [steps]
    options: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
    w, g = weights.numpy(), gradient.numpy()
    for rate in np.geomspace(FIRST_RATE, LAST_RATE, EPOCHS + 1)[:-1]:
        for rows in np.array_split(rng.permutation(count), range(batch, count, batch)):
            own = x[rows]
            chances = 0.5 + 0.5 * np.tanh(0.5 * (own @ w[:-1] + w[-1]))
            d_logits = (chances - is_letter[rows]) * loss_weights[rows] / len(rows)
            g[:-1], g[-1] = own.T @ d_logits, d_logits.sum(0)
            if l1:
                g[:-1] += l1 / LETTERS * np.sign(w[:-1])
            steps += 1
            torch._fused_adam_(*state, lr=rate, weight_decay=l2, **options)
    return w[:-1], w[-1]


def f1(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    return 2 * (predicted & true).sum(0) / (predicted.sum(0) + true.sum(0)).clip(1)


@dataclass
class FirstLetters:
    """What all SAEs of one layer share."""

    x: list[Tensor]  # at the words of `word_prompts`, without excluded tokens
    letters: list[np.ndarray]
    directions: np.ndarray  # [d, letters] of the probes, of norm 1
    f1: np.ndarray  # [letters] theirs
    found: np.ndarray  # for each test word, whether its letter's probe fires

    @classmethod
    @one_blas_thread
    def of(cls, x: list[Tensor], letters: list[np.ndarray], seed: int) -> Self:
        weights, biases = letter_probes(x[0].cpu().numpy(), letters[0], batch=64, l2=1e-4, l1=0, seed=seed)
        fires, true = x[1].cpu().numpy() @ weights + biases > 0, letters[1][:, None] == np.arange(LETTERS)
        return cls(x, letters, weights / np.linalg.norm(weights, axis=0), f1(fires, true), fires[true])
