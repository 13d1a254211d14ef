import json
import shutil

import pytest
from helpers import random_sae
from tiny import write_rows

import isotrope
from isotrope import InputError
from isotrope.storage import stamped, write_json

HOSTILE = (
    '</script><script>window.ran=1</script><img src=x onerror="window.ran=1"> 猫が好き蝴蝶'
    + " " * 24
    + "=" * 64
)
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


def test_saes_of_two_layers_are_refused(tmp_path, trained, corpus):
    other = trained.sae
    other.metadata["isotrope"]["module"] = "gpt_neox.layers.0"
    with pytest.raises(InputError, match="was trained on"):
        isotrope.browse([trained, other], data=corpus, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, place = tmp_path_factory.mktemp("site"), {"model": "EleutherAI/pythia-70m-deduped", "layer": 0}
    saes = {"<b>one<b>": random_sae(d=512, width=300), "two": random_sae(d=512, width=300, seed=1)}
    data = write_rows(folder / "text.jsonl", [{"text": f"{i} {HOSTILE} toward war"} for i in range(60)])
    labels = {
        "labels": {"7": {"text": "<b>Migratory</b> birds", "score": 0.9}},
        "written_by_model": "<i>judge",
    }
    write_json(
        folder / "labels.json",
        stamped(labels | {"settings": {"sae": {"content": saes["<b>one<b>"].checksum()}}}),
    )
    options = {"data": data, "labels": folder, "transfer": True, "precision": "float32"}
    return isotrope.browse(saes, **place, **options, out=folder / "site", quiet=True)


@pytest.fixture(scope="module")
def saes(site):
    return json.loads((site.parent / "data/index.js").read_text().removeprefix("receiveIndex(")[:-3])["saes"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, site):
    # Without the page's own policy, so that only escaping stands between the corpus and a script.
    page, problems, requests = browser.new_page(bypass_csp=True), [], []
    page.set_default_timeout(10_000)
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(site.as_uri())
    yield page
    assert not problems
    assert all(url.startswith("file:") for url in requests)
    page.close()


def listed(page):
    return list(map(int, page.locator("tbody a").all_inner_texts()))


def focused(page):
    return page.evaluate("document.activeElement.textContent")


def test_no_token_is_a_broken_character(site, saes):
    assert all("\\ufffd" not in file.read_text() for file in site.parent.glob("data/*.js"))
    assert all(token for sae in saes for row in sae["latents"] for token in (*row[2], *row[3]))


@needs_chromium
def test_text_stays_text_and_two_saes_stand_side_by_side(page, browser, site, saes):
    busiest = max(range(300), key=lambda i: saes[0]["latents"][i][0])
    assert page.locator("#density .histogram div").count() > 2
    page.click("th >> text=Firing rate")
    page.click("tbody a >> nth=0")
    page.wait_for_selector("article >> nth=1")
    other = saes[0]["match"][busiest][0]
    assert page.locator("h2").all_inner_texts() == [f"<b>one<b>: latent {busiest}", f"two: latent {other}"]
    text = page.inner_text("#detail")
    assert "<script>" in (site.parent / "data/0-0.js").read_text().replace('","', "").replace("\\u003c", "<")
    assert "Suppresses" in text
    assert page.locator("#detail img, #detail script, b").count() == 0
    page.go_back()
    page.fill("#search", "script")
    page.click("tbody a >> nth=0")
    page.wait_for_selector("article")
    assert page.locator("#detail img, #detail script").count() == 0
    assert page.evaluate("window.ran") is None
    for latent in {
        saes[1]["match"][other][0] == i: i for i, (other, _) in enumerate(saes[0]["match"])
    }.items():
        page.goto(f"{site.as_uri()}#0/{latent[1]}")
        page.wait_for_selector(f"h2 >> text=one<b>: latent {latent[1]}")
        assert ("not mutual" not in page.inner_text("#detail")) == latent[0]

    strict, problems = browser.new_page(), []
    strict.on("console", lambda message: problems.append(message.text))
    strict.goto(f"{site.as_uri()}#0/{busiest}")
    strict.wait_for_selector("article .histogram div")
    assert not problems


@needs_chromium
def test_back_and_reload_keep_the_list_and_the_row(page, site):
    page.select_option("#sae", "two")
    page.fill("#search", "t")
    page.click("th >> text=Largest")
    page.click("#more")
    before = listed(page)
    assert len(before) > 200
    page.click("tbody a >> nth=-1")
    page.wait_for_selector("article")
    for move in (
        page.go_back,
        page.reload,
        lambda: (page.goto(site.with_name("page.css").as_uri()), page.go_back()),
    ):
        move()
        page.wait_for_selector("tbody a:focus")
        assert (listed(page), focused(page)) == (before, str(before[-1]))
        assert (page.input_value("#search"), page.input_value("#sae")) == ("t", "two")
        assert 0 < page.locator("tbody a:focus").bounding_box()["y"] < page.viewport_size["height"]


@needs_chromium
def test_bad_addresses_and_missing_files_are_named(page, site, tmp_path):
    shutil.copytree(site.parent, copy := tmp_path / "copy")
    (copy / "data/0-1.js").unlink()
    address = (copy / "index.html").as_uri()
    for place, message in (
        ("0/99999", "no latent 99999"),
        ("2/5", "no SAE 2"),
        ("0/130", "missing"),
        ("x", "no page"),
    ):
        page.goto(f"{address}#1/0")
        page.wait_for_selector("article, #message:visible")
        page.goto(f"{address}#{place}")
        page.wait_for_selector(f"#message >> text={message}")
        assert page.locator("article").count() == 0
    page.goto(f"{address}#?sae=9&column=constructor&limit=x&row=-5")
    page.wait_for_selector("#message", state="hidden")
    assert len(listed(page)) == 200


@needs_chromium
def test_search_finds_strongest_tokens_first_and_labels(page, saes):
    rows = saes[0]["latents"]
    for token in list({row[2][0] for row in rows if row[2] and not row[2][0].strip().isdigit()})[:12]:
        page.fill("#search", token)
        same = {
            i
            for i, row in enumerate(rows)
            if row[2] and (row[2][0].strip().lower() or row[2][0]) == (token.strip().lower() or token)
        }
        assert set(listed(page)[: len(same)]) == same
    page.fill("#search", "migratory")
    assert listed(page)[0] == 7
    page.click("tbody a >> nth=0")
    page.wait_for_selector("h3 >> text=Label, written by the model <i>judge")
    assert page.locator("b, i").count() == 0


@needs_chromium
def test_the_keyboard_alone_suffices(page):
    page.keyboard.press("/")
    page.keyboard.type("e")
    for key in "ArrowDown", "ArrowDown":
        page.keyboard.press(key)
    second = str(listed(page)[1])
    assert (page.input_value("#search"), focused(page)) == ("e", second)
    page.keyboard.press("Enter")
    page.wait_for_selector("h2:focus")
    page.keyboard.press("Escape")
    page.wait_for_selector("tbody a:focus")
    assert focused(page) == second
    page.focus("th button >> nth=1")
    page.keyboard.press("Enter")
    assert focused(page) == "Firing rate ↓"


@needs_chromium
def test_a_narrow_window_fits_and_has_the_chosen_latent_first(page, site, saes):
    page.set_viewport_size({"width": 400, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    busiest = max(range(300), key=lambda i: saes[1]["latents"][i][0])
    page.goto(f"{site.as_uri()}#1/{busiest}")
    page.wait_for_selector("article >> nth=1")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert (
        min(page.locator("h2").all(), key=lambda each: each.bounding_box()["y"]).inner_text()
        == f"two: latent {busiest}"
    )
