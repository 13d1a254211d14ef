"""SAELens from texts to each text's largest latents: `run_with_cache`, then `encode`."""

import torch
from harness import serve, timed
from sae_lens import SAE
from sae_lens.load_model import load_model


@torch.inference_mode()
def answer(folder, texts, layer):
    sae = SAE.load_from_disk(folder)
    hook = sae.cfg.metadata.hook_name
    model = load_model("TransformerBridge", sae.cfg.metadata.model_name, "cpu")

    def pooled(texts, size):
        parts = []
        for start in range(0, len(texts), size):
            tokens = model.to_tokens(texts[start : start + size], prepend_bos=True)
            _, cache = model.run_with_cache(tokens, names_filter=hook, stop_at_layer=layer + 1)
            kept = tokens != model.tokenizer.pad_token_id
            parts.append((sae.encode(cache[hook]) * kept[..., None]).amax(1))
        return torch.cat(parts)

    pooled(texts[:8], 8)
    by_length = sorted(texts, key=lambda text: len(model.tokenizer(text)["input_ids"]))
    return {
        "in the order given": timed(lambda: pooled(texts, 16))[0],
        "sorted by length": min(timed(lambda size=size: pooled(by_length, size))[0] for size in (8, 16, 32)),
    }


if __name__ == "__main__":
    serve(answer)
