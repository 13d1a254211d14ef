"""Each peer's own loader, and its own way of saving."""

import json
from pathlib import Path

import torch
import without_nnsight  # noqa: F401
from dictionary_learning.utils import load_dictionary
from harness import serve
from sae_lens import SAE
from sparsify import SparseCoder, SparseCoderConfig


def outputs(kind, folder, x):
    if kind == "sparsify":
        sae = SparseCoder.load_from_disk(folder)
        out = sae(x)
        return x.new_zeros(len(x), sae.num_latents).scatter_(
            1, out.latent_indices, out.latent_acts
        ), out.sae_out
    sae = SAE.load_from_disk(folder) if kind == "saelens" else load_dictionary(folder, "cpu")[0]
    return sae.encode(x), sae(x) if kind == "saelens" else sae.decode(sae.encode(x))


def scrambled(sae):
    for parameter in sae.parameters():
        parameter.copy_(torch.randn_like(parameter) / 4)
    return sae


def save_own(root, d):
    from dictionary_learning import AutoEncoder, GatedAutoEncoder, JumpReluAutoEncoder
    from dictionary_learning.trainers.batch_top_k import BatchTopKSAE
    from dictionary_learning.trainers.matryoshka_batch_top_k import MatryoshkaBatchTopKSAE
    from dictionary_learning.trainers.top_k import AutoEncoderTopK

    for name in (
        "standard",
        "topk",
        "jumprelu",
        "gated",
        "transcoder",
        "topk_skip_transcoder",
        "jumprelu_transcoder",
    ):
        config = {"architecture": name, "d_in": d, "d_sae": 64, "k": 5, "rescale_acts_by_decoder_norm": True}
        config |= {"d_out": d + 3, "apply_b_dec_to_input": False} if "transcoder" in name else {}
        scrambled(SAE.from_dict(config)).save_model(folder := root / f"SAELens's {name}")
        yield "saelens", folder
    for name, transcodes in ("SAE", False), ("skip transcoder", True):
        config = SparseCoderConfig(num_latents=64, k=5, transcode=transcodes, skip_connection=transcodes)
        scrambled(SparseCoder(d, config)).save_to_disk(folder := root / f"sparsify's {name}")
        yield "sparsify", folder
    plain = (each(d, 64) for each in (AutoEncoder, GatedAutoEncoder, JumpReluAutoEncoder))
    for sae in (
        *plain,
        AutoEncoderTopK(d, 64, 5),
        BatchTopKSAE(d, 64, 5),
        MatryoshkaBatchTopKSAE(d, 64, 5, [16, 48]),
    ):
        if hasattr(scrambled(sae), "threshold"):
            sae.threshold.abs_()
        (folder := root / f"dictionary_learning's {type(sae).__name__}").mkdir()
        torch.save(sae.state_dict(), folder / "ae.pt")
        (folder / "config.json").write_text(
            json.dumps({"trainer": {"dict_class": type(sae).__name__, "k": 5}})
        )
        yield "dictionary_learning", folder


@torch.no_grad()
def answer(exports, root, x):
    torch.manual_seed(0)
    return {
        str(folder): outputs(kind, str(folder), x)
        for kind, folder in [*exports, *save_own(Path(root), x.shape[1])]
    }


if __name__ == "__main__":
    serve(answer)
