"""An image or a recording, known by its content and not yet decoded."""

import hashlib
import io
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor
from xxhash import xxh3_64

from isotrope.errors import InputError
from isotrope.paths import expanded

IMAGES, SOUNDS = "images", "sounds"
SUFFIXES = {
    IMAGES: (
        ".jpg",
        ".jpeg",
        ".jfif",
        ".png",
        ".webp",
        ".avif",
        ".gif",
        ".bmp",
        ".tif",
        ".tiff",
        ".ppm",
        ".pgm",
    ),
    SOUNDS: (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf"),
}
# Of a table: those that hold an item, or its path.
COLUMNS = "image", "img", "audio", "sound", "file_name", "filename", "file", "path"


def is_media(path: Path) -> bool:
    return any(path.suffix.lower() in each for each in SUFFIXES.values())


class Samples(NamedTuple):
    values: np.ndarray  # [time] or [time, channels]
    rate: int


@dataclass(frozen=True)
class Item:
    """Slicing it gives a stretch of a recording."""

    source: Any = field(compare=False, repr=False)  # a path, a file's bytes, a PIL image, pixels or `Samples`
    name: str = field(compare=False)
    content: int = field(repr=False)  # a hash
    start: int = 0  # in the model's positions, once a model has measured it
    length: int = 1
    held_bytes: int = field(default=0, compare=False, repr=False)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> Self:
        positions = range(self.start, self.start + self.length)[part]
        return replace(self, start=positions.start, length=len(positions))

    def encode(self, errors: str = "strict") -> bytes:
        """As a text's method: the bytes by which it is told from others."""
        return f"{self.content} {self.start} {self.length}".encode()

    def file(self) -> Any:
        """For a library that takes a path or an open file."""
        return io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source


def from_file(path: Path, root: Path) -> Item:
    """It is named by its path from `root`. No name tells where the data lies."""
    path, root = path.absolute(), root.absolute()
    name = path.relative_to(root).as_posix() if path.is_relative_to(root) else "/".join(path.parts[-2:])
    with suppress(OSError), path.open("rb") as file:
        if file.peek(1):
            return Item(path, name, hashlib.file_digest(file, xxh3_64).intdigest())  # type: ignore[arg-type,attr-defined]
    # Decoding will name the cause.
    return Item(path, name, xxh3_64(os.fsencode(name)).intdigest())


def item_of(value: Any, name: str, folder: Path | None = Path()) -> Item:
    """From a cell of a table, or from Python. Paths start at `folder`, and without one are not followed."""
    match value:
        case Item():
            return value
        case {"bytes": bytes(content)}:
            return item_of(content, Path(value.get("path") or name).name)
        case {"array": samples, "sampling_rate": Real() as rate} | tuple((samples, Real() as rate)):
            given = Samples(_array(samples), round(float(rate)))
            return _in_memory(given, name, *given)
        case {"path": str(path)} if folder:
            return item_of(path, name, folder)
        case str() | os.PathLike() if folder:
            # Tables made on Windows have its separators.
            return from_file(folder / expanded(os.fspath(value).strip().replace("\\", "/")), folder)
        case bytes():
            return Item(value, name, xxh3_64(value).intdigest(), held_bytes=len(value))
        case np.ndarray() | Tensor():
            return _in_memory(pixels := _array(value), name, pixels)
    if hasattr(value, "getbands"):
        image: Any = value
        return _in_memory(image, name, np.asarray(image), image.getpalette(), image.getexif().tobytes())
    raise InputError(f"{name} is a {type(value).__name__}, which is no image, sound or path of one")


def _array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)


def _in_memory(source: Any, name: str, values: np.ndarray, *more: object) -> Item:
    content = xxh3_64(values.tobytes() + repr((values.shape, *more)).encode())
    return Item(source, name, content.intdigest(), held_bytes=values.nbytes)
