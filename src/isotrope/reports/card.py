"""An SAE's model card."""

import json
from typing import Any

from isotrope.formats.common import hub_id as hub_name
from isotrope.formats.common import recorded_revision
from isotrope.paths import is_hub_id
from isotrope.reports.text import plain_markdown
from isotrope.sae import SAE


def model_card(sae: SAE, hub_id: str, record: dict[str, Any]) -> str:
    """`record` is the run's, if the SAE was trained here."""
    metadata, scores, joint = sae.metadata, record.get("scores", {}), sae.layout.is_joint
    facts = {
        "Model": metadata.get("model_name"),
        "Its revision": recorded_revision(sae),
        "Second model": (metadata.get("isotrope", {}).get("second") or {}).get("model"),
        "Hook": metadata.get("hook_name"),
        "Hook of the output": metadata.get("hook_name_out"),
        "Architecture": sae.architecture,
        "Input size": sae.d_in,
        "Latents": sae.width,
        "Whitening, folded in": metadata.get("whitening"),
        "Training data": metadata.get("dataset_path"),
        "Training tokens": metadata.get("training_tokens"),
        "Trained on tokens of norm up to" + ", in medians" * joint: metadata.get("isotrope", {}).get(
            "max_norm"
        ),
        "Held-out explained variance": scores.get("explained_variance"),
        "Held-out L0": scores.get("l0"),
        "Held-out dead share": scores.get("dead_share"),
        "Held-out CE loss score": scores.get("ce_loss_score"),
        "Held-out final output explained": scores.get("output_explained_variance"),
    }
    shown = {
        name: f"{value:.4g}" if isinstance(value, float) else str(value)
        for name, value in facts.items()
        if value is not None
    }
    owner, name, *inside = hub_id.strip("/").split("/")
    by_saelens = f"{json.dumps(f'{owner}/{name}')}, {json.dumps('/'.join(inside) or '.')}"
    lines = [
        *_front_matter(sae),
        "# Sparse autoencoder",
        "",
        "It takes and gives raw activations, "
        + ("side by side." if joint else "and is in SAELens's format."),
        "",
        "| | |",
        "|---|---|",
        *(f"| {name} | {plain_markdown(value)} |" for name, value in shown.items()),
        "",
        "```python",
        f"sae = isotrope.load({json.dumps(hub_id)})",
        *([] if joint else [f"sae = sae_lens.SAE.from_pretrained({by_saelens})"]),
        "```",
        "",
    ]
    if metadata.get("isotrope", {}).get("max_norm"):
        lines += [
            "It never saw BOS, padding or tokens above that norm. Other tools feed it those by default.",
            "",
        ]
    return "\n".join(lines)


def repository_card(sae: SAE, hub_id: str) -> str:
    """For a repository with an SAE in each folder."""
    example = f"sae = isotrope.load({json.dumps(hub_id)})"
    lines = [
        "# Sparse autoencoders",
        "",
        "Each folder holds one in SAELens's format, with a card of its own.",
        "",
    ]
    return "\n".join([*_front_matter(sae), *lines, "```python", example, "```", ""])


def _front_matter(sae: SAE) -> list[str]:
    model = hub_name(sae.metadata.get("model_name") or "")
    base = [f"base_model: {json.dumps(model)}"] if is_hub_id(model) else []
    return [
        "---",
        "library_name: saelens",
        "tags: [sparse-autoencoder, interpretability, isotrope]",
        *base,
        "---",
        "",
    ]
