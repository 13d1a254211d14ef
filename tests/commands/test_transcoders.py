import pytest
import torch
import transformers
from helpers import SMALL, make_trainer, transcoder_rows

import isotrope
from isotrope import InputError
from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.models import ModelFiles
from isotrope.training.warm_start import start_from


@pytest.fixture(scope="module")
def transcoder(tmp_path_factory, source):
    store = isotrope.collect(**source, transcode=True, tokens="20k", out=tmp_path_factory.mktemp("store"))
    return isotrope.train(activations=store, skip=True, lr=0.02, out=tmp_path_factory.mktemp("run"), **SMALL)


def mlp_rows(model, module, tokens):
    """Gemma 2 adds the MLP's output to the stream after a norm."""
    seen, mlp = [], model.get_submodule(module)
    last = getattr(model.get_submodule(module.removesuffix(".mlp")), "post_feedforward_layernorm", mlp)
    with (
        mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0])),
        last.register_forward_hook(lambda *call: seen.append(call[2])),
    ):
        model(tokens)
    return seen


@pytest.mark.parametrize("family", ["neox", "gpt2", "gemma2"])
def test_a_layers_number_means_its_mlp(tiny_models, family):
    hooked, tokens = (
        HookedModel(ModelFiles(str(tiny_models[family])), 1, torch.device("cpu"), transcode=True),
        torch.randint(100, (2, 9)),
    )
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_models[family], attn_implementation="eager"
    )
    expected = torch.cat(mlp_rows(stock, f"{hooked.files.blocks}.1.mlp", tokens), -1)
    torch.testing.assert_close(hooked.read(tokens), expected, atol=1e-4, rtol=1e-4)
    assert hooked.layout.d_in == 32


def test_each_side_has_its_own_whitener(transcoder):
    sae = transcoder.sae
    assert transcoder.scores["explained_variance"] > 0.7
    assert sae.architecture == "topk skip transcoder"
    assert (sae.metadata["hook_name"], sae.metadata["hook_name_out"]) == (
        "blocks.1.mlp.hook_in",
        "blocks.1.hook_mlp_out",
    )
    assert sae.input_whitener.variances.sum() > 3 * sae.whitener.variances.sum()


def test_eval_and_splice_put_it_in_the_modules_place(transcoder, source, task_file):
    options = {"data": source["data"], "context": 32, "tokens": "4k", "probe_seeds": 1, "quiet": True}
    scores, *references = isotrope.evaluate(transcoder, tasks=task_file, references=True, **options)
    assert scores["explained_variance"] == pytest.approx(transcoder.scores["explained_variance"], abs=0.03)
    assert scores["kl_div_score"] > 0.6
    assert scores["sae_top_5_test_accuracy"] > 0.6
    assert references[-1]["explained_variance"] < 0

    sae, model = transcoder.sae, transformers.AutoModelForCausalLM.from_pretrained(source["model"])
    with isotrope.splice(model, sae):
        x, y = mlp_rows(model, "gpt_neox.layers.1.mlp", torch.randint(2, 100, (2, 9)))
    torch.testing.assert_close(y, sae(x))


def test_browse(transcoder, source, tmp_path):
    page = isotrope.browse(
        transcoder, data=source["data"], context=32, tokens="2k", out=tmp_path / "pages", quiet=True
    )
    assert page.exists()


@pytest.mark.parametrize("kind", ["saelens", "sparsify"])
def test_export_keeps_the_function(transcoder, tmp_path, kind):
    back, x = isotrope.load(isotrope.export(transcoder, format=kind, out=tmp_path)), torch.randn(9, 32)
    assert isinstance(back, isotrope.Transcoder)
    torch.testing.assert_close(back(x), transcoder.sae(x))


def test_refusals(transcoder, trained, source, tmp_path):
    with pytest.raises(InputError, match="cannot hold a transcoder"):
        isotrope.export(transcoder, format="dictionary_learning", out=tmp_path / "a")
    with pytest.raises(InputError, match="add --transcode"):
        isotrope.train(activations=torch.randn(999, 32), init=transcoder.folder, out=tmp_path / "b")
    with pytest.raises(InputError, match="holds no activations"):
        isotrope.train(**source | {"layer": "embed_in"}, transcode=True, out=tmp_path / "c")
    store = isotrope.collect(**source, tokens="1k", out=tmp_path / "store")
    with pytest.raises(InputError, match="collect it with --transcode"):
        isotrope.train(activations=store, transcode=True, out=tmp_path / "d")


@pytest.mark.parametrize("arch", ["topk", "jumprelu"])
def test_fine_tuning_starts_from_the_same_function(arch):
    rows = transcoder_rows(d_out=18)
    first, second = (
        make_trainer(rows, arch=arch, inputs=24, skip=True, whitening=each) for each in ("none", "zca")
    )
    for batch in rows.split(64)[:10]:
        first.step(first.whiten(batch))
    start_from(second, sae := first.folded())
    torch.testing.assert_close(second.folded()(rows[:99, :24]), sae(rows[:99, :24]), atol=1e-4, rtol=0)
