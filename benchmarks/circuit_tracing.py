"""Exported transcoders in circuit-tracer, on its own copy of the model. Exits non-zero on a mismatch.

It needs `make .peers/circuit-tracer/installed`.
"""

import argparse
import sys
from pathlib import Path

import torch
from harness import ask_peer, print_table

import isotrope
from isotrope.analysis.opening import Loaded, open_with_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("exports", type=Path, nargs="+", help="From `export --format circuit-tracer`.")
parser.add_argument("--graphs", type=Path, required=True, help="Gets the files for circuit-tracer's pages.")
parser.add_argument("--prompt", default="The cat, the dog and the bird. The cat, the dog and the")
args = parser.parse_args()
table, worst = [["Export", "Latents", "Outputs", "Feature nodes", "Replacement", "Completeness"]], 0
for folder in args.exports:
    (sae,), hooked = open_with_model(
        [(str(folder), folder)], isotrope.EncodeConfig(precision="float32"), Loaded()
    )
    question = {"folder": str(folder.resolve()), "graphs": str(args.graphs.resolve()), "prompt": args.prompt}
    theirs = ask_peer("circuit-tracer", "attribution_graph.py", model=sae.metadata["model_name"], **question)
    # It leaves out the first position, as we do.
    x = sae.layout.inputs(hooked.read(torch.as_tensor(theirs["ids"])[None])[0, 1:])
    pairs = (sae.encode(x), theirs["latents"][1:]), (sae(x), theirs["outputs"][1:])
    gaps = [float((a - b).abs().max() / b.abs().max()) for a, b in pairs]
    worst = max(worst, *gaps)
    scores = (f"{each:.2f}" for each in theirs["scores"])
    table.append([sae.architecture, *(f"{gap:.0e}" for gap in gaps), theirs["nodes"], *scores])
print_table(*table)
sys.exit(worst > 1e-3)
