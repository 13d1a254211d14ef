"""Every conversion in SAELens's registry through both loaders, and what we save through SAELens's own models.

The published weights are never fetched: each file is small and random, in the published layout.
"""

import tempfile
from collections import Counter
from pathlib import Path

import torch
from harness import ask_peer, print_table

import isotrope
from isotrope.activations.hook_points import HOOKS, NORMALISED
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.models import ModelFiles
from isotrope.formats.common import hub_id, recorded_input, recorded_layer, recorded_model
from isotrope.formats.releases import on_the_hub
from isotrope.paths import is_hub_id

CPU = torch.device("cpu")


def gap(ours, theirs):
    return float((ours - theirs).abs().max() / theirs.abs().max())


def compare(entry, folder):
    """The largest gap, or why the SAE does not count."""
    try:
        sae = isotrope.load(folder / on_the_hub(entry["source"]) if "x" in entry else entry["source"])
    except isotrope.InputError as error:
        return "refused: " + str(error).partition(" uses ")[2].partition(", which")[0]
    hooks = [each for each in (recorded_input(sae), recorded_layer(sae)) if each]
    theirs = [each.replace("hook_embed", "blocks.0.hook_resid_pre") for each in entry["hooks"] if each]
    assert hooks == theirs and all(each.split(".", 2)[2] in (*HOOKS, NORMALISED) for each in hooks), entry[
        "source"
    ]
    model = recorded_model(sae, "")
    assert is_hub_id(model), entry["source"]
    if model.lower().split("/")[1] != hub_id(entry["model"]).lower().split("/")[-1]:
        print(
            f"{entry['source']}: we take {model}, as the registry does, and SAELens's loader {entry['model']}"
        )
    # These read z with the value biases moved out, which is checked on GPT-2 below.
    shift = (
        sae.b_dec - torch.load(folder / entry["saes"][0])["b_dec"] if "hook-z-kk" in entry["source"] else 0
    )
    x = entry["x"] + shift
    assert entry["latents"].count_nonzero()
    return max(gap(sae.encode(x), entry["latents"]), gap(sae(x) - shift, entry["output"]))


with tempfile.TemporaryDirectory() as scratch:
    folder, outcomes, gaps = Path(scratch), {}, []
    for entry in (entries := ask_peer("trainers", "registry.py", folder=scratch)):
        result = compare(entry, folder)
        if not isinstance(result, str) and result >= 1e-4:
            print(f"{entry['source']} differs by {result:.1e}")
        gaps += [] if isinstance(result, str) else [result]
        outcomes |= dict.fromkeys(
            entry["saes"], result if isinstance(result, str) else "equal" if result < 1e-4 else "DIFFERENT"
        )
    print_table(["Outcome", "SAEs"], *Counter(outcomes.values()).items(), ["All", len(outcomes)])
    print(f"{len(entries)} conversions; the largest gap is {max(gaps):.1e} of the largest value.\n")

    tokens, rows = (
        torch.randint(300, 3000, (2, 12)),
        [["Saved by isotrope", "Activations' gap", "Latents' gap"]],
    )
    pythia, llama, gpt2 = (
        "EleutherAI/pythia-70m-deduped",
        "HuggingFaceTB/SmolLM2-135M",
        "openai-community/gpt2",
    )
    cases = [
        {"model": pythia, "layer": 1, "revision": "main", "whitening": "none"},
        {"model": gpt2, "layer": "blocks.1.attn.hook_z"},
        {"model": gpt2, "layer": "blocks.1.hook_resid_mid"},
        {"model": llama, "layer": 1, "transcode": True, "arch": "relu"},
        {
            "model": llama,
            "layer": "blocks.1.hook_mlp_out",
            "input_layer": f"blocks.1.{NORMALISED}",
            "transcode": True,
            "arch": "relu",
        },
        {"model": llama, "layer": "layers.1.mlp.up_proj", "transcode": True, "arch": "jumprelu"},
    ]
    small = {
        "data": "sample",
        "tokens": 8192,
        "held_out_tokens": 256,
        "width": 256,
        "batch_size": 256,
        "quiet": True,
    }
    runs = [isotrope.train(**case, **small, out=folder / f"run-{i}") for i, case in enumerate(cases)]
    question = {"folders": [str(run.folder) for run in runs], "tokens": tokens}
    for case, run, theirs in zip(cases, runs, ask_peer("trainers", "bridge.py", **question), strict=True):
        hooked = HookedModel(
            ModelFiles(case["model"]), case["layer"], CPU, "transcode" in case, case.get("input_layer")
        )
        x, saved = hooked.read(tokens), run.sae.metadata
        gaps = gap(x, theirs["activations"]), gap(run.sae.encode(run.sae.layout.inputs(x)), theirs["latents"])
        rows.append(
            [
                f"{saved['model_name']} {saved['hook_name']} {saved.get('hook_name_out', '')}",
                *(f"{each:.0e}" for each in gaps),
            ]
        )

    # A stand-in for each, to read the activations that TransformerLens gives with its weights processed.
    for run, hook, processing in (
        (runs[2], "blocks.1.hook_resid_mid", {"center_writing_weights": True}),
        (
            runs[1],
            "blocks.1.attn.hook_z",
            {"fold_ln": True, "fold_value_biases": True, "center_writing_weights": True},
        ),
    ):
        (theirs,) = ask_peer(
            "trainers", "bridge.py", folders=[str(run.folder)], tokens=tokens, processing=processing
        )
        sae, x = run.sae, HookedModel(ModelFiles(gpt2), hook, CPU).read(tokens)
        sae.metadata["model_from_pretrained_kwargs"] = processing
        sae = isotrope.load(sae.save(folder / hook))
        rows.append(
            [
                f"As if trained with {', '.join(processing)}",
                "–",
                f"{gap(sae.encode(x), theirs['latents']):.0e}",
            ]
        )
    print_table(*rows)
