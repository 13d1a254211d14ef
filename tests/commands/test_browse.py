import json
import shutil

import pytest
import torch
from helpers import random_sae
from tiny import write_rows

import isotrope
from isotrope import InputError
from isotrope.browser.observations import BEFORE, TOP, Observations
from isotrope.browser.relations import nearest

HOSTILE = '</script><script>window.ran=1</script><img src=x onerror="window.ran=1"> 猫が好き'


def test_observations_match_keeping_everything():
    sae, x, tokens = random_sae(), torch.randn(40, 30, 16), torch.arange(1200).view(40, 30)
    kept = torch.rand(40, 30) > 0.1
    seen, latents = Observations(sae, seed=0), sae.encode(x) * kept[..., None]
    for part in zip(tokens.split(7), x.split(7), kept.split(7), strict=True):
        seen.add(*part)
    assert torch.equal(seen.histogram.sum(1), (latents > 0).sum((0, 1)))
    torch.testing.assert_close(
        seen.top.priority.sort(descending=True).values, latents.amax(1).T.topk(TOP).values
    )
    for examples in seen.top, seen.sampled:
        latent, slot = (examples.priority > 0).nonzero(as_tuple=True)
        peaks = latents.flatten(0, 1)[examples.tokens[latent, slot, BEFORE], latent]
        torch.testing.assert_close(examples.values[latent, slot, BEFORE], peaks)
        assert (peaks > 0).all()


def test_nearest_is_by_cosine():
    a, b = random_sae(), random_sae(seed=1)
    cosines = torch.cosine_similarity(a.W_dec[:, None], b.W_dec, dim=-1)
    assert nearest(a, b, 3)[0] == cosines.topk(3).indices.tolist()


def test_saes_of_two_layers_are_refused(tmp_path, trained, corpus):
    other = trained.sae
    other.metadata["isotrope"]["module"] = "gpt_neox.layers.0"
    with pytest.raises(InputError, match="was trained on"):
        isotrope.browse([trained, other], data=corpus, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_pages_in_chromium(tmp_path):
    from playwright.sync_api import sync_playwright

    place = {"model": "EleutherAI/pythia-70m-deduped", "layer": 0}
    saes = {"<b>one<b>": random_sae(d=512, width=300), "two": random_sae(d=512, width=300, seed=1)}
    data = write_rows(tmp_path / "text.jsonl", [{"text": f"{i} {HOSTILE}"} for i in range(60)])
    index = isotrope.browse(saes, data=data, transfer=True, out=tmp_path / "site", quiet=True, **place)
    rows = json.loads((index.parent / "data/index.js").read_text().removeprefix("receiveIndex(")[:-3])[
        "saes"
    ][0]
    busiest = max(range(300), key=lambda i: rows["latents"][i][0])

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        # Without the page's own policy, so that only escaping stands between the corpus and a script.
        page, problems, requests = browser.new_page(bypass_csp=True), [], []
        page.on("pageerror", problems.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(index.as_uri())
        assert page.locator("tbody tr").count() == 200
        page.click("#more")
        assert page.locator("tbody tr").count() == 300
        page.fill("#search", "script")
        assert 0 < page.locator("tbody tr").count() < 300
        page.fill("#search", "")
        page.click("th >> text=Firing rate")
        assert page.inner_text("tbody a >> nth=0") == str(busiest)
        page.click("tbody a >> nth=0")
        page.wait_for_selector("article >> nth=1")
        assert page.locator("h2").all_inner_texts() == [
            f"<b>one<b>: latent {busiest}",
            f"two: latent {rows['match'][busiest][0]}",
        ]
        text = page.inner_text("#detail")
        assert "<script>window" in text and "猫" in text
        assert page.locator("#detail img, #detail script, b").count() == 0
        assert page.evaluate("window.ran") is None

        strict = browser.new_page()
        strict.on("console", lambda message: problems.append(message.text))
        strict.goto(f"{index.as_uri()}#0/{busiest}")
        strict.wait_for_selector(".histogram div")
        assert not problems
        assert all(url.startswith("file:") for url in requests)
