"""The page in headless Chromium, behind a root path and an API key."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from ffnserve_server.format.files import content_name
from tests.support import hosted

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
MARKUP = "<img src=x onerror=alert(1)>'$(false)"


@pytest.fixture(scope="module")
def site(examples, tmp_path_factory):
    folder = shutil.copytree(examples, tmp_path_factory.mktemp("site") / "models")
    odd = shutil.copytree(folder / "facts", folder / MARKUP)
    manifest = json.loads((odd / "manifest.json").read_text())
    (odd / "tokens.json").write_text(json.dumps([MARKUP]))
    np.save(odd / "best.npy", np.array([[(0, 1)]], [("id", "i4"), ("score", "f4")]))
    names = [path.rename(odd / content_name(path)).name for path in (odd / "tokens.json", odd / "best.npy")]
    manifest["vocabulary"], manifest["layers"][0]["promotes"] = names
    (odd / "manifest.json").write_text(json.dumps(manifest))
    with hosted(folder, api_key="sesame", root_path="/ffn") as server, sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield server, playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def page(site):
    server, browser = site
    page, problems = browser.new_page(), []

    def proxy(route):
        if not route.request.url.startswith(f"{server.url}/ffn/"):
            problems.append(route.request.url)
            return route.abort()
        route.continue_(url=route.request.url.replace("/ffn/", "/"))

    page.route("**/*", proxy)
    page.on("pageerror", problems.append)
    page.goto(f"{server.url}/ffn/")
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.keyboard.type("sesame\n")
    expect(page.locator("#output td")).to_have_text(list("11011010"))
    yield page
    page.close()
    assert not problems


def test_facts_can_be_silenced_from_the_keyboard_and_the_calls_shown_run(page):
    def press(name):
        for _ in range(20):
            page.keyboard.press("Tab")
            if name in page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent"):
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab never reached {name}")

    press("Neuron 0 on token 0")
    expect(page.locator("#neuron-body")).to_contain_text("bias -1")
    press("Silence it")
    expect(page.locator("#output td")).to_have_text(list("11001010"))
    expect(page.locator("#difference td").nth(3)).to_have_text("-1")
    for language, runner in (("curl", "bash"), ("Python", sys.executable)):
        page.select_option("#language", language)
        code = page.input_value("#call").replace("/ffn/", "/")
        assert "sesame" not in code
        printed = subprocess.check_output([runner, "-c", code], env={"FFNSERVE_API_KEY": "sesame"}, text=True)
        assert "[[1.0,1.0,0.0,0.0],[1.0,0.0,1.0,0.0]]" in printed.replace(" ", "")


def test_vectors_come_from_text_and_files_and_errors_are_shown(page, tmp_path):
    for text, phrase in (("1 2 3", "width 3"), ("1, x", '"x"'), ("1,5;2;3;4", "decimal commas")):
        page.fill("#vectors", text)
        page.click("text=Run")
        expect(page.get_by_role("alert")).to_contain_text(phrase)
    page.fill("#vectors", "tensor([[2., 1.,\n 0., 0.]])")
    page.click("text=Run")
    expect(page.locator("#output td")).to_have_text(list("2102"))
    np.save(tmp_path / "x.npy", np.asfortranarray([[1, 2, 3, 4], [5, 0, 0, 0]], ">f4"))
    page.set_input_files("#file", tmp_path / "x.npy")
    expect(page.locator("#output td")).to_have_text(list("12365004"))


def test_gmlp_shows_its_spatial_weights_and_names_stay_text(page):
    page.select_option("#model", "gmlp")
    expect(page.locator("#middle")).to_contain_text("16 output tokens by 16 input tokens")
    page.select_option("#model", MARKUP)
    page.click("#neuron-0-0")
    expect(page.locator(".tokens li")).to_have_text(json.dumps(MARKUP))
    assert page.locator("img").count() == 0
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_api_page_needs_nothing_from_the_internet(site, page):
    page.goto(f"{site[0].url}/ffn/docs")
    expect(page.get_by_text("Run one layer")).to_be_visible()
