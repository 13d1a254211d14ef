"""Collecting from images or sound, beside a stock forward pass with its loading. Then memory at two sizes."""

import argparse
import tempfile
from pathlib import Path

import soundfile
import soxr
import torch
import transformers
from harness import peak_gigabytes, print_table, timed
from PIL import Image

import isotrope
from isotrope.activations.encoders import encoder_of
from isotrope.activations.hooks import Reached
from isotrope.activations.model_parts import blocks_path
from isotrope.media.item import SUFFIXES, is_media

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("layer", type=int)
parser.add_argument("data", type=Path)
parser.add_argument("--items", type=int, default=400)
parser.add_argument("--batch-sizes", type=int, nargs="+", default=[2, 8, 32])
parser.add_argument(
    "--memory", action="store_true", help="Also the peaks for a quarter of the data, and for all."
)
args = parser.parse_args()
every = sorted(filter(is_media, args.data.rglob("*")))
files, are_images = every[:: max(len(every) // args.items, 1)], every[0].suffix.lower() in SUFFIXES["images"]


def stop(*_):
    raise Reached


@torch.no_grad()
def stock(paths, size):
    """In float32, stopped at the layer, and with nothing written. A recording gives its first window."""
    model = transformers.AutoModel.from_pretrained(args.model).eval()
    kind = transformers.AutoImageProcessor if are_images else transformers.AutoFeatureExtractor
    processor = kind.from_pretrained(args.model)
    model.get_submodule(blocks_path(model))[args.layer].register_forward_hook(stop)
    for start in range(0, len(paths), size):
        if are_images:
            batch, options = [Image.open(path).convert("RGB") for path in paths[start : start + size]], {}
        else:
            options = {"sampling_rate": (rate := processor.sampling_rate)}
            batch = [soxr.resample(*soundfile.read(path), rate) for path in paths[start : start + size]]
        try:
            encoder_of(model)(**processor(batch, return_tensors="pt", **options))
        except Reached:
            continue


def ours(paths):
    with tempfile.TemporaryDirectory() as out:
        options = {"model": args.model, "layer": args.layer, "held_out_tokens": 4096, "quiet": True}
        return isotrope.collect(**options, data=paths, tokens=2000 * len(paths), out=out).provenance


stock(files[:2], 2)
best = min(args.batch_sizes, key=lambda size: timed(lambda: stock(files[:32], size))[0])
(theirs, _), (own, origin) = timed(lambda: stock(files, best)), timed(lambda: ours(files))
print_table(
    ["Items", "isotrope, s", "Products in", "Error", "Stock, s", "Ratio"],
    [
        len(files),
        f"{own:.1f}",
        origin.precision,
        f"{origin.precision_error:.1%}",
        f"{theirs:.1f}",
        f"{theirs / own:.2f}x",
    ],
)
for paths in (every[::4], every) if args.memory else ():
    with tempfile.TemporaryDirectory() as out:
        options = (
            "--model",
            args.model,
            "--layer",
            args.layer,
            "--held-out-tokens",
            4096,
            "--tokens",
            2000 * len(paths),
        )
        peak = peak_gigabytes("collect", *options, "--out", out, "--data", *paths)
        print(f"{len(paths):,} items: {peak:.2f} GB")
