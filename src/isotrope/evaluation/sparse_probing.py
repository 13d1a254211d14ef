"""Sparse probing: how well the k latents that differ most between two classes tell them apart."""

import warnings
from collections.abc import Iterator

import numpy as np
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from isotrope.evaluation.intervals import Draws, mean_of
from isotrope.evaluation.pooling import PooledLatents
from isotrope.evaluation.prepared import Binary, PreparedTask

KS = 1, 2, 5


def sparse_probing(prepared: PreparedTask, latents: PooledLatents) -> Iterator[tuple[str, dict[str, Draws]]]:
    """The latents' scale decides which are picked, and how hard the probe's L2 penalty bites."""
    problems = [each for row in prepared.classes for each in row]
    differences = latents.mean_differences([each.train for each in problems])
    deviations = latents.deviations([each.train for each in problems])
    # SAEBench's key is for the scale at which each raw-space decoder row has norm 1.
    scales = {
        "": latents.norms,
        "_scale_free": np.divide(1, deviations, out=np.zeros_like(deviations), where=deviations > 0),
    }
    if not np.allclose(latents.training_scale, latents.norms, rtol=1e-4):
        scales["_training_scale"] = latents.training_scale

    figures: dict[str, Draws] = {}
    for suffix, scale in scales.items():
        scale = np.broadcast_to(scale, differences.shape)
        best = np.argsort(-np.abs(differences * scale), axis=1, kind="stable")[:, : max(KS)]
        pooled = latents.columns(best)
        accuracies = np.array(
            [
                prepared.accuracy(
                    each.test,
                    _predictions(
                        each, pooled(each.train.texts, top) * by[top], pooled(each.test.texts, top) * by[top]
                    ),
                )
                for each, top, by in zip(problems, best, scale, strict=True)
            ]
        ).reshape(prepared.seeds, len(prepared.task.classes), len(KS), -1)
        figures |= prepared.over_seeds(
            [
                {f"sae_top_{k}_test_accuracy{suffix}": mean_of(list(seed[:, i])) for i, k in enumerate(KS)}
                for seed in accuracies
            ]
        )
    same = {f"sae_top_{k}_test_accuracy_training_scale": figures[f"sae_top_{k}_test_accuracy"] for k in KS}
    yield prepared.task.name, same | figures


def _predictions(problem: Binary, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    # scikit-learn's own solver, because where it stops is part of SAEBench's figure.
    with warnings.catch_warnings(), config_context(assume_finite=True, skip_parameter_validation=True):
        warnings.simplefilter("ignore", ConvergenceWarning)
        probes = [LogisticRegression(max_iter=1000).fit(train[:, :k], problem.train.labels) for k in KS]
    return np.array(
        [test[:, :k] @ probe.coef_[0] + probe.intercept_[0] > 0 for k, probe in zip(KS, probes, strict=True)]
    )
