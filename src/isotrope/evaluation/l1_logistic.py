"""Logistic regression with an L1 penalty on a few features, solved to its optimum by Newton's method."""

import numpy as np

from isotrope.kernels.cpu.numba_tools import serial

MOST_STEPS, MOST_SWEEPS, TOLERANCE = 100, 200, 1e-9


@serial
def _objective(x: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: float) -> float:
    total = penalty * np.abs(weights[:-1]).sum()
    for i in range(len(x)):
        margin = _dot(x[i], weights) * (1 if labels[i] else -1)
        total += max(-margin, 0) + np.log1p(np.exp(-abs(margin)))
    return total


@serial
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@serial
def _newton_step(x: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: float) -> np.ndarray:
    """The minimum of the quadratic model plus the penalty, one coordinate at a time."""
    count = len(weights)
    gradient, hessian, step = np.zeros(count), np.zeros((count, count)), np.zeros(count)
    for i in range(len(x)):
        chance = 0.5 + 0.5 * np.tanh(0.5 * _dot(x[i], weights))
        for a in range(count):
            gradient[a] += (chance - labels[i]) * x[i, a]
            for b in range(count):
                hessian[a, b] += chance * (1 - chance) * x[i, a] * x[i, b]
    for _ in range(MOST_SWEEPS):
        for a in range(count):
            curvature = hessian[a, a] + 1e-12
            free = weights[a] + step[a] - (gradient[a] + _dot(hessian[a], step)) / curvature
            shrunk = max(abs(free) - (a < count - 1) * penalty / curvature, 0)
            step[a] = np.sign(free) * shrunk - weights[a]
    return step


@serial
def fit(x: np.ndarray, labels: np.ndarray, penalty: float, weights: np.ndarray) -> np.ndarray:
    """Minimises Σ loss + penalty·‖w‖₁ from these weights on. x's last column is 1, and has no penalty."""
    best = _objective(x, labels, weights, penalty)
    for _ in range(MOST_STEPS):
        before = best
        step = _newton_step(x, labels, weights, penalty)
        for _ in range(30):
            found = _objective(x, labels, weights + step, penalty)
            if found <= best:
                weights = weights + step
                best = found
                break
            step = step / 2
        if before - best <= TOLERANCE * len(x):
            break
    return weights
