"""What `--kernels auto` means on CUDA: Triton, once it has matched the portable step on that card.

The trial runs in a child process, because a faulty kernel can take its whole process down.
"""

import itertools
import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import isotrope.kernels
from isotrope.config import SaeOptions
from isotrope.devices import use_device
from isotrope.errors import InputError
from isotrope.fingerprints import fingerprint
from isotrope.kernels import PortableKernels
from isotrope.layout import Layout
from isotrope.paths import cache_folder
from isotrope.progress import note
from isotrope.recipe import Recipe
from isotrope.storage import digest, read_json, stamped, write_json
from isotrope.training.initialisation import initialise
from isotrope.training.presets import make_recipe
from isotrope.training.space import WhitenedSpace, span_moments
from isotrope.training.trainer import Trainer

PATIENCE_SECONDS = 600
COMPARED_STEPS = 24
# Relative. Rounding can still change a few winners, and Adam makes much of each.
LIMITS = {"gradient": 0.03, "update": 0.1, "loss": 0.01}
# Between them, they launch every kernel.
ARCHITECTURES = "topk", "batchtopk"
LAYOUT = Layout.of(192)


def choose_kernels(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """The back end's `name` and the `reason`, with the trial's figures if there was one."""
    try:
        triton = import_module("triton").__version__
    except (ImportError, OSError, AttributeError):
        return {"name": "portable", "reason": "triton is not installed"}
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    code = fingerprint(sorted(Path(isotrope.kernels.__file__).parent.rglob("*.py")))
    path = cache_folder() / f"kernels-{digest([card, torch.__version__, triton, code, str(dtype)])[:16]}.json"
    with suppress(InputError):
        return {name: value for name, value in read_json(path).items() if name != "format_version"}
    note("Checking the Triton kernels, once for this card.")
    choice = _in_child(device, dtype) | {"card": card}
    # Another day, the card may have room and time.
    if re.search("out of memory|Timeout", choice["reason"]):
        return choice
    with suppress(InputError, OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, stamped(choice))
    return choice


def hurried(recipe: Recipe) -> Recipe:
    """With dead latents and captured steps from early on."""
    return replace(
        recipe,
        steps=1000,
        lr=1e-5,  # At a real rate, two runs that differ by rounding soon go their own ways.
        warmup_steps=0,
        threshold_steps=1,
        dead_after=8 * recipe.batch_size,
        penalty=recipe.penalty and replace(recipe.penalty, warmup_steps=0),
    )


def _in_child(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    alone = {name: value for name, value in os.environ.items() if not name.endswith(("RANK", "WORLD_SIZE"))}
    command = [sys.executable, "-P", "-m", __spec__.name, str(device), str(dtype).removeprefix("torch.")]
    try:
        child = subprocess.run(command, env=alone, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
        if child.returncode:
            cause = (child.stderr.strip().splitlines() or [f"exit status {child.returncode}"])[-1]
            return {"name": "portable", "reason": f"the trial failed: {cause[:300]}"}
        return json.loads(child.stdout.splitlines()[-1])
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired) as error:
        return {"name": "portable", "reason": f"the trial failed: {type(error).__name__}"}


def _batches(size: int, device: torch.device) -> list[Tensor]:
    """A few features are in nearly every token, and most are rare, as in a model."""
    generator, tokens, features = torch.Generator().manual_seed(0), 8 * size, 2048
    directions = torch.randn(features, LAYOUT.columns, generator=generator)
    present = torch.rand(tokens, features, generator=generator) < 4 / torch.arange(1, features + 1)
    noise = torch.randn(tokens, LAYOUT.columns, generator=generator)
    return list((present.float() @ directions + noise).to(device).split(size))


class _Reference(PortableKernels):
    """Pre-activations in 16 bits often tie. As in Triton, the lower latent wins."""

    def _top_k(self, pre: Tensor, k: int) -> tuple[Tensor, Tensor]:
        latents = pre.argsort(dim=1, descending=True, stable=True)[:, :k]
        return pre.gather(1, latents).relu(), latents


def _results(arch: str, backend: PortableKernels) -> dict[str, Tensor]:
    """As in `LIMITS`."""
    recipe = hurried(make_recipe(SaeOptions(arch=arch, width=4096, k=16, batch_size=512), LAYOUT))
    batches = _batches(recipe.batch_size, backend.device)
    space = WhitenedSpace.fit(recipe.whitening, LAYOUT, span_moments(LAYOUT, batches), batches[0])
    trainer = Trainer(recipe, space, backend)
    initialise(trainer, itertools.cycle(batches))
    whitened, weights = itertools.cycle(map(trainer.whiten, batches)), trainer.weights
    trainer.prepare()
    trainer.backward_by_hand(next(whitened))
    pairs = (trainer.gradients.encoder, weights.encoder), (trainer.gradients.decoder, weights.decoder)
    gradient = torch.cat([backend.materialise(*pair) for pair in pairs])
    before = torch.cat([weights.encoder, weights.decoder])
    for z in itertools.islice(whitened, COMPARED_STEPS):
        trainer.step(z)
    update, loss = (
        torch.cat([weights.encoder, weights.decoder]) - before,
        trainer.report()["reconstruction_loss"],
    )
    return {"gradient": gradient, "update": update, "loss": torch.tensor(loss)}


def trial(triton: PortableKernels) -> dict[str, Any]:
    reference, gaps = _Reference(triton.device, triton.dtype), dict[str, float]()
    reference.dense_above, reference.row_dtype = triton.dense_above, torch.float32
    for arch in ARCHITECTURES:
        right, found = (_results(arch, each) for each in (reference, triton))
        for name, limit in LIMITS.items():
            gaps[f"{arch} {name}"] = gap = float((found[name] - right[name]).norm() / right[name].norm())
            if not gap <= limit:
                return {"name": "portable", "reason": f"Triton did not match it: its {name} is {gap:.1%} off"}
    return {"name": "triton", "reason": "it matched the portable step", "gaps": gaps}


if __name__ == "__main__":
    from isotrope.kernels.cuda.backend import TritonKernels

    print(json.dumps(trial(TritonKernels(use_device(sys.argv[1]), getattr(torch, sys.argv[2])))))
