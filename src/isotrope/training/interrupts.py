"""Ctrl-C and SIGTERM, held back while weights or files are half changed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from isotrope.world import World


class Interrupts:
    """Several processes must stop at the same step, so they hold a signal back until they `agree`."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._holding = self._pending = False

    def agree(self) -> None:
        if any(self._world.gather(self._pending)):
            self._pending = False
            raise KeyboardInterrupt

    def _handle(self, *_: Any) -> None:
        if not self._holding and self._world.size == 1:
            raise KeyboardInterrupt
        self._pending = True

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Within this, both signals raise KeyboardInterrupt."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
        if self._world.size == 1:
            self.agree()
