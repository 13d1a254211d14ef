"""A model as `transformers` runs it."""

import torch
import transformers
from harness import median_seconds

from isotrope.activations.model_parts import blocks_path


@torch.inference_mode()
def stock_rate(name, layer=None, context=128, dtype=torch.float32):
    """Tokens a second, without the head and the blocks after `layer`, at the better of two batch sizes."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if layer is not None:
        del model.get_submodule(blocks_path(model))[layer + 1 :]
    batches = {size: torch.randint(1000, (5, size // context, context)) for size in (1024, 2048)}
    return max(size / median_seconds(model.base_model, each, warm_up=1) for size, each in batches.items())
