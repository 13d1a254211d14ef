"""Each CPU kernel path against the next simplest, and a TopK on autograd against sparsify.

A path is timed on the operation that it serves, at a shape where it is chosen.
"""

import argparse
import itertools
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch
from harness import ask_peer, median_seconds, print_table
from ours import start

import isotrope
from isotrope.activations.batches import Batches, Cursor
from isotrope.activations.store import Store
from isotrope.devices import fast_dtype
from isotrope.kernels import PortableKernels
from isotrope.kernels.cpu import numba_rows
from isotrope.kernels.cpu.backend import CpuKernels

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store", type=Path, help="From `isotrope collect`.")
parser.add_argument("--peer", action="store_true", help="Also time sparsify, after `make peers`.")
args, cpu = parser.parse_args(), torch.device("cpu")
dtype, WIDTH, K = fast_dtype(cpu), 16_384, 80
batches = list(Batches(Store(args.store), 2048, 8, 0, cpu).read(Cursor(), 0))


def seconds(action, *changes):
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(change)
        return median_seconds(action, list(itertools.islice(itertools.cycle(batches), 5)))


def compared(name, action, *changes):
    """In turns, since the machine's speed drifts."""
    rounds = [(seconds(action), seconds(action, *changes)) for _ in range(3)]
    with_path, without = map(min, zip(*rounds, strict=True))
    return [name, f"{1000 * with_path:.1f}", f"{1000 * without:.1f}", f"{without / with_path:.2f}x"]


def portable(*names):
    return [patch.object(CpuKernels, name, getattr(PortableKernels, name)) for name in names]


def rows():
    trainer, step = start(batches, dtype, width=WIDTH, k=K)
    for x in batches:
        step(x)
    kernels, weights, z = trainer.kernels.backend, trainer.weights, trainer.whiten(batches[0])
    encoder, decoder, bias = weights.encoder, weights.decoder, weights.b_enc
    code, pre = kernels.top_k(z, encoder, bias, K), z @ encoder.T
    floors = bias - pre[:256].flatten().topk(256 * K).values[-1]
    ones, no_shortlist = torch.ones(z.shape[1]), patch.object(CpuKernels, "_screens", lambda *_: False)

    yield compared("int8 shortlist, TopK", lambda _: kernels.top_k(z, encoder, bias, K), no_shortlist)
    yield compared("int8 shortlist, thresholds", lambda _: kernels.positive(z, encoder, floors), no_shortlist)
    yield compared("Top-k without sorting", lambda _: kernels._top_k(pre, K), *portable("_top_k"))
    shifted = pre + floors
    yield compared("Positive entries", lambda _: kernels._positive(shifted), *portable("_positive"))
    yield compared("Sparse decode", lambda _: kernels.decode(code, decoder), *portable("decode"))
    yield compared(
        "Its backward pass",
        lambda _: kernels.decode_backward(code, decoder, z, bias),
        *portable("decode_backward"),
    )
    yield compared(
        "Both in one pass",
        lambda _: kernels.reconstruct(code, decoder, z, ones, bias),
        *portable("reconstruct"),
    )

    def update(_):
        kernels.gradients(code, code.values, z, z, trainer.gradients.encoder, trainer.gradients.decoder)
        trainer.optimiser.update(trainer.gradients)

    yield compared(
        "Weights' gradients and Adam", update, *portable("gradients", "materialise", "squared_norm", "adam")
    )
    many = kernels.top_k(z, encoder, bias, 640)
    yield compared(
        "Rows in blocks, k = 640",
        lambda _: kernels.reconstruct(many, decoder, z, ones, bias),
        patch.object(numba_rows, "BLOCK_BYTES", 2**40),
    )
    yield compared("Sparse decode, k = 640", lambda _: kernels.decode(many, decoder), *portable("decode"))
    dense, gradient = pre.relu(), pre.clone()
    yield compared(
        "Sums of a dense code", lambda _: kernels.dense_firing(dense, gradient), *portable("dense_firing")
    )
    trainer, step = start(batches, dtype, width=WIDTH, arch="relu", l1=0.02, recipe="paper")
    yield compared(
        "Dense kernels, in a step of a half-dense ReLU",
        step,
        patch.object(trainer.kernels.backend, "dense_above", 2),
    )


@isotrope.register
class OnAutograd(isotrope.architectures.TopK):
    name, gradients = "on-autograd", None


print_table(["Path", "With, ms", "Without, ms", "Gain"], *rows())
steps = {
    f"isotrope, {arch}": seconds(start(batches, dtype, arch=arch, width=WIDTH, k=K)[1])
    for arch in ("topk", "on-autograd")
}
if args.peer:
    question = {
        "width": WIDTH,
        "k": K,
        "device": "cpu",
        "reduced": dtype == torch.bfloat16,
        "only": "sparsify",
    }
    peer = ask_peer(
        "trainers", "trainer_steps.py", batches=[x / x.norm(dim=1).mean() for x in batches * 2], **question
    )
    steps |= {f"{name} ({kind})": each for (kind, name), each in peer.items()}
print_table(["TopK step", "ms"], *([name, f"{1000 * each:.0f}"] for name, each in steps.items()))
