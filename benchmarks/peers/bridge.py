"""What SAELens makes of folders that isotrope wrote: the activations that it feeds them, and its folding."""

import torch
from harness import serve
from sae_lens import SAE
from sae_lens.load_model import load_model


def answer(folders, tokens, processing=None):
    found = []
    for folder in folders:
        sae = SAE.load_from_disk(folder)
        metadata = sae.cfg.metadata
        options = processing or metadata.model_from_pretrained_kwargs
        model = load_model(
            metadata.model_class_name,
            metadata.model_name,
            "cpu",
            dict(options or {}) | {"dtype": torch.float32},
        )
        hooks = [each for each in (metadata.hook_name, metadata.hook_name_out) if each]
        with torch.no_grad():
            _, cache = model.run_with_cache(tokens, names_filter=hooks)
        entry = {"activations": torch.cat([cache[hook].flatten(2).float() for hook in hooks], -1)}
        if getattr(sae.cfg, "rescale_acts_by_decoder_norm", False):
            sae.fold_W_dec_norm()
        found.append(entry | {"latents": sae.encode(cache[hooks[0]]).detach()})
    return found


if __name__ == "__main__":
    serve(answer)
