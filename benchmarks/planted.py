"""`diff` on a known answer: a copy of a model in which some tokens' embeddings have gained a direction."""

import argparse
import itertools
from pathlib import Path

import torch
import transformers
from harness import print_table
from torch.nn.functional import cosine_similarity, normalize

import isotrope
from isotrope.activations.model_parts import blocks_path

TRIGGERS = [
    [" water", " three", " music", " because", " city", " small"],
    [" house", " never", " data", " found", " during", " red"],
    [" people"],
]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("work", type=Path)
parser.add_argument("--model", default="EleutherAI/pythia-70m-deduped")
parser.add_argument("--layer", type=int, default=1)
parser.add_argument("--data", nargs="+", default=["sample"])
parser.add_argument("--size", type=float, default=2.0, help="Of a direction, in norms of an embedding.")
parser.add_argument("--tokens", default="2M")
args = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
base, planted = (
    transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32) for _ in "ab"
)
embedding = planted.get_input_embeddings().weight.requires_grad_(False)
directions = normalize(
    torch.randn(len(TRIGGERS), embedding.shape[1], generator=torch.Generator().manual_seed(0))
)
for words, direction in zip(TRIGGERS, directions * args.size * embedding.norm(dim=1).median(), strict=True):
    embedding[[tokenizer(word)["input_ids"][-1] for word in words]] += direction
for each in planted, tokenizer:
    each.save_pretrained(args.work / "planted")


@torch.no_grad()
def true_change(words):
    """What the direction has become at the layer."""
    ids, seen = tokenizer([f"It was about the{word}" for word in words], return_tensors="pt")["input_ids"], []
    for model in base, planted:
        with model.get_submodule(blocks_path(model))[args.layer].register_forward_hook(
            lambda *call: seen.append(call[2])
        ):
            model(ids)
    return (seen[1] - seen[0])[:, -1].mean(0)


options = {
    "layer": args.layer,
    "data": args.data,
    "tokens": args.tokens,
    "width": 4096,
    "k": 32,
    "quiet": True,
}
options["profile_tokens"] = 200_000
found = isotrope.diff(args.model, args.work / "planted", **options, out=args.work / "diff")
listed, table = found.of_kind(), [["Trigger tokens", "Latents listed", "The weightiest", "Δ", "Cosine"]]
for words in TRIGGERS:
    own = [each for each in listed if found.fires_on[each.latent][0] in words]
    cosine = own and cosine_similarity(found.directions[own[0].latent], true_change(words), dim=0)
    table.append(
        [len(words), len(own), *((own[0].kind, f"{own[0].delta:.2f}", f"{cosine:.2f}") if own else "–––")]
    )
print_table(*table)
others = [each for each in listed if found.fires_on[each.latent][0] not in itertools.chain(*TRIGGERS)]
print(f"Listed on other tokens: {len(others)}", [found.fires_on[each.latent][:3] for each in others])
same = isotrope.diff(args.model, args.model, **options, out=args.work / "same")
print(f"Listed between identical models: {len(same.of_kind())}")
