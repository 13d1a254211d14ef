"""Images, for vision transformers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from isotrope.errors import InputError
from isotrope.media.fed import chosen_positions
from isotrope.media.item import IMAGES, Item, Samples, item_of
from isotrope.media.medium import Medium


def decoded(item: Item) -> Image.Image:
    """In RGB, upright, and on white where it is transparent."""
    if isinstance(item.source, np.ndarray | Samples):
        pixels = item.source
        if (
            isinstance(pixels, Samples)
            or pixels.dtype != np.uint8
            or pixels.shape[2:] not in ((), (3,), (4,))
        ):
            raise InputError(f"{item.name} should be pixels of type uint8, as [height, width, channels]")
        return _plain(Image.fromarray(pixels))
    if isinstance(item.source, Image.Image):
        return _plain(item.source)
    with Image.open(item.file()) as image:
        return _plain(image)


def _plain(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise ValueError("its pixels are 32-bit numbers, whose range is unknown")
    if image.mode.startswith("I;16"):
        # Pillow would clip 16 bits to 8.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class Images(Medium):
    reads, input_name = IMAGES, "pixel_values"

    def __init__(self, processor: Any, config: Any, positions_for: Any, token_type: str | None) -> None:
        """`positions_for` maps the shape of a batch of pixels to the model's number of positions."""
        super().__init__(processor)
        shapes = {self._pixels(Image.new("RGB", size)).shape for size in ((320, 240), (100, 400))}
        if len(shapes) > 1 or not isinstance(patch := getattr(config, "patch_size", None), int):
            raise InputError("isotrope reads vision transformers that cut images of one size into patches")
        (shape,) = shapes
        self.grid = shape[-2] // patch, shape[-1] // patch
        self.longest = self.default_context = positions_for((1, *shape))
        self.leading_tokens = self.longest - self.grid[0] * self.grid[1]
        if self.leading_tokens < 0 or hasattr(config, "mask_ratio"):
            raise InputError(
                "this model merges or shuffles its patches, so a position has no place in an image"
            )
        self._chosen = chosen_positions(token_type, self.leading_tokens, self.longest).numpy()
        if not self._chosen.any():
            raise InputError(f"the model has no {token_type} token")

    def check_context(self, length: int) -> None:
        if length and length != self.longest:
            raise InputError(
                f"--context has no effect on images, each of which takes {self.longest} positions"
            )

    def measured(self, item: Item) -> Item:
        # With a length of 1, 65,536 held-out class tokens would be chosen from ten times as many images.
        return replace(item, length=max(int(self._chosen.sum()), self.longest // 8))

    def windows(self, item: Item, length: int) -> Iterator[Item]:
        yield item

    def _counted(self, item: Item) -> np.ndarray:
        return self._chosen

    def _pixels(self, image: Image.Image, **options: Any) -> Tensor:
        # Processors would take an image that is 3 pixels high for one that has its channels first.
        image = image.resize((max(image.width, 4), max(image.height, 4)))
        return torch.as_tensor(self.processor(image, return_tensors="pt", **options)["pixel_values"][0])

    def _processed(self, item: Item) -> Tensor:
        return self._pixels(decoded(item))

    def as_seen(self, item: Item) -> Image.Image:
        """Resized and cropped, so that the grid of patches lies on it."""
        pixels = self._pixels(decoded(item), do_normalize=False, do_rescale=False)
        return Image.fromarray(pixels.float().clamp(0, 255).byte().permute(1, 2, 0).numpy())

    def _noise(self) -> Item:
        return item_of(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8), "noise")

    def label(self, position: int) -> str:
        if position < self.leading_tokens:
            return f"register {position}" if position else "class"
        return "patch {}, {}".format(*divmod(position - self.leading_tokens, self.grid[1]))
