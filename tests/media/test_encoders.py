"""Every kind of encoder, through every command, against the stock model."""

import json

import numpy as np
import pytest
import soundfile
import tiny_encoders
import torch
import transformers
from helpers import SMALL, needs_cuda, stop_at, weights
from PIL import Image

import isotrope
from isotrope.activations.encoders import encoder_of
from isotrope.activations.model_parts import blocks_path
from isotrope.errors import InputError
from isotrope.text.pieces import key_of

LEADING = {"dinov2": 3, "dinov3": 2, "beit": 1, "vit": 1, "clip": 1}


def stock(folder, family):
    """The model as its own class, some items, and for each its inputs and the positions that count."""
    model = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    if family in LEADING:
        items, processor = [tiny_encoders.image(900 + i) for i in range(3)], transformers.AutoImageProcessor
        inputs = [processor.from_pretrained(folder)(each, return_tensors="pt") for each in items]
        counted = [slice(LEADING[family], None)] * 3
    elif family in ("bert", "esm"):
        items = ["w1 w2 w3", "w7 " * 40, "w9"] if family == "bert" else tiny_encoders.proteins()[:3]
        inputs = [
            transformers.AutoTokenizer.from_pretrained(folder)(each, return_tensors="pt") for each in items
        ]
        counted = [slice(1, -1)] * 3
    else:
        frames, rate = (10, 50, 33), tiny_encoders.RATE
        items = [(tiny_encoders.sound(900 + count, count / 50).astype(np.float32), rate) for count in frames]
        # wav2vec 2.0 reads 80 samples past its last frame.
        padded = [np.pad(samples, (0, 80 * (family == "wav2vec2"))) for samples, _ in items]
        processor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        inputs = [processor(each, sampling_rate=rate, return_tensors="pt") for each in padded]
        counted = [slice(count) for count in frames]
    return model.from_pretrained(folder).eval(), items, inputs, counted


@torch.no_grad()
def at_layer(model, inputs):
    seen = []
    with model.get_submodule(blocks_path(model))[1].register_forward_hook(lambda *call: seen.append(call[2])):
        output = encoder_of(model)(**inputs)[0]
    return (seen[0][0] if isinstance(seen[0], tuple) else seen[0])[0], output[0]


@pytest.mark.parametrize("family", tiny_encoders.MAKERS)
def test_encode_and_splice_match_the_stock_model(family, run_on, encoder):
    run = run_on(family)
    assert run.scores["explained_variance"] > 0.6
    assert 0.5 < run.scores["output_explained_variance"] < 1
    assert "final output" in str(run)
    sae, (model, items, inputs, counted) = run.sae, stock(encoder(family), family)
    for found in isotrope.encode(sae, items, precision="float32"), isotrope.encode(sae, items, model=model):
        assert found.pooled("max").shape == (3, sae.width)
        for own, given, part in zip(found, inputs, counted, strict=True):
            x, _ = at_layer(model, given)
            assert np.allclose(own.latents[own.kept].toarray(), sae.encode(x[part]), atol=2e-3)
            with isotrope.splice(model, sae):
                spliced, _ = at_layer(model, given)
            x[part] = sae(x[part])
            assert torch.allclose(spliced, x, atol=1e-4)


@pytest.mark.parametrize("family", ["dinov2", "whisper", "wav2vec2", "bert"])
def test_the_change_in_output_matches_a_spliced_model(family, run_on, encoder, tmp_path):
    sae, (model, items, inputs, counted) = run_on(family).sae, stock(encoder(family), family)
    (data := tmp_path / "data").mkdir()
    for number, item in enumerate(items):
        if family == "dinov2":
            item.save(data / f"{number}.png")
        elif family == "bert":
            (data / f"{number}.txt").write_text(item)
        else:
            soundfile.write(data / f"{number}.wav", *item, subtype="FLOAT")
    (scores,) = isotrope.evaluate(sae, data=data, metrics="core", precision="float32", quiet=True)
    clean = torch.cat([at_layer(model, given)[1][part] for given, part in zip(inputs, counted, strict=True)])
    with isotrope.splice(model, sae):
        changed = torch.cat(
            [at_layer(model, given)[1][part] for given, part in zip(inputs, counted, strict=True)]
        )
    explained = 1 - (changed - clean).square().sum() / (clean - clean.mean(0)).square().sum()
    assert scores["output_explained_variance"] == pytest.approx(float(explained), abs=1e-3)
    assert scores["output_cosine"] == pytest.approx(
        float(torch.cosine_similarity(changed, clean).mean()), abs=1e-3
    )
    assert scores.about["core_tokens"]["kept"] == len(clean)
    assert ("class_token_cosine" in scores.metrics) == (family == "dinov2")


