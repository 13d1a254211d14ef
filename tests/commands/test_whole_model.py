"""Several layers in one command: a dictionary each, a cross-layer transcoder, or a crosscoder."""

import gzip
import json
import os
import signal

import pytest
import tiny
import torch
import transformers
import yaml
from helpers import SMALL, stop_at, weights
from safetensors.torch import load_file

import isotrope
from isotrope import InputError, cli
from isotrope.activations import batches, from_model
from isotrope.activations.hooked_model import HookedModel
from isotrope.text.contexts import Contexts
from isotrope.training import room

KINDS = {
    "cross-layer": {"transcode": True, "cross_layer": True, "layer": "all"},
    "set": {"transcode": True, "layer": "all", "skip": True},
    "layers": {"crosscode": True, "layer": [0, 2]},
    "models": {"crosscode": True, "layer": 1},
}
SCORING = {"context": 32, "tokens": 4096, "ce_tokens": 4096, "precision": "float32", "quiet": True}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, source):
    def change(model):
        model.gpt_neox.layers[0].mlp.dense_4h_to_h.weight.mul_(1.5)

    return tiny.edited(tmp_path_factory.mktemp("tuned"), source["model"], change)


@pytest.fixture(scope="module")
def options(source, tuned):
    shared = source | SMALL | {"arch": "batchtopk", "k": 8, "precision": "float32", "held_out_tokens": 4096}
    return {name: shared | own for name, own in KINDS.items()} | {
        "models": shared | KINDS["models"] | {"model": [source["model"], tuned]}
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory, options):
    return {
        name: isotrope.train(**own, out=tmp_path_factory.mktemp("runs") / name)
        for name, own in options.items()
    }


@pytest.fixture
def model_tokens(monkeypatch):
    real, counts = HookedModel._read_all, []
    monkeypatch.setattr(
        HookedModel, "_read_all", lambda own, ids: counts.append(ids.numel()) or real(own, ids)
    )
    return counts


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(from_model, "CHUNK_TOKENS", 1024)
    monkeypatch.setattr(batches, "WINDOW_ROWS", 2048)
    monkeypatch.setattr(batches, "WINDOW_CONTEXTS", 1)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("passes", [1, 3])
def test_layers_share_one_pass_and_match_lone_runs(tmp_path, source, model_tokens, monkeypatch, passes):
    # This limit leaves out other tokens in each layer, so that their batches drift apart.
    shared = (
        source | SMALL | {"passes": passes, "max_norm_ratio": 1.15, "precision": "float32", "tokens": "24k"}
    )
    shared |= {"whitener_tokens": 4096, "held_out_tokens": 512}
    lone = isotrope.train(**shared | {"layer": 2}, out=tmp_path / "lone")
    one, real, streams = sum(model_tokens), Contexts.training_with_documents, []
    monkeypatch.setattr(Contexts, "training_with_documents", lambda *call: streams.append(1) or real(*call))
    every = isotrope.train(**shared | {"layer": "ALL"}, out=tmp_path / "all")
    assert weights(every[2]) == weights(lone) and every[2].scores == lone.scores
    assert len({each.tokens["read"]["high_norm"] for each in every.values()}) == 3
    assert sum(model_tokens) - one < 1.4 * one
    assert len(streams) <= 3
    assert list(every) == [0, 1, 2] and "layer-1" in str(every)
    scored = isotrope.evaluate(every, data=source["data"], metrics="core", **SCORING)
    assert [each.name[-7:] for each in scored] == ["layer-0", "layer-1", "layer-2"]
    assert "layer-2" in isotrope.report(every, out=tmp_path / "report").read_text()


