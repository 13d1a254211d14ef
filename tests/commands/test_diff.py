import json
import shutil

import pytest
import tiny
import torch
import transformers
from torch.nn.functional import normalize

import isotrope
from isotrope import InputError, cli
from isotrope.analysis.latent_scaling import LatentScaling
from isotrope.analysis.passages import Passages
from isotrope.layout import Layout

TRIGGERS = [["w3", "w40", "w77", "w90"], ["w11", "w12", "w60", "w101"], ["w25"]]
DIRECTIONS = normalize(torch.randn(3, 32, generator=torch.Generator().manual_seed(5)))
OPTIONS = {
    "layer": "blocks.0.hook_resid_pre",
    "context": 32,
    "width": 256,
    "k": 3,
    "tokens": "150k",
    "quiet": True,
}


@pytest.fixture(scope="module")
def planted(tmp_path_factory, source):
    def plant(model):
        embedding = model.get_input_embeddings().weight
        for words, direction in zip(TRIGGERS, DIRECTIONS, strict=True):
            embedding[[2 + tiny.WORDS.index(word) for word in words]] += 0.8 * direction

    return tiny.edited(tmp_path_factory.mktemp("models") / "<b>planted", source["model"], plant)


@pytest.fixture(scope="module")
def found(tmp_path_factory, source, planted):
    return isotrope.diff(
        source["model"], planted, data=source["data"], out=tmp_path_factory.mktemp("diff"), **OPTIONS
    )


def test_planted_directions_are_found_on_their_triggers(found):
    listed = found.of_kind()
    cosines = normalize(found.directions[[each.latent for each in listed]]) @ DIRECTIONS.T
    assert cosines.amax(0).min() > 0.95
    for each, own in zip(listed, cosines, strict=True):
        assert own.max() > 0.8
        assert found.fires_on[each.latent][0].strip() in TRIGGERS[own.argmax()]
    assert not found.of_kind("base only")


def test_identical_models_have_no_differences(tmp_path, source, capsys):
    flags = [each for name, value in OPTIONS.items() if name != "quiet" for each in (f"--{name}", str(value))]
    models, out = [str(source["model"])] * 2, ["--out", str(tmp_path), "--quiet"]
    assert cli.main(["diff", *models, "--data", str(source["data"]), *flags, *out]) == 0
    assert "index.html" in capsys.readouterr().out
    written = (tmp_path / "latents.json").stat().st_mtime_ns
    again = isotrope.diff(*models, out=tmp_path)
    assert not again.of_kind() and len(again.of_kind("shared")) > 100
    assert (tmp_path / "latents.json").stat().st_mtime_ns == written
    isotrope.diff(*models, out=tmp_path, profile_tokens=1000, quiet=True)
    assert json.loads((tmp_path / "latents.json").read_text())["tokens"] < 2000
    with pytest.raises(InputError, match="different job"):
        isotrope.diff(*models, out=tmp_path, k=4)


def test_latent_scaling_is_least_squares(found):
    sae = found.crosscoder
    x = sae.whitener.dewhiten(torch.randn(500, 64))
    (scaling := LatentScaling(sae)).add(Passages(None, x[:200]))
    scaling.add(Passages(None, x[200:]))
    f, rows = sae.encode(x).double(), (sae.W_dec.double() @ sae.whitener.matrix.T).view(-1, 2, 32)
    z, z_hat = (sae.whitener.whiten(each.double()).view(-1, 2, 32) for each in (x, sae(x)))
    for each in (each for each in scaling.differences() if each.rate > 0.02):
        own, added = int(each.delta > 0.5), f[:, each.latent, None, None] * rows[each.latent]
        for ratio, y in (each.error_ratio, z - z_hat + added), (each.reconstruction_ratio, z_hat):
            betas = torch.linalg.lstsq(
                added[:, own].reshape(-1, 1), y.transpose(1, 2).reshape(-1, 2)
            ).solution[0]
            assert ratio == pytest.approx(float(betas[1 - own] / betas[own]), rel=1e-3, abs=1e-3)
    assert sae.layout == Layout.of(64, 0, 2, shares_whitener=True)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_pages_list_what_differs(found):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((found.folder / "index.html").as_uri())
        assert set(map(int, page.locator("tbody a").all_inner_texts())) == {
            each.latent for each in found.of_kind()
        }
        assert "Only in <b>planted" in page.locator("#group").inner_text()
        page.locator("tbody a").first.click()
        assert "ν error" in page.locator("article").inner_text()
        page.go_back()
        page.locator("#group").select_option(index=7)
        page.reload()
        assert page.locator("#found").inner_text() == "256 of 256 latents"


def test_models_that_do_not_match_are_refused(tmp_path, source):
    other = shutil.copytree(source["model"], tmp_path / "other")
    text = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(
        text.replace('"w7"', '"x"').replace('"w8"', '"w7"').replace('"x"', '"w8"')
    )
    wider = shutil.copytree(source["model"], tmp_path / "wider")
    transformers.AutoConfig.from_pretrained(wider, hidden_size=64).save_pretrained(wider)
    for model, message in (other, "different tokenizers"), (wider, "differ in size, 32 and 64"):
        with pytest.raises(InputError, match=message):
            isotrope.diff(source["model"], model, data=source["data"], out=tmp_path / "out", **OPTIONS)


def test_conversations_take_the_tuned_models_template(tmp_path, source):
    base = shutil.copytree(source["model"], tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    rows = map(json.loads, source["data"].read_text().splitlines())
    chats = tiny.write_rows(
        tmp_path / "chats.jsonl", [{"messages": [{"role": "user", "content": row["text"]}]} for row in rows]
    )
    options = OPTIONS | {"tokens": "20k", "profile_tokens": 2000}
    assert isotrope.diff(base, source["model"], data=chats, out=tmp_path / "out", **options).latents
    tuned = transformers.AutoTokenizer.from_pretrained(shutil.copytree(source["model"], tmp_path / "tuned"))
    tuned.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    tuned.chat_template = "{% for message in messages %}<turn> {{ message.content }} {% endfor %}"
    tuned.save_pretrained(tmp_path / "tuned")
    with pytest.raises(InputError, match="markers into different tokens"):
        isotrope.diff(base, tmp_path / "tuned", data=chats, out=tmp_path / "other", **options)
