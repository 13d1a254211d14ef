from importlib.util import find_spec

import pytest
import torch

from isotrope.config import SaeOptions
from isotrope.devices import has_wide_vnni
from isotrope.kernels import kernels_for
from isotrope.layout import Layout
from isotrope.reports.scores import HEADLINES
from isotrope.sae import SAE, JumpRelu, Relu, TopK
from isotrope.training.initialisation import initialise
from isotrope.training.presets import make_recipe
from isotrope.training.space import WhitenedSpace, span_moments
from isotrope.training.trainer import Trainer

SMALL = {"width": 96, "batch_size": 128, "tokens": 12_800, "quiet": True}
PAPER_METRICS = set(list(HEADLINES)[:6])
CPU = torch.device("cpu")
_cuda, _mps = torch.cuda.is_available(), torch.mps.is_available()
needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(not _cuda, reason="needs CUDA")]
needs_mps = [pytest.mark.gpu, pytest.mark.skipif(not _mps, reason="needs MPS")]
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs triton")
# Without a GPU, Triton's kernels run in its interpreter.
TRITON = "triton cuda" if _cuda else "triton"
triton_marks = [needs_triton, *(needs_cuda if _cuda else [])]
ON_GPUS = [pytest.param("portable cuda", marks=needs_cuda), pytest.param("portable mps", marks=needs_mps)]


def activations(rows=6000, d=24, seed=0):
    """Sparse features under an ill-conditioned mixing, off centre."""
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(3 * d, d, generator=generator) * torch.logspace(0, -1.5, d)
    rotation = torch.linalg.qr(torch.randn(d, d, generator=generator))[0]
    code = (torch.rand(rows, 3 * d, generator=generator) < 1 / d) * (
        1 + torch.rand(rows, 3 * d, generator=generator)
    )
    return (code @ features + 0.005 * torch.randn(rows, d, generator=generator)) @ rotation + 1


def transcoder_rows(rows=6000, d_in=24, d_out=24):
    """Inputs beside a function of them that is partly linear."""
    x, generator = activations(rows, d_in), torch.Generator().manual_seed(1)
    first, second, direct = (torch.randn(d_in, d, generator=generator) / 4 for d in (d_in, d_out, d_out))
    return torch.cat([x, ((x - 1) @ first).relu() @ second + x @ direct], 1)


needs_vnni = pytest.mark.skipif(not has_wide_vnni(), reason="needs AVX-512 VNNI")
INT16 = pytest.param(torch.int16, marks=needs_vnni)


def make_kernels(back_end, dtype=torch.float32):
    """A back end's name, then optionally 'dense' or a device."""
    name, *rest = back_end.split()
    device = torch.device(next((each for each in rest if each != "dense"), "cpu"))
    if name == "triton":
        from isotrope.kernels.cuda.backend import TritonKernels

        kernels = TritonKernels(device, dtype)
    else:
        kernels = kernels_for(device, dtype, "portable" if name == "portable" else "auto")
    kernels.dense_above = -1 if "dense" in rest else 2
    return kernels


def make_trainer(x, back_end="numba", dtype=torch.float32, change=lambda recipe: recipe, **options):
    options = {"width": 100, "batch_size": 64, "tokens": 6400, "whitening": "pca"} | options
    layout = options.pop("layout", None) or Layout.of(x.shape[1], options.pop("inputs", 0))
    recipe = change(make_recipe(SaeOptions(**options), layout))
    space = WhitenedSpace.fit(recipe.whitening, layout, span_moments(layout, [x]), x[:512])
    trainer = Trainer(recipe, space, make_kernels(back_end, dtype))
    initialise(trainer, x.to(trainer.device).split(recipe.batch_size))
    return trainer


def random_sae(kind="topk", d=16, width=48, seed=0, metadata=None, centres_input=True):
    generator = torch.Generator().manual_seed(seed)
    W_enc, b_enc, W_dec, b_dec, threshold = (
        torch.randn(shape, generator=generator) / 3
        for shape in ((d, width), (width,), (width, d), (d,), (width,))
    )
    activation = {"topk": TopK(5), "relu": Relu(), "jumprelu": JumpRelu(threshold.abs())}[kind]
    return SAE(activation, W_enc, b_enc, W_dec, b_dec, metadata, centres_input)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def weights(result):
    return (result.folder / "sae_weights.safetensors").read_bytes()


def stop_at(monkeypatch, step, stop):
    real = Trainer.step

    def stopping(trainer, *batch):
        if trainer.steps_done == step:
            monkeypatch.setattr(Trainer, "step", real)
            stop(trainer)
        real(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", stopping)
