"""A whole training step of each architecture, beside the peers', on activations from `isotrope collect`."""

import argparse
from pathlib import Path
from statistics import fmean

import torch
from harness import ask_peer, median_seconds, print_table
from ours import product_rate, start

from isotrope.activations.batches import Batches, Cursor
from isotrope.activations.store import Store
from isotrope.architectures import ARCHITECTURES
from isotrope.devices import fast_dtype, pick_device
from isotrope.whitening import Moments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store", type=Path)
parser.add_argument("--width", type=int, default=16_384)
parser.add_argument("--k", type=int, default=80)
parser.add_argument("--batch-size", type=int, default=2048)
parser.add_argument("--precision", default="auto", choices=["auto", "float32"])
parser.add_argument("--archs", nargs="+", default=list(ARCHITECTURES), help="With topk among them.")
args = parser.parse_args()
device = pick_device()
dtype = fast_dtype(device, args.precision)
batches = list(Batches(Store(args.store), args.batch_size, 32, 0, device).read(Cursor(), 0))
moments, d = Moments.of(batches), batches[0].shape[1]

# A tiny learning rate holds L0 where it starts: for ReLU, at twice its target.
cases = [{"arch": "topk", "k": args.k}, {"arch": "relu", "l0": 95, "lr": 1e-9}]
cases += [
    {"arch": "relu", "l0": args.width // 36, "lr": 1e-9},
    {"arch": "relu", "l1": 0.02, "recipe": "paper"},
]
cases += [{"arch": arch, "l0": 190, "lr": 1e-9} for arch in ("batchtopk", "matryoshka", "jumprelu", "gated")]
ours = []
for options in (each for each in cases if each["arch"] in args.archs):
    trainer, step = start(
        batches, dtype, moments, exact=args.precision == "float32", width=args.width, **options
    )
    # A mean over eight steps or sixteen, since every eighth also moves a coupled encoder.
    seconds = median_seconds(step, batches[: 18 if options["arch"] == "topk" else 10], average=fmean)
    ours.append((options["arch"], trainer.report()["l0"], seconds))
product = 2 * args.batch_size * d * args.width / product_rate(device, dtype)

question = {"width": args.width, "k": args.k, "device": device.type, "reduced": dtype == torch.bfloat16}
scaled = [x.cpu() * moments.mean_square**-0.5 for x in batches[:3]]
peers = ask_peer("trainers", "trainer_steps.py", batches=scaled, archs=args.archs, **question)
print_table(
    ["Peer", "Step", "ms"], *([name, kind, f"{1000 * each:.0f}"] for (kind, name), each in peers.items())
)
rows = [["Whitened step", "L0", "isotrope, ms", "Fastest peer", "Its ms", "Ratio"]]
for kind, l0, seconds in [*ours, ("wrapped", *ours[0][1:])]:
    if times := [(each, name) for (other, name), each in peers.items() if other == kind]:
        theirs, name = min(times)
        label = ARCHITECTURES[kind].label if kind in ARCHITECTURES else "TopK, against a bfloat16 encoder"
        rows.append(
            [
                label,
                f"{l0:.0f}",
                f"{1000 * seconds:.0f}",
                name,
                f"{1000 * theirs:.0f}",
                f"{theirs / seconds:.1f}x",
            ]
        )
print_table(*rows)
print(f"The TopK step takes {ours[0][2] / product:.2f} encoder products.")
