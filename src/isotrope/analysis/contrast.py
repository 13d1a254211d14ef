"""`isotrope.contrast`: the latents that tell two sets of texts apart."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from isotrope.analysis.display import SHOWN_ROWS, Shown
from isotrope.analysis.encoding import encode
from isotrope.analysis.opening import Loaded, name_of, open_with_model
from isotrope.analysis.passages import checked_items, checked_texts
from isotrope.commands.given import Given
from isotrope.config import ContrastConfig, EncodeConfig
from isotrope.errors import InputError
from isotrope.media.medium import Medium
from isotrope.text.pieces import key_of

LEVEL = 0.05


class Difference(NamedTuple):
    latent: int
    auc: float  # the chance that it is higher on a text of the first set than on one of the second
    cohens_d: float
    mean: tuple[float, float]  # in the two sets
    share: tuple[float, float]  # of their texts on which it fires
    p: float  # corrected for all latents


class Contrast(Shown, Sequence[Difference]):
    """A `Difference` for each latent that fired, the largest effect first."""

    def __init__(self, differences: list[Difference], sizes: tuple[int, int]) -> None:
        self._differences, self.sizes = differences, sizes

    def __len__(self) -> int:
        return len(self._differences)

    def __getitem__(self, index: Any) -> Any:
        return self._differences[index]

    @property
    def significant(self) -> list[Difference]:
        return [each for each in self if each.p <= LEVEL]

    def _parts(self) -> Iterable[Any]:
        yield (
            "{:,} texts against {:,}: ".format(*self.sizes)
            + f"{len(self.significant):,} latents differ at p ≤ {LEVEL}, corrected for all latents."
        )
        rows = (
            [*each[:3], "{:.3g}, {:.3g}".format(*each.mean), "{:.0%}, {:.0%}".format(*each.share), each.p]
            for each in self[: SHOWN_ROWS // 2]
        )
        yield [["Latent", "AUC", "Cohen's d", "Means", "Fires in", "p"], *rows]


def _ranks_over_zero(values: sparse.csr_array) -> sparse.csr_array:
    """[latents, texts]: each text's mid-rank for each latent, less that of a text on which it is 0."""
    texts, counts = values.shape[1], np.diff(values.indptr)
    latents = np.repeat(np.arange(len(counts)), counts)
    order = np.lexsort((values.data, latents))
    ties = (
        np.cumsum((np.diff(values.data[order], prepend=np.nan) != 0) | (np.diff(latents, prepend=-1) != 0))
        - 1
    )
    within = np.arange(len(order)) - values.indptr[latents] + 1
    middle = (np.bincount(ties, within) / np.bincount(ties))[ties]
    zeros, negatives = (texts - counts)[latents], np.bincount(latents, values.data < 0, len(counts))[latents]
    ranks = np.empty(len(order))
    ranks[order] = middle + zeros * (values.data[order] > 0) - (negatives + (zeros + 1) / 2)
    return sparse.csr_array((ranks, values.indices, values.indptr), values.shape)


def differences(pooled: sparse.csr_array, first: int, permutations: int, seed: int) -> list[Difference]:
    """Between the `first` rows and the others: Mann and Whitney's test, with Westfall and Young's correction.

    A latent's p is the share of random relabellings in which any latent differs as much. That is exact for
    any distribution, where a t-test fails on latents that fire on a few texts.
    """
    texts, fired = pooled.shape[0], np.unique(pooled.indices)
    values = sparse.csr_array(pooled[:, fired].T, dtype=np.float64)
    values.eliminate_zeros()
    ranks, sizes = _ranks_over_zero(values), np.array([first, texts - first])
    centre = ranks.sum(1) / texts
    spread = np.sqrt((ranks.power(2).sum(1) / texts - centre**2).clip(1e-9))

    def shifts(labels: np.ndarray) -> np.ndarray:
        """[latents, labellings]: the first set's sum of ranks, less what chance gives."""
        return ranks @ labels - first * centre[:, None]

    labels, rng, extremes = (np.arange(texts) < first).astype(float), np.random.default_rng(seed), []
    for done in range(0, permutations, 64):
        relabelled = rng.permuted(np.tile(labels, (min(64, permutations - done), 1)), axis=1).T
        extremes.append(
            (np.abs(shifts(np.ascontiguousarray(relabelled))) / spread[:, None]).max(0, initial=0)
        )
    shift = shifts(labels[:, None])[:, 0]
    as_extreme = permutations - np.searchsorted(
        np.sort(np.concatenate(extremes)), np.abs(shift) / spread * (1 - 1e-9)
    )
    p, auc = (1 + as_extreme) / (1 + permutations), 0.5 + shift / sizes.prod()

    sets = np.stack([labels, 1 - labels], 1) / sizes
    means, shares = values @ sets, (values != 0) @ sets
    variance = (values.power(2) @ sets - means**2).clip(0) @ sizes / (texts - 2)
    with np.errstate(divide="ignore", invalid="ignore"):
        d = np.nan_to_num((means[:, 0] - means[:, 1]) / np.sqrt(variance), posinf=np.inf, neginf=-np.inf)
    return [
        Difference(
            int(fired[i]),
            float(auc[i]),
            float(d[i]),
            tuple(means[i].tolist()),
            tuple(shares[i].tolist()),
            float(p[i]),
        )  # type: ignore[arg-type]
        for i in np.lexsort((-np.abs(d), -np.abs(auc - 0.5).round(9)))
    ]


def contrast(
    sae: Given, texts: Any, others: Any, config: ContrastConfig | None = None, /, **options: Any
) -> Contrast:
    """The latents that differ between `texts` and `others`. `model` may be a loaded one."""
    loaded = Loaded.taken_from(options)
    config = ContrastConfig.of(config, options)
    sizes, (sae,), hooked = [0, 0], *open_with_model([(name_of(sae), sae)], config, loaded)
    checked = checked_items if isinstance(hooked.files.vocabulary, Medium) else checked_texts

    def distinct() -> Iterable[Any]:
        """A copy of a text is no further evidence."""
        for side, given in enumerate((texts, others)):
            seen = set[int]()
            for text in checked(given):
                if (key := key_of(text)) not in seen:
                    seen.add(key)
                    yield text
            sizes[side] = len(seen)
            if len(seen) < 2:
                raise InputError(f"each set needs two different texts, and set {side + 1} has {len(seen)}")

    shared = config.model_dump(include=set(EncodeConfig.model_fields), exclude_unset=True)
    shared |= loaded._asdict() if loaded.model is not None else {}
    parts = [each.pooled(config.pool) for each in encode(sae, distinct(), **shared, stream=True)]
    found = differences(sparse.vstack(parts, format="csr"), sizes[0], config.permutations, config.seed)
    return Contrast(found, (sizes[0], sizes[1]))
