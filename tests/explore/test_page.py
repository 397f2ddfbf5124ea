"""The page in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.explore.browsing import as_shown, follow, numbers, run, settled, visit
from tests.explore.checkpoints import LETTERS, SENTENCE
from tests.support import until

MARKUP = "<img src=x onerror=alert(1)>"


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


def test_total_effects_are_mapped_listed_measured_and_kept_in_the_link(page, small, mixture):
    _, plain = mixture
    visit(page, small, text=LETTERS[:5], target=7)
    page.get_by_label("Total effect").check()
    settled(page)
    expected = plain.attributions(LETTERS[:5], 7)
    strongest = {layer: each.gather(1, each.abs().topk(12).indices) for layer, each in expected.items()}
    assert numbers(page, "#map td") == as_shown(cell for each in strongest.values() for cell in each.sum(1))
    expect(page.locator("#estimate-note")).to_contain_text("can be far off")

    for key in ("Tab", "ArrowDown", "ArrowDown", "End", "ArrowLeft"):
        page.keyboard.press(key)
    settled(page)
    expect(page.locator("#map td").nth(6 + 4)).to_be_focused()
    expect(page.locator("#neurons-title")).to_contain_text("in layer 1 at a")
    assert numbers(page, ".estimate") == as_shown(strongest["1"][4].sort(descending=True).values)
    names = page.locator("#neuron-list .name").all_inner_texts()
    indices = [int(re.search(r"neuron (\d+)", name)[1]) for name in names]
    assert numbers(page, ".measured") == as_shown(plain.effect(LETTERS[:5], 7, "1", index, 4) for index in indices)

    page.locator("#neuron-list button").first.click()
    settled(page)
    expect(page.locator("#edits li")).to_have_text([f"1:{indices[0]} silenced at token 4 ✕"])
    expect(page.locator("#python")).to_contain_text(f"remote.edit(1, scale={{{indices[0]}: 0.0}}, positions=[4])")
    shown = page.locator("main").inner_text()
    page.reload()
    settled(page)
    assert page.locator("main").inner_text() == shown

    page.set_viewport_size({"width": 360, "height": 640})
    run(page, LETTERS * 2)  # Position 4 would be another token.
    settled(page)
    expect(page.locator("#edits li")).to_have_count(0)
    expect(page.get_by_role("alert")).to_contain_text("Edits at one token stay with their text")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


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


def test_edits_can_be_undone_and_a_link_restores_the_view(page, small):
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

    def shown():
        chosen = page.locator("input:checked").evaluate_all("inputs => inputs.map(input => input.id)")
        return page.locator("main").inner_text(), chosen

    link, twice = page.url, shown()
    page.click("#clear")
    expect(page.locator("#edited .line")).to_have_count(0)
    page.click("#undo")
    page.click("#undo")
    settled(page)
    assert page.locator("main").inner_text() == once

    page.goto("about:blank")
    follow(page, link)
    expect(page.locator("#text")).to_have_value("a b&c=d#e%, f:\ng")
    assert shown() == twice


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


def test_an_edit_of_no_layer_is_refused_and_text_is_never_markup(page, small):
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
    tab_to("#neuron-list input", 9)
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


def skip(page, *questions):
    """A large model takes seconds over answers that the test does not read."""
    page.route(re.compile(f"/api/({'|'.join(questions)})"), lambda route: route.abort())


def test_a_typed_word_is_the_token_that_would_follow_the_text(page, site, distilgpt2):
    skip(page, "pushes", "outcome")
    explained = page.locator("#likeliest .line:has(:checked) .token")
    with site(distilgpt2[0]) as server:
        for text, word in (('She said, "', "I"), ("日本の首都は東", "の")):
            visit(page, server, text=text)
            page.fill("#word", word)
            page.press("#word", "Enter")
            settled(page)
            expect(explained).to_have_text(word)
        page.click("#other-spelling")
        settled(page)
        expect(explained).to_contain_text("·")


def test_tokens_that_are_part_of_a_character_show_their_bytes_and_name_it(page, site, distilgpt2):
    skip(page, "pushes", "outcome")
    with site(distilgpt2[0]) as server:
        visit(page, server, text="😀日本", neuron="0:0")
        parts = ["⟨F0 9F 98 of 😀⟩", "⟨80 of 😀⟩", "⟨E6 97 of 日⟩", "⟨A5 of 日⟩", "⟨E6 9C of 本⟩", "⟨AC of 本⟩"]
        expect(page.locator("#tokens li")).to_have_text(parts)
        expect(page.locator("#activations .token")).to_have_text(parts)
        likeliest = page.locator("#likeliest .token").all_inner_texts()
        assert len(set(likeliest)) == 8
        guesses = [found.groups() for each in likeliest if (found := re.fullmatch("⟨(.+) as in (.)⟩", each))]
        assert guesses
        assert all(character.encode().startswith(bytes.fromhex(start)) for start, character in guesses)
        assert "\N{REPLACEMENT CHARACTER}" not in page.locator("main").inner_text()


def test_back_and_forward_return_to_earlier_views(page, small):
    visit(page, small, text="ab", edits="1:3:0")
    first = page.locator("main").inner_text()
    run(page, "cd")
    page.click("#clear")
    for move, text, edits in ((page.go_back, "cd", 1), (page.go_back, "ab", 1), (page.go_forward, "cd", 1)):
        move()
        expect(page.locator("#text")).to_have_value(text)
        expect(page.locator("#edits li")).to_have_count(edits)
    page.go_back()
    expect(page.locator("#text")).to_have_value("ab")
    settled(page)
    assert page.locator("main").inner_text() == first


def test_a_view_is_never_applied_to_another_model(page, site, mixture, deep):
    skip(page, "outcome")

    def check_refused():
        expect(page.get_by_role("alert")).to_contain_text("made for it's <b>mixed, but the server runs deep")
        expect(page.locator("#model-name")).to_have_text("deep")
        expect(page.locator("main .line")).to_have_count(0)

    with site(mixture[0]) as server:
        visit(page, server, text="ab", edits="1:3:0")
    with site(deep, server.port):
        page.locator("#neuron-list label").nth(1).click()
        check_refused()
        page.reload()  # It is now a link that was made for another model.
        check_refused()
        page.get_by_role("button", name="Run only the text").click()
        settled(page)
        expect(page.locator("#switch-model")).to_be_hidden()
        expect(page.locator("#edits li")).to_have_count(0)
        expect(page.locator("#tokens li")).to_have_text(["·", "a", "b"])


def test_an_error_can_be_dismissed_and_the_work_stays(page, small):
    visit(page, small, text="ab", edits="1:3:0", neuron="1:999")
    expect(page.get_by_role("alert")).to_contain_text("There is no neuron 999")
    page.locator("#problem button:visible").click()
    expect(page.locator("#problem")).to_be_hidden()
    expect(page.locator("#text")).to_have_value("ab")
    expect(page.locator("#edits li")).to_have_count(1)
    page.fill("#find-index", "998")
    page.press("#find-index", "Enter")
    expect(page.get_by_role("alert")).to_contain_text("There is no neuron 998")


def test_copy_python_gives_the_current_script_or_says_why_not(page, small):
    visit(page, small, text="ab", edits="1:999:0")
    page.click("summary")
    page.click("#copy-python")
    expect(page.locator("#copied")).to_contain_text("no Python to copy. There is no neuron 999")
    page.click("#clear")
    settled(page)
    held = []
    page.route("**/api/outcome*", lambda route: held.append(route))
    run(page, "cd")
    page.click("#copy-python")
    expect(page.locator("#copied")).to_contain_text("still working")
    expect(page.locator("#python")).not_to_contain_text("'ab'")
    until(lambda: page.evaluate("true") and held)[0].continue_()  # Playwright takes events only during its calls.
    settled(page)
    page.click("#copy-python")
    expect(page.locator("#copied")).to_have_text("The Python is copied.")
    assert "tokenizer('cd'" in page.evaluate("navigator.clipboard.readText()")


def test_all_of_24_layers_show_on_a_laptop(page, site, deep):
    with site(deep) as server:
        visit(page, server, text="ab")
        expect(page.locator("#layer-23")).to_be_in_viewport(ratio=1)
        page.get_by_label("Total effect").check()
        expect(page.locator("#map tr").nth(24)).to_be_in_viewport(ratio=1, timeout=60_000)


def test_too_many_edits_are_refused_in_plain_words(page, small):
    edits = [f"0:{index}:2" for index in range(105)]
    visit(page, small, text="a", edits=",".join(edits))
    expect(page.get_by_role("alert")).to_have_text("A view can have at most 100 edits. Remove some.")
    visit(page, small, text="a", layer="2", edits=",".join(edits[:95]))
    page.click("#silence-all")
    expect(page.get_by_role("alert")).to_contain_text("That would make 105 edits, and a view can have 100")
    expect(page.locator("#edits li")).to_have_count(95)


def test_a_link_that_is_cut_off_says_so_and_applies_no_edit(page, small):
    visit(page, small, text="ab", edits="1:3:2.5")
    whole = page.url
    for link in (f"{small.url}/#text=ab&edits=1:3", whole[: whole.index(".5")]):  # The second still reads as an edit.
        follow(page, link)
        expect(page.get_by_role("alert")).to_contain_text("This link is cut off")
        expect(page.locator("#edits li")).to_have_count(0)
        expect(page.locator("#original")).to_contain_text("ab")
