"""The bound on the cache's size."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from isotrope.paths import nearest_existing

TEXT = "text"
# Only files of this name are ever deleted, since --cache may be a folder with others in it.
_SHARDS = f"{'[0-9a-f]' * 20}/{'[0-9a-f]' * 24}.safetensors"
# Of the disk's free space, the cache takes at most this share.
DISK_SHARE = 0.5


class CacheRoom:
    """Fetched text counts but stays, as working offline needs it. So do the shards that this job uses."""

    def __init__(self, root: Path, gigabytes: float) -> None:
        self.root, self.gigabytes = root, gigabytes
        self._in_use: set[Path] = set()
        self.measure()

    def measure(self) -> None:
        """Look at the disk again."""
        found = {}
        for path in [*self.root.glob(_SHARDS), *self.root.glob(f"{TEXT}/{'[0-9a-f]' * 20}/*")]:
            # Another job may be deleting it.
            with suppress(FileNotFoundError):
                found[path] = path.stat()
        self._size = sum(each.st_size for each in found.values())
        free = shutil.disk_usage(nearest_existing(self.root)).free
        self._bound = min(1e9 * self.gigabytes, self._size + DISK_SHARE * free)
        self._spare = {
            path: found[path].st_size
            for path in sorted(found, key=lambda path: found[path].st_mtime_ns)
            if path.match(_SHARDS) and path not in self._in_use
        }

    @property
    def available(self) -> float:
        return max(self._bound - self._size + sum(self._spare.values()), 0)

    def use(self, path: Path) -> None:
        self._in_use.add(path)
        self._spare.pop(path, None)
        with suppress(OSError):
            os.utime(path)

    def take(self, size: int) -> bool:
        """Makes room for that many bytes, if it can. With 0, this enforces the bound."""
        if size > self.available:
            return False
        while self._size + size > self._bound and self._spare:
            oldest = next(iter(self._spare))
            self._size -= self._spare.pop(oldest)
            with suppress(OSError):
                oldest.unlink()
        self._size += size
        return True
