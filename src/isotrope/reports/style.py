"""One look for all figures."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from isotrope.storage import replacing

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"
MARKERS = "osD^vP"
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    # Labels hold users' text, in which $ is no formula.
    "text.parse_math": False,
    "axes.formatter.useoffset": False,
}


@contextmanager
def drawing(path: Path, width: float, height: float, dpi: int = 130) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        with replacing(path) as partial:
            figure.savefig(partial, format="png", dpi=dpi)


def log_axis(axis: Any, formatter: Any, subs: tuple[float, ...]) -> None:
    """The default labels of a logarithmic axis are formulas, which this style does not draw."""
    axis.set_major_locator(LogLocator(subs=subs))
    axis.set_major_formatter(formatter)
    axis.set_minor_formatter(NullFormatter())
