import shutil

import pytest
import soundfile
import tiny_encoders
from playwright.sync_api import expect, sync_playwright

import isotrope

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.set_default_timeout(10_000)
        for event in "pageerror", "dialog":
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: request.url.startswith("file:") or problems.append(request))
        yield page
        assert not problems


def open_busiest(page, sae, data, tmp_path):
    """From a copy of the pages, with the data gone."""
    latent = int(isotrope.profile(sae, data=data, quiet=True).rates.argmax())
    index = isotrope.browse(sae, data=data, out=tmp_path / "site", quiet=True)
    shutil.rmtree(data)
    page.goto((index.parent.rename(tmp_path / "moved") / index.name).as_uri())
    page.locator(f"#row-{latent} a").click()
    expect(page.locator("figcaption").first).to_contain_text(MARKUP)


def test_images_show_with_heat_maps(page, run_on, tmp_path):
    (data := tmp_path / MARKUP).mkdir()
    for number in range(20):
        tiny_encoders.image(number).save(data / f"{number}.png")
    open_busiest(page, run_on("dinov2").sae, data, tmp_path)
    expect(page.locator(".picture img").first).to_have_js_property("naturalWidth", 16)
    pixels = page.locator(".picture canvas").first.evaluate(
        "c => [...c.getContext('2d').getImageData(0, 0, 4, 4).data]"
    )
    assert max(pixels[3::4]) == round(0.87 * 255)


def test_clips_play_their_active_span(page, run_on, tmp_path):
    (data := tmp_path / MARKUP).mkdir()
    for number in range(6):
        soundfile.write(
            data / f"{number}.wav", tiny_encoders.sound(number, 2.5, number % 3), tiny_encoders.RATE
        )
    open_busiest(page, run_on("whisper").sae, data, tmp_path)
    page.get_by_text("Active").first.click()
    audio = page.locator("audio").first
    expect(audio).to_have_js_property("readyState", 4)
    expect(audio).to_have_js_property("paused", True)
    assert audio.evaluate("audio => audio.played.end(0) - audio.played.start(0)") > 0.05
