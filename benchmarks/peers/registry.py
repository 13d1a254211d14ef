"""Writes a small SAE for each distinct conversion in SAELens's registry, and loads it with SAELens."""

import re
import zlib
from pathlib import Path
from unittest.mock import patch

import torch
from harness import serve
from huggingface_hub.errors import EntryNotFoundError
from published import write
from sae_lens import SAE
from sae_lens.loading import pretrained_sae_loaders as loaders
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory
from safetensors.torch import load_file


def conversion(name, release, path):
    """SAEs with the same answer go through the same code with the same settings."""
    shape = re.sub(
        r"\d+|small|medium|big|\.pt$|_step_",
        "",
        path.split("/")[0] if release.conversion_func == "gemma_2" else path,
    )
    return name, shape


def answer(folder):
    folder, groups, found = Path(folder), {}, []
    for name, release in get_pretrained_saes_directory().items():
        for sae_id, path in release.saes_map.items():
            key = *conversion(name, release, path), bool(release.norm_scaling_factor.get(sae_id))
            groups.setdefault(key, []).append((release, sae_id, path))

    def fetch(repo_id, filename, subfolder=None, **_):
        if not (path := folder / repo_id / (subfolder or "") / filename).exists():
            raise EntryNotFoundError(filename)
        return str(path)

    def shapes(repo_id, filename):
        return {name: list(each.shape) for name, each in load_file(fetch(repo_id, filename)).items()}

    for (name, *_), members in groups.items():
        release, sae_id, path = members[0]
        entry = {"source": f"{name}/{sae_id}", "saes": [f"{release.repo_id}/{each}" for *_, each in members]}
        scale = release.norm_scaling_factor.get(sae_id)
        # Releases share files.
        torch.manual_seed(zlib.crc32(f"{release.repo_id}/{path}".encode()))
        written = write(folder / release.repo_id, path, release.conversion_func, sae_id, release.model, scale)
        if written:
            d, width = written
            loader = loaders.NAMED_PRETRAINED_SAE_LOADERS[release.conversion_func or "sae_lens"]

            def small(loader=loader, d=d, width=width, **given):
                """Some loaders know the sizes from a name."""
                given["cfg_overrides"] |= {"d_in": d, "d_sae": width, "d_out": d}
                return loader(**given)

            with patch.multiple(loaders, hf_hub_download=fetch, get_safetensors_tensor_shapes=shapes):
                sae = SAE.from_pretrained(name, sae_id, converter=small).requires_grad_(False)
            sae.turn_off_forward_pass_hook_z_reshaping()
            x = (torch.randn(64, d) + 0.5) / (scale or 1)
            metadata = sae.cfg.metadata
            processing = metadata.model_from_pretrained_kwargs or {}
            centred = processing.get("center_writing_weights") and "hook_z" not in metadata.hook_name
            read = x - x.mean(1, keepdim=True) if centred else x
            entry |= {"x": x, "latents": sae.encode(read), "output": sae(read) + (x - read)}
            entry |= {"hooks": [metadata.hook_name, metadata.hook_name_out], "model": metadata.model_name}
        found.append(entry)
    return found


if __name__ == "__main__":
    serve(answer)
