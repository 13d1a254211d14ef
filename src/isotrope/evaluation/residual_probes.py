"""SAEBench's linear probes on the pooled residual. They do not depend on any SAE."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import prange

from isotrope.evaluation.tasks import Problem
from isotrope.kernels.cpu.numba_tools import cached_jit, match_threads

EPOCHS = 20
# The batch size decides how biased SCR's probe gets, so it is part of the metric.
BATCH = 16
LEARNING_RATE, L1, WEIGHT_DECAY = np.float32(1e-3), np.float32(1e-3), np.float32(0.01)


class Probe(NamedTuple):
    weight: np.ndarray  # [d]
    bias: float


def train_probes(
    x: np.ndarray, problems: Sequence[tuple[Problem, Problem]], rng: np.random.Generator
) -> list[Probe]:
    """One probe per (training, test) problem, each from the first epoch with the best test accuracy."""
    match_threads()
    rows = np.pad(x, ((0, 0), (0, 1)), constant_values=1).astype(np.float32)
    initial = (rng.uniform(-1, 1, (len(problems), rows.shape[1])) / np.sqrt(x.shape[1])).astype(np.float32)
    sizes = np.array([len(train.texts) for train, _ in problems])
    texts = np.zeros((len(problems), EPOCHS, sizes.max()), np.int32)
    labels = np.zeros(texts.shape, bool)
    for i, (train, _) in enumerate(problems):
        order = np.stack([rng.permutation(sizes[i]) for _ in range(EPOCHS)])
        texts[i, :, : sizes[i]], labels[i, :, : sizes[i]] = train.texts[order], train.labels[order]
    history = np.empty((len(problems), EPOCHS, rows.shape[1]), np.float32)
    _adamw(rows, texts, labels, sizes, initial, history)
    probes = []
    for epochs, (_, test) in zip(history, problems, strict=True):
        best = epochs[((epochs @ rows[test.texts].T > 0) == test.labels).sum(1).argmax()]
        probes.append(Probe(best[:-1], float(best[-1])))
    return probes


@cached_jit(parallel=True)
def _adamw(
    rows: np.ndarray,
    texts: np.ndarray,
    labels: np.ndarray,
    sizes: np.ndarray,
    initial: np.ndarray,
    history: np.ndarray,
) -> None:
    for probe in prange(len(initial)):
        _train(rows, texts[probe], labels[probe], sizes[probe], initial[probe].copy(), history[probe])


@cached_jit(fastmath=True, error_model="numpy")
def _train(
    rows: np.ndarray, texts: np.ndarray, labels: np.ndarray, size: int, w: np.ndarray, history: np.ndarray
) -> None:
    """The last column of `rows` is 1, so the last weight is the bias."""
    mean, square, gradient = np.zeros_like(w), np.zeros_like(w), np.zeros_like(w)
    step = 0
    for epoch in range(EPOCHS):
        for start in range(0, size, BATCH):
            stop = min(start + BATCH, size)
            for i in range(len(w)):
                gradient[i] = L1 * np.sign(w[i])
            gradient[-1] = 0
            for j in range(start, stop):
                row, logit = rows[texts[epoch, j]], np.float32(0)
                for i in range(len(w)):
                    logit += w[i] * row[i]
                share = np.float32((0.5 + 0.5 * np.tanh(0.5 * logit) - labels[epoch, j]) / (stop - start))
                for i in range(len(w)):
                    gradient[i] += share * row[i]
            step += 1
            rate, root = np.float32(LEARNING_RATE / (1 - 0.9**step)), np.float32(np.sqrt(1 - 0.999**step))
            for i in range(len(w)):
                mean[i] += np.float32(0.1) * (gradient[i] - mean[i])
                square[i] += np.float32(0.001) * (gradient[i] * gradient[i] - square[i])
                w[i] -= LEARNING_RATE * WEIGHT_DECAY * w[i] + rate * mean[i] / (
                    np.sqrt(square[i]) / root + np.float32(1e-8)
                )
        history[epoch] = w
