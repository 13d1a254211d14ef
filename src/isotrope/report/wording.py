"""A comparison as table rows and as a sentence."""

import math

from isotrope.report.scores import LABELS
from isotrope.study.statistics import FEWEST_PAIRS, Comparison, Difference, sem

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
        "95% interval of Δ",
        "%Δ",
        "p",
        "Holm p",
    ]
    return [header, *map(_row, comparison.tested + comparison.described)]


def _row(each: Difference) -> list[str]:
    digits = ".1f" if each.key == "l0" else ".3f"
    low, high = each.interval
    return [
        LABELS[each.key],
        *(f"{side.mean():{digits}} ± {_number(sem(side), digits)}" for side in (each.before, each.after)),
        f"{each.mean:+{digits}}",
        "–" if math.isnan(low) else f"[{low:+{digits}}, {high:+{digits}}]",
        _number(each.percent / 100, "+.1%"),
        _number(each.p, ".2g"),
        _number(each.adjusted_p, ".2g") + (" *" if each.detected else ""),
    ]


def verdict(comparison: Comparison) -> str:
    pairs = len(comparison.pairs)
    if pairs < FEWEST_PAIRS or not comparison.tested:
        return f"There are too few pairs to tell: {pairs} finished, and a test needs {FEWEST_PAIRS}."
    parts = []
    changes = [
        f"{'raises' if each.mean > 0 else 'lowers'} {_name(each)} by {abs(each.mean):.3f}"
        for each in comparison.tested
        if each.detected
    ]
    if changes:
        parts.append(_listed(changes, "and"))
    if level := [
        _name(each) for each in comparison.tested if not each.detected and each.pairs >= FEWEST_PAIRS
    ]:
        parts.append(f"makes no detectable difference to {_listed(level, 'or')}")
    if scarce := [_name(each) for each in comparison.tested if each.pairs < FEWEST_PAIRS]:
        parts.append(f"has too few pairs for {_listed(scarce, 'and')}")
    sentence = f"Over {pairs} pairs, {comparison.condition} {', and '.join(parts)}."
    for l0 in comparison.differences(["l0"]):
        if (abs(l0.after - l0.before) > L0_GAP * l0.before).any():
            sides = f"L0 {l0.before.mean():.0f} and {l0.after.mean():.0f}"
            sentence += f" The two sides are not equally sparse ({sides}), which alone can move every metric."
    return sentence


def _name(difference: Difference) -> str:
    label = LABELS[difference.key].split(",")[0]
    return label if label[1].isupper() else label[0].lower() + label[1:]


def _listed(items: list[str], joiner: str) -> str:
    return f" {joiner} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
