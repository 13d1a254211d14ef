"""Compiles, for the given compute capabilities, every kernel variant that training launches. Needs no GPU."""

import sys
from contextlib import suppress
from dataclasses import replace

import torch
import triton
from helpers import activations, make_trainer
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from isotrope.kernels.cuda import triton_select
from isotrope.kernels.cuda.backend import SCAN_BLOCK, TritonKernels
from isotrope.training.trainer import Trainer

POINTERS = {torch.float32: "*fp32", torch.int16: "*i16", torch.int32: "*i32", torch.int64: "*i64"}
variants = {}


def record(kernel, *arguments, grid, warmup, num_warps=4, **constants):
    given = dict(zip(kernel.arg_names, arguments, strict=False))
    constants |= {name: None for name, value in given.items() if value is None}
    types = {
        name: POINTERS[value.dtype] if torch.is_tensor(value) else "i32" for name, value in given.items()
    }
    types |= dict.fromkeys(constants, "constexpr")
    variants[kernel.__name__, str(types), str(constants)] = kernel, types, constants, num_warps


triton.JITFunction.run = record
# On meta tensors, any wait for the device inside a step would raise.
meta = torch.device("meta")
for options, dtype in (
    ({"k": 80}, torch.bfloat16),
    ({"k": 999}, torch.float32),
    ({"arch": "relu", "recipe": "paper"}, torch.bfloat16),
):
    real = make_trainer(activations(2000, 768), "portable", **options | {"width": 1000})
    trainer = Trainer(replace(real.recipe, width=16_384), real.space, TritonKernels(meta, dtype))
    trainer._prepared_until, trainer.kernels.room.entries = 1, 2**19
    trainer._by_hand = trainer.kernels.at_density(options.get("k", 16) / 16_384)
    if "k" in options:
        trainer.dead.candidates = torch.arange(16_384, device=meta)
        trainer.dead.all_candidates = 16_384
    trainer.step(torch.empty(2048, 768, device=meta))
rows = torch.empty(16_384, 2304, device=meta)
code = trainer.kernels.backend.top_k(rows[:8], rows, rows[:, 0], 80)
trainer.kernels.backend.decode_backward(code, rows, trainer.kernels.backend.decode(code, rows), rows[:, 0])
with suppress(RuntimeError):  # It reads the number of entries.
    trainer.kernels.backend.positive(rows[:8], rows, rows[:, 0])
keys, places = rows.view(torch.int32), code.latents
triton_select.gather_positive[8,](keys, places, code.values, places, 2304, BITS=32, BLOCK=SCAN_BLOCK)

for capability in map(int, sys.argv[1:]):
    for kernel, types, constants, warps in variants.values():
        target = GPUTarget("cuda", capability, 32)
        if triton.compile(ASTSource(kernel, types, constants), target, {"num_warps": warps}).asm["cubin"]:
            print(capability, kernel.__name__)
