"""Our exports through the peers' loaders, and the peers' files through ours. Exits non-zero on a mismatch."""

import itertools
import sys
import tempfile
from pathlib import Path

import torch
from harness import ask_peer, print_table

import isotrope
from isotrope.architectures import ARCHITECTURES
from isotrope.sae import SAE, JumpRelu

torch.manual_seed(0)
data = torch.randn(20_000, 32) @ torch.randn(32, 32) / 4 + 1
x = data[:200]
with tempfile.TemporaryDirectory() as scratch:
    root = Path(scratch)
    options = {"activations": data, "width": 128, "tokens": "50k", "batch_size": 256, "quiet": True}
    ours = {arch: isotrope.train(arch=arch, out=root / arch, **options).sae for arch in ARCHITECTURES}
    relu = ours["relu"]
    ours["relu, rescaled"] = relu.rescaled(torch.rand(128) + 0.5)
    ours["jumprelu, uncentred"] = SAE(
        JumpRelu(torch.rand(128)), relu.W_enc, relu.b_enc, relu.W_dec, relu.b_dec, centres_input=False
    )
    options["activations"] = torch.cat([data, data.relu() @ torch.randn(32, 32)], 1)
    for arch, skip in itertools.product(("topk", "relu", "gated"), (False, True)):
        name = arch + " skip" * skip + " transcoder"
        ours[name] = isotrope.train(arch=arch, transcode=True, skip=skip, out=root / name, **options).sae
    expected = {str(root / name): sae for name, sae in ours.items() if (root / name).exists()}
    exports = [("saelens", folder) for folder in expected]
    for name, sae in ours.items():
        for kind in "saelens", "sparsify", "dictionary_learning":
            if not {
                "sparsify": isinstance(sae.activation, JumpRelu),
                "dictionary_learning": "transcoder" in name,
            }.get(kind):
                folder = str(isotrope.export(sae, format=kind, out=root / f"{name} to {kind}"))
                exports.append((kind, folder))
                expected[folder] = sae
    gaps = {}
    for folder, theirs in ask_peer("trainers", "loaders.py", exports=exports, root=scratch, x=x).items():
        sae = expected.get(folder) or isotrope.load(folder)
        pairs = zip((sae.encode(x), sae(x)), theirs, strict=True)
        gaps[Path(folder).name] = [float((a - b).abs().max() / b.abs().max()) for a, b in pairs]
print_table(
    ["SAE", "Latents", "Reconstruction"],
    *([name, *(f"{gap:.0e}" for gap in both)] for name, both in gaps.items()),
)
sys.exit(max(map(max, gaps.values())) > 1e-4)
