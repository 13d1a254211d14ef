"""The paper's Figures 1 and 2."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from mpl_toolkits.mplot3d.art3d import Poly3DCollection

from isotrope.reports.style import drawing
from isotrope.simulation.landscape import Landscape

DRAWN_ANGLES = 256
_NAMES = {"sparsity": "sparsity", "recovery": "feature recovery"}
_TITLES = "A   Not whitened", "B   Whitened"


def draw(path: Path, landscapes: Sequence[Landscape], height: str, colour: str, colour_map: str) -> None:
    """Both panels share their height and colour scales."""
    size = len(landscapes[0].sparsity)
    shown = np.linspace(0, size, min(size, DRAWN_ANGLES) + 1).round().astype(int)
    first, second = np.meshgrid(shown * 2 * np.pi / size, shown * 2 * np.pi / size, indexing="ij")
    heights, colours = (
        np.array([getattr(each, name)[np.ix_(shown % size, shown % size)] for each in landscapes])
        for name in (height, colour)
    )
    scale = ScalarMappable(Normalize(colours.min(), colours.max()), matplotlib.colormaps[colour_map])
    with drawing(path, 10, 4.4, dpi=200) as figure:
        panels: Any = figure.subplots(1, 2, subplot_kw={"projection": "3d"})
        for axes, title, z, values in zip(panels, _TITLES, heights, colours, strict=True):
            # What plot_surface draws, without its Python loop over the faces.
            points = np.stack([first, second, z], -1)
            corners = points[:-1, :-1], points[:-1, 1:], points[1:, 1:], points[1:, :-1]
            faces, shades = np.stack(corners, 2).reshape(-1, 4, 3), scale.to_rgba(values[:-1, :-1].ravel())
            axes.add_collection3d(Poly3DCollection(faces, facecolors=shades, antialiased=False, linewidth=0))
            axes.view_init(elev=40, azim=10)
            axes.set_box_aspect((1, 1, 0.5), zoom=0.97)
            axes.set(xlabel="θ₀", ylabel="θ₁", zlim=(heights.min(), heights.max()))
            axes.zaxis.set_rotate_label(False)
            axes.set_zlabel(_NAMES[height], rotation=97)
            axes.locator_params(axis="z", nbins=4)
            axes.set_title(title, fontsize=12, y=0.98)
            for axis in axes.xaxis, axes.yaxis:
                axis.set_ticks([0, np.pi, 2 * np.pi], ["0", "π", "2π"])
        figure.get_layout_engine().set(w_pad=0.25)  # type: ignore[union-attr,call-arg]
        figure.colorbar(scale, ax=panels, shrink=0.6, pad=0.0, label=_NAMES[colour])