@pytest.mark.parametrize(
    ("token_type", "places"), [(None, range(3, 19)), ("class", [0]), ("register", [1, 2])]
)
def test_a_store_knows_each_rows_item_and_position(token_type, places, options_for, encoder, tmp_path):
    options = options_for("dinov2") | {"token_type": token_type, "precision": "float32"}
    store = isotrope.collect(**options, tokens="1M", out=tmp_path / "store")
    ((array, origins),), names = store.shards(), store.items()
    assert set(origins.positions[origins.places].tolist()) == set(places)
    model, processor = stock(encoder("dinov2"), "dinov2")[0], transformers.AutoImageProcessor
    place = origins.places[-1]
    image = Image.open(options["data"] / names[int(origins.tokens[place])][0])
    x, _ = at_layer(model, processor.from_pretrained(encoder("dinov2"))(image, return_tensors="pt"))
    assert torch.allclose(array.read(0, array.shape[0])[-1], x[origins.positions[place]], atol=1e-4)
    held_out = set(store.held_out_documents()[0].tolist())
    assert held_out.isdisjoint(origins.documents.tolist())
    assert len(held_out) + len(names) == 240
    run = isotrope.train(activations=store, **SMALL, k=4, out=tmp_path / "run")
    assert run.scores["output_explained_variance"] < 1
    assert isotrope.encode(run.sae, image)[0].kept.nonzero()[0].tolist() == list(places)


@pytest.mark.parametrize("family", ["dinov2", "whisper"])
def test_resuming_is_exact(family, options_for, run_on, monkeypatch, tmp_path):
    def interrupt(_trainer):
        raise KeyboardInterrupt

    whole = run_on(family)
    stop_at(monkeypatch, 40, interrupt)
    with pytest.raises(KeyboardInterrupt):
        isotrope.train(**options_for(family) | SMALL, k=6, out=tmp_path)
    assert weights(isotrope.train(out=tmp_path, quiet=True)) == weights(whole)


@pytest.mark.parametrize(
    "layout",
    [
        {"layer": "all"},
        {"layer": [0, 2], "crosscode": True},
        {"transcode": True},
        {"layer": "all", "transcode": True, "cross_layer": True},
    ],
)
def test_every_layout_trains_on_images(layout, options_for, tmp_path):
    run = isotrope.train(**options_for("dinov2") | SMALL | layout, k=6, out=tmp_path)
    scores = run[2].scores if layout == {"layer": "all"} else run.scores
    assert scores["explained_variance"] > 0.3
    assert 0 < scores["output_explained_variance"] < 1


@pytest.mark.parametrize("family", ["dinov2", "whisper"])
def test_probing_from_a_folder_for_each_class(family, run_on, data_for):
    options = {"tasks": data_for(family), "metrics": ["sparse_probing", "tpp"], "quiet": True}
    first, again = (isotrope.evaluate(run_on(family).sae, **options)[0] for _ in range(2))
    assert first["sae_top_5_test_accuracy"] > 0.8
    assert "tpp_threshold_20_total_metric_corrected" in first.metrics
    assert first.metrics == again.metrics


