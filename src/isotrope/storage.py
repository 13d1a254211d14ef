"""Output folders and files that a crash, or a second command, cannot damage."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from isotrope.config import flag
from isotrope.errors import InputError, explained
from isotrope.world import world

FORMAT_VERSION = 1
_LOCK = ".lock"
_PARTIAL = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write. It takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_PARTIAL}")
    try:
        with explained(f"cannot write {path}", OSError, SafetensorError):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    with explained(f"cannot read {path}", OSError, ValueError):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return content


def stamped(content: dict[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **content}


def check_version(content: dict[str, Any], path: Path) -> dict[str, Any]:
    if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer isotrope; upgrade to open it")
    return content


def write_tensors(path: Path, tensors: dict[str, Tensor], **notes: Any) -> None:
    with replacing(path) as partial:
        whole = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
        partial.touch()
        mode = partial.stat().st_mode
        save_file(whole, partial, {"isotrope": json.dumps(stamped(notes))})
        # safetensors makes its files private, which would lock colleagues out of a shared folder.
        partial.chmod(mode)


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    with explained(f"cannot read {path}", OSError, SafetensorError), safe_open(path, "pt") as file:
        yield file


def read_tensors(path: Path) -> dict[str, Tensor]:
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def read_notes(path: Path) -> dict[str, Any]:
    with open_tensors(path) as file:
        return check_version(json.loads((file.metadata() or {}).get("isotrope", "{}")), path)


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


def fingerprint(files: Iterable[Path]) -> str:
    """Tells data apart by content, not by path or date. A file over 16 MB is sampled in 256 places."""
    total = hashlib.sha256()
    for path in files:
        with explained(f"cannot read {path}", OSError), path.open("rb") as file:
            size = path.stat().st_size
            total.update(str(size).encode())
            for start in range(0, size, max(size // 256, 2**16)):
                file.seek(start)
                total.update(file.read(2**16))
    return total.hexdigest()[:20]


class JobFolder:
    """The output folder of one job. Its record names the settings, so that no other job writes there."""

    def __init__(
        self, path: Path, record_name: str, settings: dict[str, Any], defaults: dict[str, Any] | None = None
    ) -> None:
        """`defaults` stand in for settings that the record lacks."""
        self.path, self._defaults = path, defaults or {}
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

    def _read_record(self) -> dict[str, Any]:
        if not self.record_path.exists():
            check_unoccupied(self.path)
            return {}
        record = check_version(read_json(self.record_path), self.record_path)
        if "settings" not in record:
            raise InputError(f"{self.path} is not empty; choose another --out")
        for name, value in self.settings.items():
            if (before := record["settings"].get(name, self._defaults.get(name))) != value:
                change = "has other content" if isinstance(value, dict) else f"was {before}, now {value}"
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


def _is_partial(path: Path) -> bool:
    # safetensors writes to a .tmpXXXXXX of its own first.
    name = path.name
    return name.startswith(".") and (name.endswith(_PARTIAL) or (name.startswith(".tmp") and len(name) == 10))


def check_unoccupied(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, not a folder; choose another --out")
    if not os.access(existing, os.W_OK):
        raise InputError(f"cannot write to {existing}; choose another --out")
    ours = (".lock", ".DS_Store")
    if existing == folder and any(
        path.name not in ours and not path.name.endswith(_PARTIAL) for path in folder.iterdir()
    ):
        raise InputError(f"{folder} is not empty; choose another --out")
