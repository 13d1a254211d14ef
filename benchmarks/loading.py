"""Peak memory of `train` on large random bfloat16 models, beside the weights that run and the memory check.

Checkpoints are written to FOLDER once, a block at a time. They take 14 GB each.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from harness import peak_gigabytes, print_table
from safetensors.torch import save_file

from isotrope.activations.models import ModelFiles
from isotrope.activations.resident import ResidentModel
from isotrope.recipe import Recipe
from isotrope.storage import read_json
from isotrope.training.trainer import memory_needed

MODELS = {
    "Mistral-7B": transformers.MistralConfig(),
    # Qwen3-30B-A3B's blocks, but 11 of its 48.
    "Qwen3-MoE": transformers.Qwen3MoeConfig(num_hidden_layers=11, vocab_size=32_000, head_dim=128),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--model", choices=MODELS, default="Mistral-7B")
parser.add_argument("--layer", type=int, help="The middle one if left out.")
parser.add_argument("--tokens", type=int, default=8448, help="A whitener needs twice the model's dimensions.")
parser.add_argument("--held-out-tokens", type=int, default=256)
args = parser.parse_args()


def tensors_of(name, shape):
    """Experts are stored one by one, as on the Hub."""
    if ".experts." not in name:
        return {name: shape}
    prefix, kind = name.rsplit(".", 1)
    kinds, rows = (("gate_proj", "up_proj"), shape[1] // 2) if kind == "gate_up_proj" else ((kind,), shape[1])
    return {f"{prefix}.{i}.{each}.weight": (rows, shape[2]) for i in range(shape[0]) for each in kinds}


def write_checkpoint(config, folder):
    with torch.device("meta"):
        named = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    shards, noise = {}, (0.02 * torch.randn(2**28)).bfloat16()
    for name, tensor in named.items():
        block = name.split(".")[2] if ".layers." in name else "rest"
        shards.setdefault(f"model-{block}.safetensors", {}).update(tensors_of(name, tensor.shape))
    folder.mkdir(parents=True, exist_ok=True)
    for file, shapes in shards.items():
        drawn = {
            name: noise[int(torch.randint(2**26, ())) :][: np.prod(shape)].view(shape)
            for name, shape in shapes.items()
        }
        save_file(
            {name: x.clone() + (x.ndim == 1) for name, x in drawn.items()}, folder / file, {"format": "pt"}
        )
    index = {"metadata": {}, "weight_map": {name: file for file, shapes in shards.items() for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)


config, folder = MODELS[args.model], args.folder / args.model
if not (folder / "config.json").exists():
    write_checkpoint(config, folder)
layer = config.num_hidden_layers // 2 - 1 if args.layer is None else args.layer
with tempfile.TemporaryDirectory() as scratch:
    rows = (args.tokens + args.held_out_tokens) // 128 + 2
    np.save(data := Path(scratch) / "ids.npy", np.random.default_rng(0).integers(3, 32_000, (rows, 128)))
    options = {
        "model": folder,
        "layer": layer,
        "data": data,
        "tokens": args.tokens,
        "whitener-tokens": args.tokens,
    }
    options |= {
        "held-out-tokens": args.held_out_tokens,
        "width": 1024,
        "batch-size": 256,
        "out": Path(scratch) / "run",
    }
    peak = peak_gigabytes(
        "train", *(part for name, value in options.items() for part in (f"--{name}", value))
    )
    record = read_json(Path(scratch) / "run" / "run.json")
assert record["scores"]["ce_loss_score"] is not None
model, blocks = ResidentModel(ModelFiles(str(folder)), torch.device("cpu")), range(layer + 1)
sae = (memory_needed(Recipe.from_dict(record["recipe"])) + 4 * config.hidden_size * args.tokens) / 1e9
weights, checked = model.weight_bytes(blocks) / 1e9, model.memory_needed(blocks) / 1e9 + sae
figures = (
    model.weight_bytes(range(config.num_hidden_layers), head=True) / 1e9,
    weights,
    1.2 * weights + 1.5 + sae,
    checked,
    peak,
)
print_table(
    ["Model and layer", "Checkpoint, GB", "Weights that run", "Bound", "The check", "Peak"],
    [f"{args.model}, layer {layer}", *(f"{each:.2f}" for each in figures)],
)
