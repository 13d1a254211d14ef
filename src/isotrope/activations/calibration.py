"""Measures a model once: its norm limit, and the fastest precision that keeps its activations right."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from isotrope.activations.coding import Coding
from isotrope.activations.exclusion import Exclusion
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.mixed_precision import FLOAT32, Precision
from isotrope.text.padding import lengths, typical_count
from isotrope.whitening import Moments, RowWhitener, Whitener, by_span, side_by_side

# The promise is 3%. The rest is a margin for text unlike the sample.
ERROR_LIMIT = 0.027
SAMPLE_TOKENS = 4096
# With fewer tokens per dimension, the sample's whitener is too rough to judge by.
TOKENS_PER_DIMENSION = 4
ROWS_AT_ONCE = 2048
# After the hook point: the mean KL divergence from float32's predictions, in nats, on this many tokens.
DIVERGENCE_LIMIT, DIVERGENCE_TOKENS = 1e-3, 2048


@dataclass(frozen=True)
class Calibration:
    exclusion: Exclusion
    median_norm: float
    precision: str
    error: float  # median, after whitening, against float32
    # Those that keep rows within the limit, the smallest first. Each has its error and the model's together.
    codings: list[tuple[Coding, float]]

    @property
    def in_floats(self) -> Coding:
        """For rows that are scored on."""
        return next(coding for coding, _ in self.codings if not coding.whitener)


def whitened_error(x: Tensor, exact: Tensor, whitener: RowWhitener) -> float:
    """The median over rows, in the span where that is worst."""
    pairs = zip(by_span(whitener, x), by_span(whitener, exact), strict=True)
    return max(_median_error(found, right, own) for (own, found), (_, right) in pairs)


def _median_error(x: Tensor, exact: Tensor, whitener: Whitener) -> float:
    matrix, errors = whitener.matrix.T.to(exact), []
    for rows, right in zip(x.split(ROWS_AT_ONCE), exact.split(ROWS_AT_ONCE), strict=True):
        wrong = (rows.float() - right) @ matrix
        errors.append(wrong.norm(dim=1) / whitener.whiten(right).norm(dim=1))
    return float(torch.cat(errors).median().nan_to_num(math.inf))


def calibrate(
    hooked: HookedModel, contexts: Tensor, max_norm_ratio: float | None, ladder: Sequence[Precision] | None
) -> Calibration:
    """Finds the first precision of `ladder` that suffices. None rules out all 16-bit numbers."""
    hooked.use(FLOAT32)
    layout, special = hooked.layout, tuple(sorted(set(hooked.files.vocabulary.special)))
    wanted = 1.1 * max(SAMPLE_TOKENS, TOKENS_PER_DIMENSION * layout.widest_span)
    tokens = contexts[: math.ceil(wanted / typical_count(contexts, hooked.files.vocabulary.padding))]
    exact, ids = hooked.read_rows(tokens), tokens[hooked.unpadded(tokens)].to(hooked.device)
    exclusion = Exclusion.calibrated(layout.targets(exact), ids, special, max_norm_ratio, layout.sources)
    kept, _ = exclusion.apply(exact, ids, layout)
    exact = exact[kept]
    median = float(exclusion.in_units(layout.targets(exact)).norm(dim=1).median())
    is_constant = any((exact[:, span.columns] == exact[:1, span.columns]).all() for span in layout.spans)
    if ladder is None or len(exact) < 2 * layout.widest_span or is_constant:
        return Calibration(exclusion, median, FLOAT32.name, 0.0, [(Coding(torch.float32), 0.0)])
    whitener = side_by_side(
        Whitener.pca(Moments.of(exact[:, span.columns].split(ROWS_AT_ONCE))) for span in layout.spans
    )
    for precision in [*ladder, FLOAT32]:
        hooked.use(precision)
        x = exact if precision is FLOAT32 else hooked.read_rows(tokens)[kept]
        error = whitened_error(x, exact, whitener)
        if error <= ERROR_LIMIT and x.isfinite().all():
            break
    codings = []
    for coding in Coding.in_bytes(whitener), Coding(torch.float16), Coding(torch.float32):
        both = whitened_error(coding.decode(*coding.encode(x)), exact, whitener)
        if both <= ERROR_LIMIT or coding.dtype == torch.float32:
            codings.append((coding, both))
    return Calibration(exclusion, median, precision.name, error, codings)


@torch.no_grad()
def calibrate_later_blocks(hooked: HookedModel, contexts: Tensor, ladder: Sequence[Precision]) -> float:
    """Sets the first precision of `ladder` that keeps the model's predictions. Returns its divergence."""
    tokens = contexts[: max(DIVERGENCE_TOKENS // typical_count(contexts, hooked.files.vocabulary.padding), 1)]
    tokens = tokens[:, : lengths(tokens, hooked.files.vocabulary.padding).max()].to(hooked.device)
    x = hooked.read(tokens)
    rows = zip(tokens.split(1), hooked.layout.targets(x).split(1), hooked.kept(x, tokens)[0], strict=True)
    sums, count = dict.fromkeys(ladder, 0.0), 0
    for ids, value, kept in rows if ladder else ():
        hooked.use(hooked.precision, FLOAT32)
        exact, count = hooked.logits(ids, value)[0, kept].log_softmax(-1), count + int(kept.sum())
        for precision in ladder:
            hooked.use(hooked.precision, precision)
            logs = hooked.logits(ids, value)[0, kept].log_softmax(-1)
            sums[precision] += float(((exact - logs) * exact.exp()).sum())
    chosen = next((each for each in ladder if count and sums[each] / count <= DIVERGENCE_LIMIT), FLOAT32)
    hooked.use(hooked.precision, chosen)
    return sums.get(chosen, 0.0) / max(count, 1)
