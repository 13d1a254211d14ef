"""A report as one self-contained page, and as Markdown."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from isotrope.reports.text import plain_markdown
from isotrope.storage import write_text


@dataclass
class Section:
    heading: str
    paragraphs: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    figure: Path | None = None  # in the report's figures/


def write_page(out: Path, title: str, sections: Sequence[Section]) -> Path:
    for name, escaping in ("report.html", True), ("report.md", False):
        loader = jinja2.PackageLoader("isotrope.reports")
        environment = jinja2.Environment(
            loader=loader, autoescape=escaping, trim_blocks=True, lstrip_blocks=True
        )
        environment.filters |= {
            "inlined": lambda path: base64.b64encode(path.read_bytes()).decode(),
            "plain": plain_markdown,
        }
        write_text(
            out / name, environment.get_template(f"{name}.jinja").render(title=title, sections=sections)
        )
    return out / "report.html"
