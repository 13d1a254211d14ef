"""Progress on standard error: a live bar on a terminal or in a notebook, occasional lines in a log."""

import os
import time
from datetime import timedelta
from typing import Self

from rich import progress
from rich.console import Console
from rich.table import Column

SECONDS_BETWEEN_LINES = 30


def leads() -> bool:
    """Of several processes, only the first speaks."""
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


class Progress:
    def __init__(self, title: str, total: int, quiet: bool, done: int = 0, unit: str = "tokens") -> None:
        self.title, self.total, self.quiet, self.unit = title, total, quiet, unit
        self._first, self._done, self._status = done, done, ""
        self._started = self._printed = time.monotonic()
        self._console = Console(stderr=True)
        self._live = self._console.is_interactive or self._console.is_jupyter
        self._bar = progress.Progress(
            progress.TextColumn(title, markup=False),
            progress.BarColumn(bar_width=12),
            progress.TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
            console=self._console,
            disable=quiet or not leads() or not self._live,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("starting", total=total, completed=done)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def rate(self, done: int) -> float:
        return max(done - self._first, 1) / max(time.monotonic() - self._started, 1e-9)

    def remark(self, text: str) -> None:
        """Say what is going on while the count stands still."""
        self._bar.update(self._task, description=f"{self._status}  {text}")

    def show(self, done: int, details: str = "") -> None:
        now, rate = time.monotonic(), self.rate(done)
        left = timedelta(seconds=round(max(self.total - done, 0) / rate))
        status = (
            f"{min(done / self.total, 1):.0%}  {rate:,.0f} {self.unit}/s  {left} left  {details}".rstrip()
        )
        self._status = status
        self._bar.update(self._task, completed=done, description=status)
        if not self._live and (
            now - self._printed > SECONDS_BETWEEN_LINES or done >= self.total > self._done
        ):
            self._printed = now
            note(f"{self.title}  {status}", self.quiet)
        self._done = done


def note(message: str, quiet: bool = False) -> None:
    if not quiet and leads():
        Console(stderr=True).print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)
