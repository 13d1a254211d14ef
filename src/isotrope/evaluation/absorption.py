"""Feature absorption: a letter's own latents are silent on a word, and others carry its direction."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from isotrope.evaluation.first_letters import FirstLetters, f1, letter_probes, one_blas_thread
from isotrope.evaluation.intervals import Draws, mean_of, resample_weights
from isotrope.evaluation.pooling import unit_latents
from isotrope.sae import SAE

LEAST_F1, FEWEST_LETTERS = 0.6, 20
MOST_MAIN, LEAST_GAIN = 10, 0.03
# Of an absorbing latent with the probe, and of the absorbers in the word's projection on the probe.
LEAST_COSINE, LEAST_COSINE_IF_FULL, LEAST_SHARE, MOST_ABSORBERS = 0.1, 0.025, 0.4, 3


@one_blas_thread
def absorption(sae: SAE, words: FirstLetters, seed: int) -> dict[str, Draws] | str:
    """The figures, or why there are none."""
    if len(letters := np.flatnonzero(words.f1 > LEAST_F1)) < FEWEST_LETTERS:
        return f"probes find only {len(letters)} first letters at this layer, and it takes {FEWEST_LETTERS}"
    train, test, again = (unit_latents(sae, x) for x in words.x)
    weights, _ = letter_probes(train, words.letters[0], batch=4096, l2=1e-6, l1=0.01, seed=seed)
    decoder, rng = sae.W_dec.detach().cpu().numpy(), np.random.default_rng([seed, 4])
    cosines = decoder @ words.directions / np.linalg.norm(decoder, axis=1, keepdims=True).clip(1e-12)
    projections, by_column = words.x[2].cpu().numpy() @ words.directions, (train.tocsc(), test.tocsc())
    fractions, full, splits = [], [], []
    for letter in letters:
        candidates = np.argsort(-weights[:, letter], kind="stable")[:MOST_MAIN]
        seen, unseen = (each[:, candidates].toarray() for each in by_column)
        main = candidates[: _main_count(seen, unseen, words.letters[0] == letter, words.letters[1] == letter)]
        rows = np.flatnonzero((words.letters[2] == letter) & words.found)
        fraction, is_full = of_words(
            again[rows].toarray(), main, cosines[:, letter], projections[rows, letter]
        )
        resampled = resample_weights(len(rows), rng) / len(rows)
        fractions.append(resampled @ fraction)
        full.append(resampled @ is_full)
        splits.append(len(main))
    return {
        "mean_absorption_fraction_score": mean_of(fractions),
        "mean_full_absorption_score": mean_of(full),
        "mean_num_split_features": resample_weights(len(splits), rng) @ splits / len(splits),
    }


def _main_count(train: np.ndarray, test: np.ndarray, is_letter: np.ndarray, truth: np.ndarray) -> int:
    """How many of the first columns each raise a probe's F1 by enough."""
    weights, best = len(train) / (2 * np.where(is_letter, is_letter.sum(), (~is_letter).sum())), -np.inf
    for k in range(1, train.shape[1] + 1):
        # The many words on which none of them fires count as one row for each class.
        fires = train[:, :k].any(1)
        silent = [weights[~fires & (is_letter == side)].sum() for side in (False, True)]
        rows = np.vstack([train[fires, :k], np.zeros((2, k))]), np.r_[is_letter[fires], False, True]
        probe = LogisticRegression(max_iter=500).fit(*rows, np.r_[weights[fires], silent])
        if (score := f1(probe.decision_function(test[:, :k]) > 0, truth)) <= best + LEAST_GAIN:
            return k - 1
        best = float(score)
    return train.shape[1]


def of_words(
    latents: np.ndarray, main: np.ndarray, cosines: np.ndarray, projections: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each word: the absorbed share of its projection on the probe, and whether that is all of it."""
    along = latents * cosines
    own, strongest = along[:, main].sum(1), along.argmax(1)
    may_absorb = (cosines >= LEAST_COSINE) & ~np.isin(np.arange(len(cosines)), main)
    absorbed = np.sort(along[:, may_absorb].clip(0), axis=1)[:, -MOST_ABSORBERS:].sum(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        taken = np.minimum(absorbed, projections - own)
        fraction = np.where(own <= 0, 1, (taken / (taken + own)).clip(0, 1))
        is_absorbed = (own < projections) & (absorbed / projections >= LEAST_SHARE)
        is_large = (projections >= 0) & (along.max(1) / projections >= LEAST_SHARE)
    is_full = (latents[:, main] < 1e-8).all(1) & (cosines[strongest] >= LEAST_COSINE_IF_FULL) & is_large
    return np.where(is_absorbed, fraction, 0), is_full
