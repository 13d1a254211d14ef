"""The portable step, which a GPU runs without Triton, beside sparsify's: passes, launches, and time on a CPU.

With many latents and a small batch, the weights' traffic dominates on a CPU as it does on a GPU.
"""

import argparse
import os
import sys
from unittest.mock import patch

import torch
from harness import ALLOCATOR, ask_peer, median_seconds, print_table
from ours import activations, start
from torch._inductor import metrics
from torch.utils._python_dispatch import _disable_current_modes
from traffic import Traffic

from isotrope.kernels import update

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=32_768)
parser.add_argument("--batch-size", type=int, default=64)
args, cpu, D, K = parser.parse_args(), torch.device("cpu"), 768, 80
if not ALLOCATOR.items() <= os.environ.items():
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | ALLOCATOR)


def our_traffic(batches, dtype, width, compiled):
    """What is compiled is counted by the compiler, from the kernels that it generates."""
    traffic, costs = Traffic(D, width), {}

    def counted(function):
        def run(weights, *others):
            with _disable_current_modes():
                metrics.reset()
                result = function(weights, *others)
            key = function, id(weights)
            if metrics.num_bytes_accessed:
                costs[key] = metrics.num_bytes_accessed / weights.nbytes, metrics.generated_kernel_count
            traffic.passes, traffic.launches = (
                traffic.passes + costs[key][0],
                traffic.launches + costs[key][1],
            )
            return result

        return run

    torch._dynamo.reset()
    torch._logging.set_logs(inductor_metrics=True)
    changes = {name: counted(getattr(update, name)) for name in ("measure", "adam", "normalise")}
    with (
        patch.multiple(update, **changes if compiled else {"COMPILED_FROM": 2**62}),
        torch._inductor.config.patch(force_disable_caches=True),
    ):
        trainer, step = start(batches, dtype, kernels="portable", width=width, k=K)
        step(batches[0])
        step(batches[1])
        trainer.prepare()
        traffic.passes, traffic.launches, trainer._prepared_until = 0, 0, 99
        with traffic:
            step(batches[1])
    torch._logging.set_logs()
    return traffic.passes, traffic.launches


batches = activations(D, 2048, cpu)
counts = {
    "isotrope, products in bfloat16": our_traffic(batches, torch.bfloat16, 16_384, True),
    "isotrope, in float32": our_traffic(batches, torch.float32, 16_384, True),
    "isotrope, in bfloat16 where compiling fails": our_traffic(batches, torch.bfloat16, 16_384, False),
}
shape = {"k": K, "device": "cpu", "reduced": False, "only": "sparsify"}
peers = ask_peer("trainers", "trainer_steps.py", batches=batches[:2], width=16_384, count=True, **shape)
counts |= {name: each for (_, name), each in peers.items()}
print_table(
    ["At the paper's shape", "Passes", "Launches"],
    *([name, f"{a:.1f}", b] for name, (a, b) in counts.items()),
)

batches = activations(D, args.batch_size, cpu)[:24]
_, step = start(
    activations(D, args.batch_size, cpu), torch.float32, kernels="portable", width=args.width, k=K
)
rounds = []
for _ in range(3):
    peers = ask_peer("trainers", "trainer_steps.py", batches=batches, width=args.width, **shape)
    rounds.append(
        {"isotrope": median_seconds(step, batches)} | {name: each for (_, name), each in peers.items()}
    )
best = {name: min(each[name] for each in rounds) for name in rounds[0]}
rows = ([name, f"{1000 * each:.0f}", f"{each / best['isotrope']:.2f}x"] for name, each in best.items())
print_table([f"{args.width:,} latents, batch {args.batch_size}", "ms", "Against ours"], *rows)
