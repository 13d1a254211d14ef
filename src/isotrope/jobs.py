"""Output folders that a crash, or a second command, cannot damage."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from isotrope.config import flag
from isotrope.errors import InputError, explained
from isotrope.fingerprints import same_content
from isotrope.migrations import read_record
from isotrope.paths import nearest_existing
from isotrope.storage import PARTIAL, entries_of, stamped, write_json
from isotrope.world import world

_LOCK = ".lock"


class JobFolder:
    """The output folder of one job. Its record names the settings, so that no other job writes there."""

    def __init__(
        self,
        path: Path,
        record_name: str,
        settings: dict[str, Any],
        defaults: dict[str, Any] | None = None,
        reopened: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> None:
        """`defaults` stand in for settings that the record lacks. `reopened` revises it as it is read."""
        self.path, self._defaults, self._reopened = path, defaults or {}, reopened
        self.record_path = path / record_name
        self.settings = json.loads(json.dumps(settings))
        self.world = world()
        if any(each != self.settings for each in self.world.gather(self.settings)):
            raise InputError(
                "the processes were given different options or data; under torchrun they share one job"
            )
        self.record = self.world.by_leader(self._look)

    @property
    def finished(self) -> bool:
        return bool(self.record.get("finished"))

    def require(self, *names: str) -> None:
        """A finished job is not run again, so its files have to be there."""
        for name in names if self.finished else ():
            if not (self.path / name).exists():
                raise InputError(
                    f"{self.path / name} is missing; restore it, or delete {self.path} to start over"
                )

    def _read_record(self) -> dict[str, Any]:
        if not self.record_path.exists():
            check_unoccupied(self.path)
            return {}
        record = read_record(self.record_path)
        if "settings" not in record:
            raise InputError(f"{self.path} is not empty; choose another --out")
        with entries_of(self.record_path):
            record = self._reopened(record)
        for name, value in self.settings.items():
            if not agree(before := record["settings"].get(name, self._defaults.get(name)), value):
                change = "has other content" if _is_content(value) else f"was {before}, now {value}"
                raise InputError(
                    f"{self.path} holds a different job ({flag(name)} {change}); choose another --out"
                )
        return record

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Of a job's processes, the leader holds the lock and writes the record."""
        with ExitStack() as stack:
            self.record = self.world.by_leader(lambda: self._claim(stack))
            yield

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            with explained(f"cannot create {self.path}", OSError):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(self.path / _LOCK, timeout=0.5))
                except Timeout:
                    raise InputError(f"another command is writing to {self.path}") from None
            yield

    def _look(self) -> dict[str, Any]:
        """A folder in use should be refused now, not after the model has loaded."""
        if (record := self._read_record()) and not record.get("finished"):
            with self._locked():
                pass
        return record

    def _claim(self, stack: ExitStack) -> dict[str, Any]:
        stack.enter_context(self._locked())
        record = self._read_record()
        for leftover in filter(_is_partial, self.path.iterdir()):
            leftover.unlink()
        return record

    def update(self, **entries: Any) -> None:
        self.record = stamped({"settings": self.settings}) | self.record | entries
        self.world.by_leader(lambda: write_json(self.record_path, self.record))


def _is_content(setting: Any) -> bool:
    return isinstance(setting, dict) and "content" in setting


def agree(recorded: Any, value: Any) -> bool:
    """Of a setting that stands for content, an earlier release may have recorded less."""
    if isinstance(recorded, list) and isinstance(value, list):
        return len(recorded) == len(value) and all(map(agree, recorded, value))
    if not (_is_content(recorded) and _is_content(value)):
        return recorded == value
    return all(
        same_content(each, value.get(key)) if isinstance(each, str) else agree(each, value.get(key))
        for key, each in recorded.items()
    )


def _is_partial(path: Path) -> bool:
    # safetensors writes to a .tmpXXXXXX of its own first.
    name = path.name
    return name.startswith(".") and (name.endswith(PARTIAL) or (name.startswith(".tmp") and len(name) == 10))


def check_unoccupied(folder: Path) -> None:
    existing = nearest_existing(folder)
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, not a folder; choose another --out")
    if not os.access(existing, os.W_OK):
        raise InputError(f"cannot write to {existing}; choose another --out")
    ours = (_LOCK, ".DS_Store")
    if existing == folder and any(
        path.name not in ours and not path.name.endswith(PARTIAL) for path in folder.iterdir()
    ):
        raise InputError(f"{folder} is not empty; choose another --out")
