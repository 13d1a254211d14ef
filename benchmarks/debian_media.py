"""The photographs and speech for recipes/images.toml and recipes/sound.toml, from Debian's packages:

apt-get install dataset-fashion-mnist tuxpaint-stamps-default mate-backgrounds lomiri-wallpapers-{16,20}.04 \\
    asterisk-core-sounds-{en,es,fr,it,ru}-wav
"""

import argparse
import gzip
import itertools
import random
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

CLOTHES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag boot".split()  # noqa: SIM905
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("out", type=Path)
parser.add_argument("--share", type=Path, default=Path("/usr/share"))
args = parser.parse_args()


def place(*parts):
    (path := args.out.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
    return path


def clothes(split, per_class):
    def numbers(name, header):
        path = args.share / f"datasets/fashion-mnist/{split}-{name}-ubyte.gz"
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    images, labels = numbers("images-idx3", 16).reshape(-1, 28, 28), numbers("labels-idx1", 8)
    for label, name in enumerate(CLOTHES):
        for number in np.flatnonzero(labels == label)[:per_class]:
            yield name, f"{number}.png", Image.fromarray(images[number])


for label, name, image in clothes("train", 150):
    image.save(place("photos", label, name))
for label, name, image in clothes("t10k", 125):
    image.save(place("clothes", label, name))
for number, path in enumerate(sorted((args.share / "tuxpaint/stamps").rglob("*.png"))):
    if not {"cartoon", "symbols"} & set(path.parts):
        shutil.copy(path, place("photos", "objects", f"{number}-{path.name}"))
backgrounds = args.share / "backgrounds"
for path in *backgrounds.glob("*_by_*.jpg"), *backgrounds.glob("mate/nature/*.jpg"):
    image = Image.open(path).convert("RGB").resize((6 * 256, 4 * 256))
    for x, y in itertools.product(range(0, 6 * 256, 256), range(0, 4 * 256, 256)):
        image.crop((x, y, x + 256, y + 256)).save(place("photos", "scenes", f"{path.stem}-{x}-{y}.jpg"))

for voice in sorted((args.share / "asterisk/sounds").glob("*_*_*")):
    prompts = sorted(path for path in voice.rglob("*.wav") if path.parent.name != "silence")
    random.Random(0).shuffle(prompts)
    for number, path in enumerate(prompts[:400]):
        shutil.copy(
            path, place("voices" if number < 100 else "speech", voice.name[:2], f"{number}-{path.name}")
        )
