import pytest
import torch
import transformers
from helpers import CPU

from isotrope import InputError
from isotrope.activations import calibration, mixed_precision
from isotrope.activations.from_model import ModelSource
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.model_parts import blocks_path
from isotrope.activations.models import ModelFiles
from isotrope.config import SourceOptions
from isotrope.whitening import Moments, Whitener


def stock(name, module, tokens, depth=None):
    model, seen = (
        transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        ),
        [],
    )
    model.get_submodule(module).register_forward_hook(lambda _module, _inputs, output: seen.append(output))
    with torch.no_grad():
        if depth:
            del model.get_submodule(blocks_path(model))[depth:]
        logits = model(tokens, logits_to_keep=1 if depth else 0).logits
    return seen[0][0] if isinstance(seen[0], tuple) else seen[0], logits


@pytest.mark.parametrize("family", ["neox", "gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("layer", [0, 2, "blocks.1.hook_mlp_out", "blocks.1.hook_attn_out"])
def test_reads_and_splices_as_the_stock_model(tiny_models, family, layer):
    hooked, tokens = (
        HookedModel(ModelFiles(str(tiny_models[family])), layer, CPU),
        torch.randint(122, (3, 20)),
    )
    x, logits = stock(tiny_models[family], hooked.point.module, tokens)
    torch.testing.assert_close(hooked.read(tokens), x, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(hooked.logits(tokens, x), logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(hooked.logits(tokens, 0 * x), logits, atol=1e-2)


def test_runs_only_its_side_of_the_tap(tiny_models):
    hooked, tokens, ran = (
        HookedModel(ModelFiles(str(tiny_models["llama"])), "layers.1", CPU),
        torch.randint(122, (1, 9)),
        [],
    )
    hooked.logits(tokens, hooked.read(tokens))
    for i, block in enumerate(hooked.whole().model.layers):
        block.mlp.register_forward_hook(lambda *_, i=i: ran.append(i))
    x = hooked.read(tokens)
    assert ran == [0, 1]
    hooked.logits(tokens, x)
    assert ran == [0, 1, 2]


@pytest.mark.parametrize(
    ("layer", "message"), [(3, "blocks are 0 to 2"), (-1, "no layer -1"), ("layers.1.mpl", "did you mean")]
)
def test_unknown_layer(tiny_models, layer, message):
    with pytest.raises(InputError, match=message):
        HookedModel(ModelFiles(str(tiny_models["neox"])), layer, CPU)


@pytest.fixture
def with_bfloat16(monkeypatch):
    """Whether or not this processor is fast at it."""
    monkeypatch.setattr(mixed_precision, "model_dtype", lambda _: torch.bfloat16)


@pytest.mark.usefixtures("with_bfloat16")
def test_precision_falls_back_when_it_is_not_enough(source, monkeypatch):
    assert ModelSource(SourceOptions(**source)).provenance.precision == "bfloat16"
    assert ModelSource(SourceOptions(**source, precision="float32")).provenance.precision == "float32"
    monkeypatch.setattr(calibration, "ERROR_LIMIT", 1e-4)
    found = ModelSource(SourceOptions(**source)).calibration
    assert (found.precision, [each.dtype for each, _ in found.codings]) == ("float32", [torch.float32])


@pytest.mark.parametrize(
    ("model", "layer"),
    [("EleutherAI/pythia-70m-deduped", 3), ("openai-community/gpt2", 1), ("HuggingFaceTB/SmolLM2-135M", 2)],
)
def test_real_models_stay_within_three_percent(model, layer):
    source = ModelSource(SourceOptions(model=model, layer=layer, data="sample", held_out_tokens="12k"))
    # Not the contexts that the precision was chosen on.
    tokens = source.held_out_contexts()[-20:]
    exact = stock(model, source.provenance.module, tokens, depth=layer + 1)[0]
    kept, counts = source.exclusion.apply(exact, tokens)
    whitener = Whitener.pca(Moments.of([exact[kept]]))
    assert calibration.whitened_error(source.hooked.read(tokens)[kept], exact[kept], whitener) < 0.03
    assert counts.special >= len(tokens)
