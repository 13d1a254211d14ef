"""What the tests run, both alone and under torchrun."""

import json
import os
import runpy
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from helpers import activations

import isotrope
from isotrope.training.trainer import Trainer

runpy.run_path(str(Path(__file__).parents[2] / "examples/custom_architecture.py"))

# A width that neither 2 nor 3 divides.
OPTIONS = {
    "width": 101,
    "batch_size": 64,
    "tokens": 64 * 40,
    "precision": "float32",
    "lr": 2e-3,
    "quiet": True,
}
VARIANTS = {
    "topk": {"k": 2},
    "wide k": {"k": 60, "whitening": "none"},
    "relu": {"arch": "relu", "l0": 5},
    "matryoshka": {"arch": "matryoshka", "k": 3, "whitening": "zca"},
    "jumprelu": {"arch": "jumprelu", "l0": 5},
    "gated": {"arch": "gated", "l0": 5},
    "transcoder": {"arch": "batchtopk", "k": 3, "transcode": True, "skip": True},
    "own": {"arch": "abstopk", "k": 3, "snapshots": 640, "checkpoint_seconds": 1e-9},
    "dense groups": {"arch": "matryoshka", "k": 3, "kernels": "portable"},
    "no waiting": {"arch": "batchtopk", "k": 1, "kernels": "portable"},
    "paper topk": {"k": 2, "recipe": "paper"},
    "paper relu": {"arch": "relu", "l1": 0.05, "recipe": "paper"},
}


BY_THREE = "topk", "dense groups", "gated", "transcoder"


def variants(out, names=VARIANTS):
    """Latents die early here, so that the auxiliary loss is at work."""
    runs = [VARIANTS[name] | {"out": out / name} for name in names]
    isotrope.train_many(runs, activations=activations(), dead_after=128, **OPTIONS)
    # Seven batches of unequal size, which end before the run does.
    uneven = iter(activations(2000).split([300, 1, 700, 0, 499, 400, 100]))
    isotrope.train(activations=uneven, out=out / "uneven", **OPTIONS)


def some_variants(out):
    variants(out, BY_THREE)


def resumable(out):
    isotrope.train(activations=activations(), checkpoint_seconds=1e-9, out=out / "resumable", **OPTIONS)


_CROSS_LAYER = {"transcode": True, "cross_layer": True}
WHOLE_MODEL = {
    "topk": _CROSS_LAYER | {"k": 2},
    "batchtopk": _CROSS_LAYER | {"arch": "batchtopk", "k": 2},
    "jumprelu": _CROSS_LAYER | {"arch": "jumprelu", "l0": 4},
    "set": {"transcode": True, "k": 2},
    "crosscoder": {"crosscode": True, "k": 2},
}


def whole_model(out):
    source = json.loads((out / "source.json").read_text())
    shared = source | OPTIONS | {"layer": "all", "tokens": 64 * 12, "dead_after": 128, "held_out_tokens": 256}
    isotrope.train_many([own | {"out": out / name} for name, own in WHOLE_MODEL.items()], **shared)

    def stop(line):
        if line.figures["step"] == 6:
            raise isotrope.InputError("stop")

    with suppress(isotrope.InputError):
        isotrope.train(**shared, **WHOLE_MODEL["jumprelu"], callbacks=[stop], out=out / "cut")
    model = shared.pop("model")
    isotrope.diff(model, model, **shared | {"layer": 1}, profile_tokens=500, out=out / "diff")


def _signalled(out, number):
    step = Trainer.step

    def failing(trainer, *batch):
        if trainer.steps_done == 20 and trainer.world.rank == 1:
            os.kill(os.getpid(), number)
        step(trainer, *batch)

    with patch.object(Trainer, "step", failing):
        resumable(out)


def killed(out):
    _signalled(out, signal.SIGKILL)


def terminated(out):
    try:
        _signalled(out / "terminated", signal.SIGTERM)
    except KeyboardInterrupt:
        return
    sys.exit("the signal was lost")


if __name__ == "__main__":
    for job in sys.argv[2:]:
        globals()[job](Path(sys.argv[1]))