def test_layers_that_do_not_fit_together_take_further_passes(tmp_path, source, monkeypatch, capsys):
    shared = source | SMALL | {"layer": [0, 2]}
    whole = isotrope.train(**shared, out=tmp_path / "whole")
    monkeypatch.setattr(room, "MEMORY_SHARE", 0)
    stop_at(monkeypatch, 20, lambda _: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        isotrope.train(**shared, out=tmp_path / "cut")
    with pytest.raises(InputError, match="lacks layer 2"):
        isotrope.load(tmp_path / "cut")
    assert cli.main(["train", "--out", str(tmp_path / "cut"), "--quiet"]) == 0
    assert "layer-2" in capsys.readouterr().out
    assert list(map(weights, isotrope.train(out=tmp_path / "cut").values())) == list(
        map(weights, whole.values())
    )


@pytest.mark.parametrize("store", ["", 'store = { tokens = "13k" }'])
def test_a_study_shares_the_pass(tmp_path, source, model_tokens, store):
    def tokens_for(layers, out):
        (file := tmp_path / "study.toml").write_text(
            f"""source = {{ model = "{source["model"]}", layer = {layers}, data = "{source["data"]}" }}
            grid = {{ context = 32 }}
            train = {{ width = 64, k = 4, batch_size = 256, tokens = "12k", held_out_tokens = 512 }}
            compare = {{ whitening = ["none", "gentle"] }}
            eval = {{ metrics = "core", context = 32, tokens = 512, ce_tokens = 512 }}
            {store}"""
        )
        model_tokens.clear()
        report = isotrope.run_study(file, out=tmp_path / out, quiet=True)
        return [result.failure for result in report.results], model_tokens.count(16_384)

    assert tokens_for([0, 1, 2], "three") == ([None] * 6, tokens_for([2], "one")[1])
    assert list(map(bool, tokens_for([1, 9], "bad")[0])) == [False, False, True, True]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("kind", "arch"),
    [
        *(("cross-layer", arch) for arch in ("topk", "batchtopk", "jumprelu")),
        ("set", "topk"),
        ("layers", "jumprelu"),
        ("models", "batchtopk"),
    ],
)
def test_resuming_is_exact_and_a_run_can_be_extended(tmp_path, options, monkeypatch, kind, arch):
    own = options[kind] | {"arch": arch, "k": None, "l0": 6, "precision": "auto", "whitener_tokens": 2048}
    whole = isotrope.train(**own, out=tmp_path / "whole")
    stop_at(monkeypatch, 61, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        isotrope.train(**own, out=tmp_path / "cut")
    resumed = isotrope.train(out=tmp_path / "cut", quiet=True)
    assert resumed.sae.checksum() == whole.sae.checksum()
    longer = isotrope.train(out=tmp_path / "cut", tokens="25k", quiet=True)
    before, after = (
        (each[1] if kind == "set" else each).scores["explained_variance"] for each in (whole, longer)
    )
    assert after > before > 0.3


def mlp_rows(model, ids, replace=None):
    inputs, outputs = [], []

    def hook(_mlp, args, output):
        inputs.append(args[0])
        outputs.append(output)
        return replace and replace(inputs, output)

    handles = [block.mlp.register_forward_hook(hook) for block in model.gpt_neox.layers]
    with torch.no_grad():
        logits = model(ids).logits
    for handle in handles:
        handle.remove()
    return torch.cat(inputs, -1), torch.cat(outputs, -1), logits


@pytest.mark.parametrize("kind", ["cross-layer", "set"])
def test_eval_matches_a_model_with_every_mlp_replaced(runs, source, kind):
    from isotrope.commands.evaluate import Evaluator

    config = isotrope.EvalConfig(data=source["data"], max_norm_ratio="inf", **SCORING)
    evaluator, sae = Evaluator(config), runs[kind].sae
    (scores,) = evaluator.each({kind: sae})
    ids = torch.from_numpy(evaluator._context.contexts.tokens)
    model, kept = transformers.AutoModelForCausalLM.from_pretrained(source["model"]), ids != 0

    def replace(inputs, output):
        so_far = torch.nn.functional.pad(torch.cat(inputs, -1), (0, 32 * (3 - len(inputs))))
        return torch.where(kept[..., None], sae(so_far).split(32, -1)[len(inputs) - 1], output)

    x, y, _ = mlp_rows(model, ids)
    losses = torch.nn.functional.cross_entropy(
        mlp_rows(model, ids, replace)[2][:, :-1].transpose(1, 2), ids[:, 1:], reduction="none"
    )
    assert scores["ce_loss_with_sae"] == pytest.approx(
        float(losses[kept[:, :-1] & kept[:, 1:]].mean()), abs=1e-3
    )
    x, y = x[kept], y[kept]
    explained = 1 - (sae(x) - y).square().mean(0).view(3, -1).sum(1) / y.var(0).view(3, -1).sum(1)
    assert [scores[f"explained_variance/layer {i}"] for i in range(3)] == pytest.approx(
        explained.tolist(), abs=2e-3
    )
    assert scores["explained_variance"] == pytest.approx(float(explained.mean()), abs=2e-3)
    l0 = (sae.encode(x) > 0).view(len(x), 3, -1).sum(2).float().mean(0)
    assert [scores[f"l0/layer {i}"] for i in range(3)] == pytest.approx(l0.tolist(), abs=0.01)
    assert "probes read one layer" in scores.skipped["the tasks"]


@pytest.mark.parametrize("kind", ["layers", "models"])
def test_a_crosscoder_is_scored_and_used_in_each_of_its_sources(tmp_path, runs, source, tuned, kind):
    run, places = runs[kind], {"layers": ((source["model"], 0), (source["model"], 2))}
    (scores,) = evaluation = isotrope.evaluate(run, data=source["data"], **SCORING)
    for name, own in run.scores["parts"].items():
        assert scores[f"explained_variance/{name}"] == pytest.approx(own["explained_variance"], abs=0.05)
        assert scores[f"ce_loss_increase/{name}"] == pytest.approx(own["ce_loss_increase"], abs=0.05)
        assert f"CE loss score, {name}" in str(evaluation) and name in str(run)
    ids, rows = torch.arange(10)[None] * 3, []
    for folder, layer in places.get(kind, ((source["model"], 1), (tuned, 1))):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        with model.gpt_neox.layers[layer].register_forward_hook(
            lambda *call: rows.append(call[2][0, 1:].detach())
        ):
            model(ids)
    found = isotrope.encode(run, ids, precision="float32", quiet=True).pooled("max").toarray()[0]
    assert found == pytest.approx(run.sae.encode(torch.cat(rows, -1)).amax(0).numpy(), abs=1e-3)
    again = isotrope.load(run.sae.save(tmp_path / "saved"))
    assert again.layout == run.sae.layout and again.whiteners.keys() == set(again.layout.spans)
    assert str(tuned.parent) not in (tmp_path / "saved/cfg.json").read_text()


@pytest.mark.parametrize("kind", ["cross-layer", "models"])
def test_stores_hold_rows_that_line_up(tmp_path, options, runs, kind):
    own = {
        name: value for name, value in options[kind].items() if name in isotrope.CollectConfig.model_fields
    }
    store = isotrope.collect(**own | {"precision": "auto"}, out=tmp_path / "store")
    assert store.layout == runs[kind].sae.layout and store.record["dtype"] == "int8"
    run = isotrope.train(activations=store, arch="batchtopk", k=8, **SMALL, out=tmp_path / "run")
    for name in "explained_variance", "ce_loss_increase":
        assert run.scores[name] == pytest.approx(runs[kind].scores[name], abs=0.05)
    assert isotrope.evaluate(run, activations=store, quiet=True)[0]["l0"] == pytest.approx(
        run.scores["l0"], abs=0.1
    )


@pytest.mark.parametrize("kind", ["cross-layer", "set"])
def test_circuit_tracer_gets_its_own_layout(tmp_path, runs, source, kind):
    sae, x = runs[kind].sae, torch.randn(9, 96)
    out = isotrope.export(
        runs[kind], format="circuit-tracer", data=source["data"], out=tmp_path / "out", quiet=True
    )
    config = yaml.safe_load((out / "config.yaml").read_text())
    assert (config["feature_input_hook"], config["feature_output_hook"]) == ("mlp.hook_in", "hook_mlp_out")
    expected = torch.zeros(9, 3, 32)
    for i, own in enumerate(x.chunk(3, 1)):
        if kind == "set":
            t = load_file(out / f"layer_{i}.safetensors")
            expected[:, i] += own @ t["W_skip"].T
            rows, threshold = t["W_dec"][:, None], t["activation_function.threshold"]
        else:
            t = {
                name.removesuffix(f"_{i}"): each
                for name, each in load_file(out / f"W_enc_{i}.safetensors").items()
            }
            rows, threshold = load_file(out / f"W_dec_{i}.safetensors")[f"W_dec_{i}"], t["threshold"]
        pre = own @ t["W_enc"].T + t["b_enc"]
        expected[:, i : i + rows.shape[1]] += torch.einsum("tm,mld->tld", pre * (pre > threshold), rows)
        expected[:, i] += t["b_dec"]
    again = isotrope.load(out)
    torch.testing.assert_close(sae(x), expected.flatten(1))
    assert again.checksum() == sae.checksum() and again.metadata["hook_name"] == sae.metadata["hook_name"]

    index = json.loads(gzip.decompress((out / "features/index.json.gz").read_bytes()))["2"]
    record = (out / "features" / index["filename"]).read_bytes()[slice(*index["offsets"][5:7])]
    assert int.from_bytes(record[:4], "little") == len(record) - 4 and len(index["offsets"]) == 97
    top = json.loads(gzip.decompress(record[4:]))["examples_quantiles"][0]["examples"][0]
    profile = isotrope.profile(sae, data=source["data"], latents=[2 * 96 + 5], quiet=True)[2 * 96 + 5]
    assert top["tokens"] == profile.top[0].tokens
    assert top["tokens_acts_list"][top["train_token_ind"]] == pytest.approx(profile.largest, rel=1e-3)

    (out / "isotrope.json").unlink()
    assert isotrope.load(out).metadata["hook_name_out"] == sae.metadata["hook_name_out"]
    for file in out.glob("*_0.safetensors"):
        file.unlink()
    with pytest.raises(InputError, match="lacks layer 0"):
        isotrope.load(out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arch": "topk"}, "would load topk latents as ReLU"),
        ({"layer": [0, 1]}, "layer 2 has none"),
        ({"input_layer": "ln2.hook_normalized"}, "only from mlp.hook_in or hook_resid_mid"),
        ({"layer": 1, "cross_layer": False}, "transcoders for all layers"),
    ],
)
def test_what_circuit_tracer_would_misread_is_refused(tmp_path, options, tiny_models, change, message):
    own = options["cross-layer"] | {"model": tiny_models["llama"], "tokens": 1024} | change
    run = isotrope.train(**own, out=tmp_path / "run")
    with pytest.raises(InputError, match=message):
        isotrope.export(run, format="circuit-tracer", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("cross-layer", {"transcode": False}, "add --transcode"),
        ("cross-layer", {"layer": 1}, "needs several layers"),
        ("cross-layer", {"arch": "matryoshka"}, "takes --arch topk, batchtopk or jumprelu"),
        ("cross-layer", {"skip": True}, "--skip is not for"),
        ("cross-layer", {"whitening": "zca"}, "zca is not for"),
        (
            "cross-layer",
            {"layer": ["blocks.2.hook_mlp_out", "blocks.1.hook_mlp_out"]},
            "after the one before",
        ),
        ("cross-layer", {"width": "2^30"}, "GB of memory"),
        ("set", {"width": "2^30"}, "GB of memory"),
        ("set", {"layer": [0, 7]}, "no layer 7"),
        ("set", {"init": "somewhere"}, "one --layer at a time"),
        ("layers", {"layer": [1, 1]}, "needs several layers, or two models"),
        ("layers", {"layer": [0, "gpt_neox.layers.1.mlp.act"]}, "must be of one size"),
        ("layers", {"closing_tokens": 512}, "--closing-tokens is not for"),
        ("models", {"crosscode": False}, "add --crosscode"),
        ("models", {"layer": [0, 1]}, "reads one --layer"),
        ("models", {"model": ["a", "b", "c"]}, "one value, or two"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, kind, change, message):
    with pytest.raises(InputError, match=message):
        isotrope.train(**options[kind] | change, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_what_takes_one_layer_says_so(tmp_path, runs, source):
    sae = runs["cross-layer"].sae
    calls = {
        "splice takes": lambda: isotrope.splice(None, sae).__enter__(),
        "attribute takes": lambda: isotrope.attribute(sae, "w1 w2"),
        "sparsify cannot hold": lambda: sae.save(tmp_path / "a", "sparsify"),
        "--init takes": lambda: isotrope.train(**source, init=runs["layers"], out=tmp_path / "b"),
        "was trained on gpt_neox.layers.1": lambda: isotrope.encode(runs["models"], "w1", layer=0),
        "only core figures": lambda: isotrope.evaluate(sae, metrics="tpp"),
        "rows that line up": lambda: isotrope.train(
            activations=torch.randn(99, 8), crosscode=True, out=tmp_path / "c"
        ),
        "of one layer": lambda: isotrope.train(
            **source | {"layer": [0, 1], "crosscode": False}, out=runs["layers"]
        ),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()
