"""The page in headless Chromium."""

import re
import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.explore.checkpoints import LETTERS, SENTENCE
from tests.support import until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture(scope="module")
def small(site, mixture):
    with site(mixture[0]) as server:
        yield server


@pytest.fixture
def page(browser):
    page, problems = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
    yield page
    page.close()
    assert not problems


def settled(page):
    expect(page.locator("#busy")).to_be_empty(timeout=120_000)


def visit(page, server, **view):
    page.goto(f"{server.url}/#{urlencode(view)}")
    settled(page)


def run(page, text):
    page.fill("#text", text)
    page.press("#text", "Enter")


def numbers(page, selector):
    """The number at the end of each element."""
    texts = page.locator(selector).all_inner_texts()
    return [float(re.search(r"([+-]?[\d.]+)%?$", text.replace("\N{MINUS SIGN}", "-"))[1]) for text in texts]


def as_shown(values, step=0.01):
    """Half of the last digit that the page shows, and a little for a value that lies on the edge."""
    return pytest.approx([float(value) for value in values], abs=0.51 * step)


def test_a_newcomer_sees_pytorchs_numbers_and_silences_the_neurons(page, site, distilgpt2):
    explorer, plain = distilgpt2
    (target,) = plain.tokenizer.encode(" basketball")
    with site(explorer) as server:
        visit(page, server)
        expect(page.locator("#text")).to_have_value(SENTENCE)
        expect(page.locator("#tokens li")).to_have_text(["Michael", "·Jordan", "·plays", "·the", "·sport", "·of"])
        assert numbers(page, "#likeliest .line") == as_shown(100 * plain.probabilities(SENTENCE).topk(8).values, 0.1)
        expect(page.locator("#experts")).to_be_hidden()
        page.fill("#word", "basketball")
        page.press("#word", "Enter")
        expect(page).to_have_url(re.compile(f"target={target}"), timeout=60_000)
        settled(page)
        expect(page.locator("#layers-token")).to_have_text("·basketball")
        pushes = plain.pushes(SENTENCE, target)
        assert numbers(page, "#layer-list .line")[1:] == as_shown(push for push, _ in pushes.values())
        names = [re.findall(r"\d+", name) for name in page.locator("#neuron-list .name").all_inner_texts()]
        neurons = [(layer, int(index)) for layer, index in names]
        assert numbers(page, "#neuron-list .line") == as_shown(pushes[layer][1][index] for layer, index in neurons)
        hidden, _ = plain.seen_by(plain.layers[neurons[0][0]][3].c_proj, SENTENCE)
        assert numbers(page, "#activations li") == as_shown(hidden[0, :, neurons[0][1]])

        page.get_by_role("button", name="Silence the top 10").click()
        settled(page)
        with plain.scaled([{"layer": layer, "index": index, "scale": 0} for layer, index in neurons[:10]]):
            after = plain.probabilities(SENTENCE)
            assert numbers(page, "#edited .line")[:5] == as_shown(100 * after.topk(5).values, 0.1)
            assert numbers(page, "#edited .target") == as_shown([100 * after[target]], 0.1)
            expect(page.locator("#edited .continuation")).to_have_text(re.sub(r"\n+", " ↵ ", plain.continued(SENTENCE)))
        assert numbers(page, "#edited .target")[0] < numbers(page, "#original .target")[0] / 2


def test_a_mixture_shows_each_tokens_experts(page, small, mixture):
    _, plain = mixture
    visit(page, small, text=LETTERS)
    for layer in ("0", "2"):
        page.check(f"#layer-{layer}")
        settled(page)
        _, (_, weights, indices) = plain.seen_by(plain.layers[layer][3].gate, LETTERS)
        expect(page.locator("#experts-title")).to_contain_text(f"in layer {layer}")
        assert numbers(page, "#expert-table td b") == indices.flatten().tolist()
        assert numbers(page, "#expert-table td") == as_shown(weights.flatten())


def test_edits_can_be_undone_and_a_link_restores_the_view(page, browser, small):
    visit(page, small, text="a b&c=d#e%, f:\ng")
    page.locator("#likeliest label").nth(2).click()
    page.check("#layer-2")
    settled(page)
    page.locator("#neuron-list label").nth(1).click()
    page.locator("#neuron-list button").nth(3).click()
    settled(page)
    once = page.locator("main").inner_text()
    page.fill("#scale", "-2.5")
    page.press("#scale", "Enter")
    settled(page)
    expect(page.locator("#edits li")).to_have_text([re.compile("silenced"), re.compile(r"-2\.5")])
    expect(page.locator("#python")).to_contain_text(": -2.5})")

    with browser.new_page() as other:
        other.goto(page.url)
        settled(other)
        expect(other.locator("#text")).to_have_value("a b&c=d#e%, f:\ng")
        assert other.locator("main").inner_text() == page.locator("main").inner_text()
        chosen = "inputs => inputs.map(input => input.id)"
        assert other.locator("input:checked").evaluate_all(chosen) == page.locator("input:checked").evaluate_all(chosen)

    page.click("#clear")
    expect(page.locator("#edited .line")).to_have_count(0)
    page.click("#undo")
    page.click("#undo")
    settled(page)
    assert page.locator("main").inner_text() == once


