"""A comparison as table rows and as a sentence."""

import math

import numpy as np

from isotrope.reports.scores import MEANINGS, label_of
from isotrope.study.statistics import FEWEST_SEEDS, Comparison, Difference, sem

# A gap in L0 above this share makes a comparison one of sparsity too.
L0_GAP = 0.1


def title(comparison: Comparison) -> str:
    return f"{comparison.table}: {comparison.condition} against {comparison.baseline}"


def _number(value: float, pattern: str) -> str:
    return "–" if math.isnan(value) else format(value, pattern)


def table(comparison: Comparison) -> list[list[str]]:
    header = [
        "Metric",
        comparison.baseline,
        comparison.condition,
        "Δ",
        "95% interval of Δ, unadjusted",
        "%Δ",
        "p",
        "Holm p",
    ]
    return [header, *map(_row, comparison.tested + comparison.described)]


def _row(each: Difference) -> list[str]:
    digits = ".1f" if each.key == "l0" else ".3f"
    low, high = each.interval
    return [
        label_of(each.key) + {"Higher": " ↑", "Lower": " ↓"}.get(MEANINGS.get(each.key, [""])[0], ""),
        *(f"{side.mean():{digits}} ± {_number(sem(side), digits)}" for side in (each.before, each.after)),
        f"{each.mean:+{digits}}",
        ("too few seeds" if each.seeds < FEWEST_SEEDS else "–")
        if math.isnan(low)
        else f"[{low:+{digits}}, {high:+{digits}}]",
        _number(each.percent / 100, "+.1%"),
        _number(each.p, ".2g"),
        _number(each.adjusted_p, ".2g") + (" *" if each.detected else ""),
    ]


def verdict(comparison: Comparison) -> str:
    seeds = comparison.seeds
    if seeds < FEWEST_SEEDS or not comparison.tested:
        return (
            f"There are too few seeds to tell: {seeds} finished, and a test needs {FEWEST_SEEDS}."
            + _sparsity(comparison)
        )
    parts = []
    changes = [
        f"{'raises' if each.mean > 0 else 'lowers'} {_name(each)} by {abs(each.mean):.3f}"
        for each in comparison.tested
        if each.detected
    ]
    if changes:
        parts.append(_listed(changes, "and"))
    if level := [
        _name(each) for each in comparison.tested if not each.detected and each.seeds >= FEWEST_SEEDS
    ]:
        parts.append(f"makes no detectable difference to {_listed(level, 'or')}")
    if scarce := [_name(each) for each in comparison.tested if each.seeds < FEWEST_SEEDS]:
        parts.append(f"has too few seeds for {_listed(scarce, 'and')}")
    over = f"Over {seeds} seeds ({len(comparison.pairs)} pairs)"
    return f"{over}, {comparison.condition} {', and '.join(parts)}.{_sparsity(comparison)}"


def _sparsity(comparison: Comparison) -> str:
    l0 = np.array([[side.value("l0") for side in pair] for pair in comparison.pairs], float).reshape(-1, 2)
    if not (abs(l0[:, 1] - l0[:, 0]) > L0_GAP * l0[:, 0]).any():
        return ""
    sides = "L0 {:.0f} and {:.0f}".format(*l0.mean(0))
    return f" The two sides are not equally sparse ({sides}), which alone can move every metric."


def _name(difference: Difference) -> str:
    label = label_of(difference.key).split(",")[0].replace("Rise", "The rise")
    return label if label[1:2].isupper() else label[0].lower() + label[1:]


def _listed(items: list[str], joiner: str) -> str:
    return f" {joiner} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
