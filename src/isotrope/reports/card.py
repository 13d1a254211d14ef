"""An SAE's model card."""

import json
from typing import Any

from isotrope.paths import is_hub_id
from isotrope.reports.text import plain_markdown
from isotrope.sae import SAE


def model_card(sae: SAE, hub_id: str, record: dict[str, Any]) -> str:
    """`record` is the run's, if the SAE was trained here."""
    metadata, scores = sae.metadata, record.get("scores", {})
    facts = {
        "Model": metadata.get("model_name"),
        "Hook": metadata.get("hook_name"),
        "Architecture": sae.architecture,
        "Input size": sae.d_in,
        "Latents": sae.width,
        "Whitening, folded in": metadata.get("whitening"),
        "Training data": metadata.get("dataset_path"),
        "Training tokens": metadata.get("training_tokens"),
        "Trained on tokens of norm up to": metadata.get("isotrope", {}).get("max_norm"),
        "Held-out explained variance": scores.get("explained_variance"),
        "Held-out L0": scores.get("l0"),
        "Held-out dead share": scores.get("dead_share"),
        "Held-out CE loss score": scores.get("ce_loss_score"),
    }
    shown = {
        name: f"{value:.4g}" if isinstance(value, float) else str(value)
        for name, value in facts.items()
        if value is not None
    }
    base = (
        [f"base_model: {json.dumps(model)}"] if is_hub_id(model := metadata.get("model_name") or "") else []
    )
    lines = [
        "---",
        "library_name: saelens",
        "tags: [sparse-autoencoder, interpretability, isotrope]",
        *base,
        "---",
    ]
    lines += [
        "",
        "# Sparse autoencoder",
        "",
        "It takes and gives raw activations, and is in SAELens's format.",
        "",
    ]
    lines += [
        "| | |",
        "|---|---|",
        *(f"| {name} | {plain_markdown(value)} |" for name, value in shown.items()),
    ]
    lines += ["", "```python", "import isotrope", "", f"sae = isotrope.load({json.dumps(hub_id)})", "```", ""]
    return "\n".join(lines)