def test_a_slow_reply_shows_a_busy_sign_and_never_replaces_a_newer_one(page, small):
    visit(page, small, text="a")
    # This holds a reply that has arrived in full, which cancelling the request can no longer stop.
    page.evaluate("""() => {
      const real = fetch;
      window.fetch = async (url, options) => {
        if (!options.body?.includes("old")) return real(url, options);
        const reply = await real(url, {...options, signal: null});
        const body = await reply.json();
        return new Promise((resolve) => (window.release = () => resolve({ok: reply.ok, json: () => body})));
      };
    }""")
    for stale in ("old", "old" * 100):  # The second is refused.
        run(page, stale)
        expect(page.locator("#busy")).to_have_text("Working…")
        expect(page.locator("#layers")).to_have_attribute("aria-busy", "true")
        until(lambda: page.evaluate("'release' in window"))
        run(page, "new")
        settled(page)
        page.evaluate("() => { release(); delete window.release; return new Promise(requestAnimationFrame); }")
        assert page.locator("#tokens li").all_inner_texts() == ["·", "n", "e", "w"]
        expect(page.locator("#problem")).to_be_hidden()


def test_a_lost_connection_is_explained_and_can_be_tried_again(page, small):
    visit(page, small, text=LETTERS)
    page.route("**/api/*", lambda route: route.abort())
    page.click("#silence-all")
    expect(page.get_by_role("alert")).to_contain_text("connection to ffnserve explore is lost")
    expect(page.locator("#comparison")).to_be_empty()
    page.unroute("**/api/*")
    page.get_by_role("button", name="Try again").click()
    settled(page)
    expect(page.locator("#problem")).to_be_hidden()
    expect(page.locator("#edited .target")).to_be_visible()


def test_text_that_cannot_run_gets_its_reason_and_no_old_results(page, small):
    visit(page, small, text=LETTERS)
    expect(page.locator("#token-count")).to_contain_text("18 of at most 256 tokens")
    for text, reason in (("", "is empty"), ("a" * 300, "301 tokens, and this page takes 256"), ("a" * 9000, "4000")):
        run(page, text)
        settled(page)
        expect(page.get_by_role("alert")).to_contain_text(reason)
        expect(page.locator("main .line")).to_have_count(0)
        expect(page.locator("#text")).to_have_value(text)


def test_a_link_for_another_model_is_refused_and_text_is_never_markup(page, small):
    visit(page, small, text=MARKUP, edits=f"{MARKUP}:0:0")
    expect(page.get_by_role("alert")).to_contain_text(f"There is no layer {MARKUP}")
    expect(page.locator("#model-name")).to_have_text("it's <b>mixed")
    assert page.locator("img").count() == 0
    page.locator("#edits button").click()
    settled(page)
    expect(page.locator("#original")).to_contain_text(MARKUP)
    expect(page.locator("#problem")).to_be_hidden()
    assert page.locator("img").count() == 0


def test_the_keyboard_reaches_a_neuron_and_undo_in_a_few_presses(page, small):
    def tab_to(selector, most):
        for _ in range(most):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"{most} presses of Tab did not reach {selector}")

    visit(page, small, text=LETTERS)
    tab_to("#neuron-list input", 8)
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowDown")
    settled(page)
    expect(page.locator("#neuron-name")).to_have_text(page.locator("#neuron-list .name").nth(2).inner_text())
    tab_to("#neuron-list button", 1)
    page.keyboard.press("Enter")
    settled(page)
    expect(page.locator(".neuron").nth(2)).to_contain_class("silenced")
    expect(page.locator("#neuron-list button").nth(2)).to_be_focused()
    tab_to("#undo", 8)
    page.keyboard.press("Enter")
    expect(page.locator(".silenced")).to_have_count(0)


def test_on_a_phone_nothing_spills_and_results_come_into_sight(page, small):
    page.set_viewport_size({"width": 360, "height": 640})
    visit(page, small, text="a" * 200)
    page.locator("#neuron-list button").first.click()
    expect(page.locator("#summary")).to_be_in_viewport(timeout=60_000)
    page.locator("#neuron-list label").nth(1).click()
    expect(page.locator("#promotes")).to_be_in_viewport()
    page.locator("summary").click()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert min(card.bounding_box()["width"] for card in page.locator(".card").all()) > 330
