"""The pictures and recordings that the pages show."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from isotrope.analysis.profiles import Context, Profiles
from isotrope.errors import explained
from isotrope.media.item import IMAGES, Item
from isotrope.text.pieces import key_of

# A value is written as one of these, by its share of the example's largest.
_LEVELS = np.frombuffer(b"0123456789abcdefghijklmnopqrstuvwxyz", "S1")


class MediaFiles:
    def __init__(self, profiles: Profiles) -> None:
        self._medium: Any = profiles.vocabulary
        self._is_images, self._items = self._medium.reads == IMAGES, list(profiles.items_by_id.values())
        # By a recording's content, the windows of it that are written.
        self._windows: dict[int, list[Item]] = {}
        for item in self._items:
            self._windows.setdefault(item.content, []).append(item)

    def about(self) -> dict[str, Any]:
        medium = self._medium
        return {"grid": medium.grid} if self._is_images else {"frameSeconds": medium.stride / medium.rate}

    def _name(self, item: Item) -> str:
        # Chromium fails to seek in some FLAC files, and older Safaris play no Ogg.
        return f"{key_of(item):x}.{'jpg' if self._is_images else 'wav'}"

    def write(self, folder: Path) -> None:
        def write_one(item: Item) -> None:
            with explained(f"cannot copy {item.name} to {folder}", OSError, RuntimeError, ValueError):
                if self._is_images:
                    self._medium.as_seen(item).save(folder / self._name(item), quality=85)
                else:
                    self._medium.save(item, folder / self._name(item))

        folder.mkdir(exist_ok=True)
        with ThreadPoolExecutor() as pool:
            list(pool.map(write_one, self._items))

    def example(self, context: Context) -> dict[str, Any]:
        item = context.item
        assert item is not None
        windows = self._windows[item.content]
        window = next(each for each in windows if each.start <= item.start < each.start + len(each))
        values = np.array(context.values)
        peak = values.max()
        if self._is_images:
            # Class and register tokens have no place in the picture.
            values = values[self._medium.leading_tokens :]
        levels = _LEVELS[np.ceil(values.clip(0) / peak * (len(_LEVELS) - 1)).astype(int)].tobytes().decode()
        about = {
            "file": self._name(window),
            "name": item.name,
            "peak": float(f"{peak:.3g}"),
            "levels": levels,
        }
        return about | {"first": item.start - window.start, "at": context.strongest}