def test_probing_and_scr_from_a_table_of_labels(run_on, tmp_path):
    rows = ["Photos for the study", "File;Label;Confound"]
    for number in range(200):
        image = tiny_encoders.image(1000 + number, tint := number % 2)
        (image.point(lambda value: value // 2) if (dark := number // 2 % 2) else image).save(
            tmp_path / f"{number}.png"
        )
        rows.append(f"{number}.png;{tint};{dark}")
    (tmp_path / "7.png").write_bytes(b"")
    (tmp_path / "labels.csv").write_text("\n".join([*rows, ";;", "gone.png;0;1"]))
    options = {"metrics": ["sparse_probing", "scr"], "quiet": True}
    (scores,) = isotrope.evaluate(run_on("dinov2").sae, tasks=tmp_path, **options)
    assert scores["sae_top_5_test_accuracy"] > 0.8
    assert scores.skipped["items on labels"] == "2 cannot be read"
    assert any("0 / 1" in name for name in (*scores.tasks, *scores.skipped))


def test_masked_models_are_probed_and_profiled_on_text(run_on, task_file, corpus):
    sae = run_on("bert").sae
    assert (
        isotrope.evaluate(sae, tasks=task_file, metrics="sparse_probing", quiet=True)[0][
            "sae_top_5_test_accuracy"
        ]
        > 0.6
    )
    profiles = isotrope.profile(sae, data=corpus, tokens=5000, quiet=True)
    busiest = profiles[int(profiles.rates.argmax())]
    assert busiest.fires_on[0].startswith(" w")
    assert not busiest.promotes


def test_proteins_are_read_whole(run_on):
    sae, protein = run_on("esm").sae, max(tiny_encoders.proteins(), key=len)
    assert sae.metadata["context_size"] == 1024
    assert key_of(protein) in sae.training_documents
    assert isotrope.encode(sae, protein)[0].tokens[0].strip() == "<cls>"


@pytest.mark.parametrize("family", ["dinov2", "whisper"])
def test_a_profiles_examples_are_the_items_own(family, run_on, data_for):
    sae = run_on(family).sae
    profiles = isotrope.profile(sae, data=data_for(family), precision="float32", quiet=True)
    for context in profiles[int(profiles.rates.argmax())].top[:3]:
        (found,) = isotrope.encode(sae, data_for(family) / context.item.name, precision="float32")
        own = slice(context.item.start, context.item.start + len(context.values))
        assert found.tokens[own] == context.tokens
        assert np.allclose(found.latents.toarray()[own, profiles.rates.argmax()], context.values, atol=1e-3)


def test_images_that_were_trained_on_are_known_at_any_token_type(run_on, data_for):
    options = {"data": data_for("dinov2"), "metrics": "core", "quiet": True}
    (scores,) = isotrope.evaluate(run_on("dinov2").sae, **options, token_type="class", transfer=True)
    assert scores.about["core_tokens"]["kept"] == 24


def test_a_study_compares_whitening_on_images(options_for, tmp_path):
    model, _, data, _ = options_for("dinov2").values()
    (tmp_path / "study.toml").write_text(f"""
        source = [{{ model = "{model}", layer = 1 }}]
        store = {{ tokens = 3000 }}
        train = {{ data = "{data}", width = 64, k = 4, tokens = 6400, batch_size = 64 }}
        compare = {{ recipe = ["default", "paper"] }}
        eval = {{ data = "{data}", tasks = "{data}", metrics = ["core", "sparse_probing"] }}
    """)
    isotrope.run_study(tmp_path / "study.toml", out=tmp_path / "study", quiet=True)
    report = (tmp_path / "study/report.md").read_text()
    assert "Final output explained" in report
    assert "Sparse probing" in report


def test_contrast_of_two_sets_of_images(run_on):
    red, blue = ([tiny_encoders.image(seed, tint) for seed in range(20)] for tint in (0, 2))
    assert isotrope.contrast(run_on("dinov2").sae, red, blue)[0].p < 0.01


def test_refusals_name_their_cause(options_for, run_on, data_for, corpus, source, task_file, tmp_path):
    def train(family, **options):
        isotrope.train(**options_for(family) | SMALL | options, out=tmp_path / "run")

    sae = run_on("dinov2").sae
    for cause, action in {
        "holds no images": lambda: train("dinov2", data=data_for("whisper")),
        "has no 'image' column": lambda: train("dinov2", data=corpus),
        "holds no text": lambda: isotrope.train(**source | {"data": data_for("vit")}, out=tmp_path / "run"),
        "no split 'test'": lambda: train("vit", split="test"),
        "no register token": lambda: train("vit", token_type="register"),
        "is for images": lambda: train("whisper", token_type="class"),
        "no effect on images": lambda: train("vit", context=8),
        "predicts the next token": lambda: train("bert", closing_tokens=1000),
        "give --data a folder": lambda: isotrope.evaluate(sae, quiet=True),
        "no 'image' column; it has: text": lambda: isotrope.evaluate(
            sae, tasks=task_file, metrics="tpp", quiet=True
        ),
        "there is no file": lambda: isotrope.encode(sae, "a cat"),
        "uint8": lambda: isotrope.encode(sae, np.zeros((8, 8, 3))),
        "no sample rate": lambda: isotrope.encode(run_on("whisper").sae, np.zeros(800)),
        "attribute needs": lambda: isotrope.attribute(run_on("bert").sae, "w1 w2"),
    }.items():
        with pytest.raises(InputError, match=cause):
            action()


@pytest.mark.parametrize("family", [pytest.param(each, marks=needs_cuda) for each in tiny_encoders.MAKERS])
def test_a_gpu_agrees_with_the_cpu(family, options_for, run_on, data_for, tmp_path):
    run = isotrope.train(**options_for(family) | SMALL, k=6, device="cuda", kernels="triton", out=tmp_path)
    for key in "explained_variance", "output_explained_variance":
        assert run.scores[key] == pytest.approx(run_on(family).scores[key], abs=0.03)
