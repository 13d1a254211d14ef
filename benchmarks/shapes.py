"""TopK steps and encoding at shapes that nothing was tuned to, beside the fastest peer and a floor.

The floor is the dense products at the measured rate, or the weights' bytes at the measured bandwidth.
"""

import itertools
import tempfile

import torch
from harness import ask_peer, median_seconds, print_table, timed
from ours import activations, bandwidth, product_rate, start

import isotrope
from isotrope.devices import fast_dtype, pick_device

# d, width, k, batch size, dead latents
STEPS = [
    (512, 3001, 16, 256, 0),
    (576, 9999, 640, 1024, 0),
    (768, 6007, 48, 8192, 0),
    (2304, 12_001, 128, 512, 0),
    (768, 12_289, 64, 2048, 2000),
    (768, 12_289, 64, 2048, 9000),
]
device = pick_device()
dtype = fast_dtype(device)
rate, exact_rate, speed = product_rate(device, dtype), product_rate(device, torch.float32), bandwidth(device)
rows = [["Case", "isotrope, ms", "Fastest peer, ms", "Ratio", "Floor, ms", "Over the floor"]]


def add_row(case, ours, peer, floor):
    ours_text, peer_text, floor_text = (
        f"{1000 * each:,.{1 if each < 0.1 else 0}f}" for each in (ours, peer, floor)
    )
    rows.append([case, ours_text, peer_text, f"{peer / ours:.1f}x", floor_text, f"{ours / floor:.2f}x"])


for d, width, k, size, dead in STEPS:
    batches = activations(d, size, device)
    trainer, step = start(batches, dtype, width=width, k=k, lr=1e-9)
    # Too weak to win, yet positive as often as not.
    trainer.weights.encoder[:dead] *= 0.01
    trainer.dead.tokens_since_fired[:dead] = 10**9
    # Short steps are repeated more often, on both sides.
    more = 24 if size * d * width < 10**9 else 0
    ours = median_seconds(step, batches[: 8 + more])
    shape = {"width": width, "k": k, "dead": dead, "device": device.type, "reduced": dtype == torch.bfloat16}
    # At these densities, the others are the slower at every shape but the densest.
    only = "" if k > 500 or dead else "sparsify"
    peers = ask_peer(
        "trainers", "trainer_steps.py", batches=[x.cpu() for x in batches[: 3 + more]], only=only, **shape
    )
    floor = max(2 * size * d * (width + dead + d) / rate, 48 * d * width / speed)
    case = f"Step: d = {d}, {width:,} latents, k = {k}, batch {size:,}" + f", {dead:,} dead" * bool(dead)
    add_row(case, ours, min(peers.values()), floor)

d, width = 768, 6007
batches = activations(d, 4096, device)
sae = start(batches, dtype, width=width, k=48)[0].folded().to(device)
with tempfile.TemporaryDirectory() as folder:
    folders = {
        kind: str(isotrope.export(sae, format=kind, out=f"{folder}/{kind}"))
        for kind in ("saelens", "sparsify")
    }
    given = {"one": list(batches[0][:200, None].cpu()), "many": [x.cpu() for x in batches[:6]]}
    peers = ask_peer("trainers", "encoders.py", folders=folders, device=device.type, **given)
add_row(
    "Encode 1 token", median_seconds(sae.encode, batches[0][:200, None]), peers["one"], 4 * d * width / speed
)
floor = 2 * d * width / exact_rate
add_row("Encode 4,096 tokens, dense", median_seconds(sae.encode, batches), peers["many"], 4096 * floor)
million = torch.cat(list(itertools.islice(itertools.cycle(batches), 256)))
seconds = timed(lambda: sae.encode(million, sparse=True))[0]
add_row("Encode 2^20 tokens, sparse; the peer in batches", seconds, 256 * peers["many"], len(million) * floor)
print_table(*rows)
print(f"Products run at {rate / 1e9:.0f} GFLOP/s, and memory is read at {speed / 1e9:.0f} GB/s.")
