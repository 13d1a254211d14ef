"""Spectra as a table and as a figure."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.ticker import EngFormatter, StrMethodFormatter

from isotrope.reports.style import drawing, log_axis
from isotrope.reports.text import aligned
from isotrope.whitening.spectrum import Spectrum


class Spectra(dict[str, Spectrum]):
    """It prints as two tables."""

    def __str__(self) -> str:
        header = ["", "Size", "Condition number", "Effective rank", "Largest share"]
        shapes, errors = [], []
        for name, each in self.items():
            figures = f"{each.condition_number:,.0f}", f"{each.effective_rank:.0f}"
            shapes.append(
                [name, str(len(each.variances)), *figures, f"{each.variances[0] / sum(each.variances):.1%}"]
            )
            errors.append(
                [
                    name,
                    *(
                        f"{n:,}: {error:.2f}"
                        for n, error in zip(each.tokens, each.held_out_error, strict=True)
                    ),
                ]
            )
        columns = max(map(len, errors))
        errors = [row + [""] * (columns - len(row)) for row in errors]
        title = "By tokens fitted on, the distance from 1 of the whitened held-out eigenvalues (RMS):"
        return f"{aligned([header, *shapes])}\n\n{title}\n{aligned(errors)}"


def draw(path: Path, spectra: dict[str, Spectrum]) -> None:
    with drawing(path, 11, 3.8) as figure:
        left, right = figure.subplots(1, 2)
        colours = colormaps["viridis"](np.linspace(0, 0.9, len(spectra)))
        for (name, each), colour in zip(spectra.items(), colours, strict=True):
            variances = np.array(each.variances)
            left.loglog(
                np.arange(1, len(variances) + 1), variances / variances.mean(), color=colour, label=name
            )
            right.loglog(each.tokens, each.held_out_error, color=colour, marker=".")
        left.set(xlabel="principal component", ylabel="variance over the mean variance")
        right.set(
            xlabel="tokens that the whitener was fitted on",
            ylabel="held-out eigenvalues' distance from 1 (RMS)",
        )
        for axis, subs in (left.xaxis, (1,)), (left.yaxis, (1,)), (right.yaxis, (1, 1.5, 2, 3, 5, 7)):
            log_axis(axis, StrMethodFormatter("{x:g}"), subs)
        log_axis(right.xaxis, EngFormatter(sep=""), (1, 3))
        figure.legend(loc="outside right center", ncols=1 + len(spectra) // 16)
