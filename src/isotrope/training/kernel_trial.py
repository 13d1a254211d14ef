"""What `--kernels auto` means on CUDA: Triton, once it has matched and beaten the portable step there.

The trial runs in a child process, because a faulty kernel can take its whole process down.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import timeit
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import isotrope.kernels
from isotrope.architectures import architecture_named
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
from isotrope.training.space import WhitenedSpace, span_moments
from isotrope.training.trainer import Trainer

PATIENCE_SECONDS = 600
COMPARED_STEPS, TIMED_STEPS = 48, 32
# Relative. Rounding can still change a few winners, and Adam makes much of each.
LIMITS = {"gradient": 0.03, "update": 0.1, "loss": 0.01}
LEAST_GAIN = 1.05
_SHAPE = "arch", "d_in", "d_out", "width", "batch_size", "l0", "transcode", "skip", "unit_decoder", "sources"


def choose_kernels(
    recipe: Recipe, device: torch.device, dtype: torch.dtype, processes: int
) -> dict[str, Any]:
    """The back end's `name` and the `reason`, with the trial's figures if there was one."""
    architecture = architecture_named(recipe.arch)
    try:
        triton = import_module("triton").__version__
    except (ImportError, OSError, AttributeError):
        return {"name": "portable", "reason": "triton is not installed"}
    if not architecture.__module__.startswith("isotrope."):
        return {"name": "portable", "reason": "only the built-in architectures have a trial"}
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    code = fingerprint(sorted(Path(isotrope.kernels.__file__).parent.rglob("*.py")))
    shape = {name: getattr(recipe, name) for name in _SHAPE}
    key = digest([card, torch.__version__, triton, code, str(dtype), shape, processes])
    path = cache_folder() / f"kernels-{key[:16]}.json"
    with suppress(InputError):
        return {name: value for name, value in read_json(path).items() if name != "format_version"}
    note("Trying the Triton kernels on this card, once for this shape.")
    torch.cuda.empty_cache()
    choice = _in_child(_for_trial(recipe, processes), device, dtype) | {"card": card}
    # Another day, the card may have room and time.
    if re.search("out of memory|Timeout", choice["reason"]):
        return choice
    with suppress(InputError, OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, stamped(choice))
    return choice


def _for_trial(recipe: Recipe, processes: int) -> Recipe:
    """One process's share, with dead latents and captured steps from early on."""
    width = max(recipe.width // processes, 1)
    return replace(
        recipe,
        width=width,
        l0=recipe.l0 and min(recipe.l0, width),
        prefixes=tuple(-(-each * width // recipe.width) for each in recipe.prefixes),
        first_step=0,
        steps=1000,
        lr=1e-5,  # At a real rate, two runs that differ by rounding soon go their own ways.
        warmup_steps=0,
        threshold_steps=1,
        dead_after=8 * recipe.batch_size,
        penalty=recipe.penalty and replace(recipe.penalty, warmup_steps=0),
    )


def _in_child(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    question = json.dumps(
        {"recipe": asdict(recipe), "device": str(device), "dtype": str(dtype).split(".")[1]}
    )
    alone = {name: value for name, value in os.environ.items() if not name.endswith(("RANK", "WORLD_SIZE"))}
    command = [sys.executable, "-P", "-m", __spec__.name, question]
    try:
        child = subprocess.run(command, env=alone, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
        if child.returncode:
            cause = (child.stderr.strip().splitlines() or [f"exit status {child.returncode}"])[-1]
            return {"name": "portable", "reason": f"the trial failed: {cause[:300]}"}
        return json.loads(child.stdout.splitlines()[-1])
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired) as error:
        return {"name": "portable", "reason": f"the trial failed: {type(error).__name__}"}


def _batches(recipe: Recipe, layout: Layout, device: torch.device) -> list[Tensor]:
    """A few features are in nearly every token, and most are rare, as in a model."""
    generator, features = torch.Generator().manual_seed(0), 2048
    directions = torch.randn(features, layout.columns, generator=generator).to(device)
    chances = 4 / torch.arange(1, features + 1)
    tokens = max(8, -(-2 * layout.widest_span // recipe.batch_size)) * recipe.batch_size
    present = (torch.rand(tokens, features, generator=generator) < chances).to(device)
    noise = torch.randn(tokens, layout.columns, generator=generator).to(device)
    return list((present.float() @ directions + noise).split(recipe.batch_size))


class _Reference(PortableKernels):
    """Pre-activations in 16 bits often tie. As in Triton, the lower latent wins."""

    def _top_k(self, pre: Tensor, k: int) -> tuple[Tensor, Tensor]:
        orders = (part.argsort(dim=1, descending=True, stable=True)[:, :k].clone() for part in pre.split(256))
        latents = torch.cat(list(orders))
        return pre.gather(1, latents).relu(), latents


class _Contender:
    def __init__(self, recipe: Recipe, backend: PortableKernels) -> None:
        inputs = recipe.d_in * recipe.transcode
        layout = Layout.of(inputs + recipe.d_out, inputs, recipe.sources)
        batches = _batches(recipe, layout, backend.device)
        space = WhitenedSpace.fit(recipe.whitening, layout, span_moments(layout, batches), batches[0])
        self.trainer = Trainer(recipe, space, backend)
        initialise(self.trainer, itertools.cycle(batches))
        self._batches = itertools.cycle(list(map(self.trainer.whiten, batches)))

    def _run(self, steps: int) -> float:
        for z in itertools.islice(self._batches, steps):
            self.trainer.step(z)
        return self.trainer.report()["reconstruction_loss"]

    def results(self) -> dict[str, Tensor]:
        """As in `LIMITS`, from a sample of the rows, which takes little memory."""
        trainer, weights = self.trainer, self.trainer.weights
        rows, materialise = (
            slice(None, None, max(len(weights.b_enc) // 4096, 1)),
            trainer.kernels.backend.materialise,
        )
        pairs = (trainer.gradients.encoder, weights.encoder), (trainer.gradients.decoder, weights.decoder)
        trainer.prepare()
        trainer.backward_by_hand(next(self._batches))
        gradient = torch.cat([materialise(*pair)[rows].flatten() for pair in pairs])
        before = torch.cat([matrix[rows].flatten() for _, matrix in pairs])
        loss = self._run(COMPARED_STEPS)
        update = torch.cat([matrix[rows].flatten() for _, matrix in pairs]) - before
        return {"gradient": gradient, "update": update, "loss": torch.tensor(loss)}

    def seconds(self) -> float:
        """Of a step. The first rounds compile kernels and capture the step."""
        return min(timeit.repeat(lambda: self._run(TIMED_STEPS), number=1, repeat=3)) / TIMED_STEPS


def trial(recipe: Recipe, portable: PortableKernels, triton: PortableKernels) -> dict[str, Any]:
    reference = _Reference(portable.device, portable.dtype)
    reference.dense_above, reference.row_dtype = triton.dense_above, torch.float32
    right, found = (_Contender(recipe, each).results() for each in (reference, triton))
    gaps = {name: float((found[name] - right[name]).norm() / right[name].norm()) for name in LIMITS}
    if wrong := [name for name in LIMITS if not gaps[name] <= LIMITS[name]]:
        return {
            "name": "portable",
            "reason": f"Triton did not match it: its {wrong[0]} is {gaps[wrong[0]]:.1%} off",
        }
    portable_seconds, triton_seconds = (_Contender(recipe, each).seconds() for each in (portable, triton))
    figures = {"gaps": gaps, "portable_seconds": portable_seconds, "triton_seconds": triton_seconds}
    if portable_seconds < LEAST_GAIN * triton_seconds:
        return {"name": "portable", "reason": "Triton was no faster"} | figures
    return {"name": "triton", "reason": "it matched the portable step and was faster"} | figures


if __name__ == "__main__":
    from isotrope.kernels.cuda.backend import TritonKernels

    asked = json.loads(sys.argv[1])
    place = use_device(asked["device"]), getattr(torch, asked["dtype"])
    print(
        json.dumps(trial(Recipe.from_dict(asked["recipe"]), PortableKernels(*place), TritonKernels(*place)))
    )
