"""The fastest of the peers' `encode`."""

import torch
from harness import median_seconds, serve
from sae_lens import SAE
from sparsify import SparseCoder


@torch.no_grad()
def answer(folders, device, **inputs):
    saes = (
        SAE.load_from_disk(folders["saelens"], device),
        SparseCoder.load_from_disk(folders["sparsify"], device),
    )
    return {
        name: min(median_seconds(sae.encode, [x.to(device) for x in batches]) for sae in saes)
        for name, batches in inputs.items()
    }


if __name__ == "__main__":
    serve(answer)
