"""Sparse probing as sae-probes does it: on a text's last token, with an L1 penalty chosen by validation."""

import numpy as np
from scipy import sparse, stats

from isotrope.evaluation.intervals import RESAMPLES, Draws, ratio
from isotrope.evaluation.sparse_probing import KS

# The inverses of scikit-learn's C. Of those that validate best, the first is taken.
PENALTIES = np.logspace(-5, 5, 10)
MOST_VALIDATING, EPSILON = 100, 1e-6


def sae_probes(
    latents: sparse.csr_array, labels: np.ndarray, training: int, rng: np.random.Generator
) -> dict[str, Draws]:
    """Of [texts, width] latents, whose first rows are for training."""
    best = ranked(latents[:training], labels[:training])[: max(KS)]
    x, figures = latents[:, best].toarray().astype(float), dict[str, Draws]()
    for k in KS:
        own = np.column_stack([x[:, :k], np.ones(len(x))])
        scores = own[training:] @ _probe(own[:training], labels[:training])
        figures |= {
            f"sae_probes_top_{k}_test_{name}": each
            for name, each in _figures(scores, labels[training:], rng).items()
        }
    return figures


def ranked(latents: sparse.csr_array, labels: np.ndarray) -> np.ndarray:
    """By the difference of the classes' means, over the latent's mean size where it fires."""
    difference = np.where(labels, 1 / labels.sum(), -1 / (~labels).sum()) @ latents
    size = abs(latents).sum(0) / ((latents != 0).sum(0) + EPSILON)
    return np.argsort(-np.abs(difference) / (size + EPSILON), kind="stable")


def _probe(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    from isotrope.evaluation.l1_logistic import fit

    cut, path = len(x) - min(len(x) // 5, MOST_VALIDATING), [np.zeros(x.shape[1])]
    # From the strongest penalty down, each starts near its optimum.
    for penalty in PENALTIES[::-1]:
        path.insert(0, fit(x[:cut], labels[:cut], penalty, path[0]))
    rank_sums = stats.rankdata(np.array(path[:-1]) @ x[cut:].T, axis=1) @ labels[cut:]
    return fit(x, labels, PENALTIES[chosen := rank_sums.argmax()], path[chosen])


def _figures(scores: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> dict[str, Draws]:
    """Test texts are resampled within their class. For the AUC that spread is DeLong's."""
    sides = np.sort(scores[labels]), np.sort(scores[~labels])
    sizes = np.array(list(map(len, sides)))
    right = np.array([(sides[0] > 0).sum(), (sides[1] <= 0).sum()])
    right = np.vstack([right, rng.binomial(sizes, right / sizes, (RESAMPLES, 2))])
    called = right + (sizes - right)[:, ::-1]
    # For each text, the share of the other class that scores below it.
    below = [
        (np.searchsorted(other, own, "left") + np.searchsorted(other, own, "right")) / (2 * len(other))
        for own, other in (sides, sides[::-1])
    ]
    deviation = sum(each.var() / len(each) for each in below) ** 0.5
    return {
        "accuracy": right.sum(1) / sizes.sum(),
        "auc": (below[0].mean() + deviation * np.r_[0, rng.standard_normal(RESAMPLES)]).clip(0, 1),
        "f1": ratio(2 * right, sizes + called) @ sizes / sizes.sum(),
    }
