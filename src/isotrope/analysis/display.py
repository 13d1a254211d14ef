"""How results show in a notebook and in a terminal. A text's characters stay text."""

import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from isotrope.reports.text import aligned

SHOWN_ROWS = 20


class Html(str):
    """Markup that was made here, with its plain text."""

    plain: str


def visible(text: str) -> str:
    """With line breaks, tabs and long runs of spaces made visible, and no control characters."""
    text = re.sub(r"\r?\n", "↵", text).replace("\t", "⇥")
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", "·", text)
    return re.sub(r" {4,}", lambda run: f"␣×{len(run[0])}", text)


def shaded(tokens: Sequence[str], values: Sequence[float], largest: float) -> Html:
    """In plain text, the strongest token stands in brackets."""

    def span(text: str, value: float) -> str:
        shade = f"rgba(240,130,20,{0.12 + 0.75 * min(value / largest, 1):.2f})" if value > 0 else "none"
        return f'<span title="{value:.3g}" style="background:{shade}">{escape(visible(text))}</span>'

    html, peak = Html("".join(map(span, tokens, values))), max(values, default=0)
    html.plain = "".join(
        f"[{visible(text)}]" if value == peak > 0 else visible(text)
        for text, value in zip(tokens, values, strict=True)
    )
    return html


def _plain(cell: Any) -> str:
    return (
        cell.plain
        if isinstance(cell, Html)
        else f"{cell:.3g}"
        if isinstance(cell, float)
        else visible(str(cell))
    )


class Shown:
    """A result that describes itself as a caption and tables, each of which has a header row."""

    def _parts(self) -> Iterable[str | list[Sequence[Any]]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        parts = (
            visible(part) if isinstance(part, str) else aligned([list(map(_plain, row)) for row in part])
            for part in self._parts()
        )
        return "\n".join(parts)

    def _repr_html_(self) -> str:
        def row(cells: Sequence[Any], tag: str) -> str:
            texts = (cell if isinstance(cell, Html) else escape(_plain(cell)) for cell in cells)
            return (
                "<tr>"
                + "".join(
                    f'<{tag} style="text-align:left;white-space:pre-wrap">{text}</{tag}>' for text in texts
                )
                + "</tr>"
            )

        parts = (
            f"<p>{escape(part)}</p>"
            if isinstance(part, str)
            else f"<table>{row(part[0], 'th')}{''.join(row(cells, 'td') for cells in part[1:])}</table>"
            for part in self._parts()
        )
        # The classes keep a notebook from reading $ as the start of a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
