"""The vector explorer, in headless Chromium."""

import base64
import json
import re
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from ffnserve_export.examples import facts
from ffnserve_export.exporter import export_module
from ffnserve_ir.folder.files import content_name
from ffnserve_models import Block, FeedForward
from ffnserve_server.runtime import lifecycle
from tests.support import editing_manifest, hosted, npy, rows, until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
MARKUP = "<img src=x onerror=alert(1)>'$(false)"
FACTS_SAMPLE_OUTPUT = list("11011010")
WIDTH = 768
LONG_TEXT = "3 1 0 0\n" * 1001  # It has too many lines for the box.
DESKTOP = {"width": 1280, "height": 720}
PHONE = {"width": 360, "height": 700}
# Neighbours 500 and 501 share a cell of the picture at any size.
WRITTEN = {100: -20.0, 373: -13.4, 500: 9.0, 501: -8.0, 767: 7.0}
# The page saves its state as it is left, so clearing the storage is not enough.
FORGET_STATE = "() => { sessionStorage.clear(); Storage.prototype.setItem = () => {}; }"
DECODE_PNG = """async (png) => {
  const picture = await createImageBitmap(new Blob([Uint8Array.from(atob(png), (byte) => byte.charCodeAt(0))]));
  const context = new OffscreenCanvas(picture.width, picture.height).getContext("2d");
  context.drawImage(picture, 0, 0);
  const { data } = context.getImageData(0, 0, picture.width, picture.height);
  return [picture.width, btoa(Array.from(data, (byte) => String.fromCharCode(byte)).join(""))];
}"""


def wide_block(sign):
    """Its neuron 0 is always 1, and writes `WRITTEN` over slight noise. The others never fire."""
    mlp = FeedForward(WIDTH, 8)
    with torch.no_grad():
        for parameter in mlp.parameters():
            parameter.zero_()
        mlp.up_proj.bias[0] = 1
        mlp.down_proj.weight[:, 0] = torch.tensor(rows(WIDTH)) / 10
        mlp.down_proj.weight[list(WRITTEN), 0] = sign * torch.tensor(list(WRITTEN.values()))
    return Block(mlp, norm=None).eval()


def copy_with_markup(model, odd):
    """The copy's name, and the token that its neuron promotes, would be an element if they were read as HTML."""
    shutil.copytree(model, odd)
    (odd / "tokens.json").write_text(json.dumps([MARKUP]))
    np.save(odd / "best.npy", np.array([[(0, 1)]], [("id", "i4"), ("score", "f4")]))
    names = [path.rename(odd / content_name(path)).name for path in (odd / "tokens.json", odd / "best.npy")]
    with editing_manifest(odd) as manifest:
        manifest["vocabulary"], manifest["layers"][0]["promotes"] = names


@pytest.fixture(scope="module")
def models(repository, classifiers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(repository / "amlp", folder / "gmlp")
    shutil.copytree(classifiers[0] / "topic", folder / "topic")
    directions = ["michael", "jordan", "phelps", "basketball"]
    export_module(facts().eval(), folder / "facts", "a test", directions=directions)
    copy_with_markup(folder / "facts", folder / MARKUP)
    second = export_module(wide_block(-1), spare := tmp_path_factory.mktemp("second"), "a test").model_dump(mode="json")
    export_module(wide_block(1), folder / "wide", "a test")
    shutil.copytree(spare, folder / "wide", ignore=lambda *_: ["manifest.json"], dirs_exist_ok=True)
    with editing_manifest(folder / "wide") as manifest:
        manifest.update(layers=[*manifest["layers"], second["layers"][0] | {"name": "1"}], source_layers=2)
    return folder


@pytest.fixture(scope="module")
def site(models):
    with hosted(models) as server:
        yield server


@pytest.fixture(scope="module")
def guarded(models):
    with hosted(models / "facts", api_key="sesame", root_path="/ffn") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    expect.set_options(timeout=20_000)  # The default is too short for a busy machine.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture(scope="module")
def shared_tab(browser):
    """A new tab is a new process, which takes longer to start than most tests take to run."""
    tab, problems = browser.new_page(viewport=DESKTOP, permissions=["clipboard-read", "clipboard-write"]), []
    tab.on("pageerror", lambda error: problems.append(error))
    return tab, problems


@pytest.fixture
def tab(shared_tab):
    tab, problems = shared_tab
    problems.clear()
    yield tab
    tab.evaluate(FORGET_STATE)
    tab.unroute_all()
    tab.set_viewport_size(DESKTOP)
    assert not problems


@pytest.fixture
def page(tab, site):
    tab.goto(site.url)
    expect_output(tab, FACTS_SAMPLE_OUTPUT)
    return tab


def expect_output(page, cells):
    expect(page.locator("#output td")).to_have_text(cells)
    expect(page.locator("#output table")).to_be_visible()


def expect_error(page, phrase):
    expect(page.get_by_role("alert")).to_contain_text(phrase)


def settle(page):
    """Waits for the run to end, and for its pictures to be painted."""
    expect(page.locator("#results")).not_to_have_attribute("aria-busy", "true")
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def run_text(page, text):
    page.fill("#vectors", text)
    page.press("button.primary", "Enter")


def paste(page, text):
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    page.press("#vectors", "Control+V")


def open_array(page, array):
    page.set_input_files("#file", {"name": "x.npy", "mimeType": "", "buffer": npy(array)})


def hold(page, address, act):
    """Leaves calls to `address` with no reply, and gives the first that `act` causes."""
    held = []
    page.route(address, lambda route: held.append(route))
    act()
    until(lambda: page.wait_for_timeout(5) or held, 10)
    return held[0]


def choose_wide(page):
    page.select_option("#model", "wide")
    expect(page.locator("#input canvas")).to_be_visible()
    settle(page)


def drawn(page, section):
    """The section's picture as it is on the screen, as [y, x, rgb], less its top and bottom edges."""
    settle(page)
    png = page.locator(f"#{section} canvas").screenshot()
    width, pixels = page.evaluate(DECODE_PNG, base64.b64encode(png).decode())
    return np.frombuffer(base64.b64decode(pixels), "u1").reshape(-1, width, 4)[1:-1, :, :3].astype(int)


def sent_rows(page):
    return json.loads(page.input_value("#call").splitlines()[2])["embeddings"]


def set_number(page, label, number):
    page.get_by_label(label).fill(str(number))
    page.keyboard.press("Enter")


def strip_prefix(page, server):
    """Acts as a proxy that serves only /ffn, and strips it. It gives the list of the addresses that it refuses."""
    refused = []

    def proxy(route):
        inside = re.fullmatch(rf"{server.url}/ffn(?:/|(?=\?)|$)(.*)", route.request.url)
        if inside:
            route.continue_(url=f"{server.url}/{inside[1]}")
        else:
            refused.append(route.request.url)
            route.abort()

    page.route("**/*", proxy)
    return refused


def tab_to(page, name, most_presses):
    for _ in range(most_presses):
        page.keyboard.press("Tab")
        if name in page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent"):
            return
    pytest.fail(f"{most_presses} presses of Tab did not reach {name}")


def test_every_extreme_change_is_drawn_at_any_size_and_the_largest_are_listed(page):
    choose_wide(page)
    open_array(page, np.zeros((1, WIDTH), "f4"))
    expect(page.locator("#middle tr")).to_have_count(2)
    page.click("#neuron-0-0")
    page.click("#silence")
    expect(page.locator("#difference canvas")).to_be_visible()
    for size in ({"width": 1280, "height": 900}, PHONE):
        page.set_viewport_size(size)
        pixels = drawn(page, "difference")
        redness, is_deep = pixels[..., 0] - pixels[..., 2], pixels[..., 1] < 70
        for channel, written in WRITTEN.items():
            x = round(channel / WIDTH * pixels.shape[1])
            near = np.s_[:, x - 4 : x + 4]
            assert (is_deep[near] & (np.sign(redness[near]) == -np.sign(written))).any(), (size, channel)
    listed = [f"{-written:+g} token 0, channel {channel}" for channel, written in WRITTEN.items()]
    assert page.locator("#difference li").all_inner_texts()[: len(listed)] == listed


def test_an_outlier_stands_out_and_does_not_flatten_the_rest(page):
    x = rows(6, WIDTH)
    x[0] *= 30
    x[0, 447] = 1790
    choose_wide(page)
    open_array(page, x)
    expect(page.locator("#middle tr")).to_have_count(7)
    pixels = drawn(page, "input")
    others = pixels[len(pixels) // 5 :]
    assert np.median(np.abs(others[..., 0] - others[..., 2])) > 30
    darkest_y, darkest_x = np.unravel_index(pixels.sum(-1).argmin(), pixels.shape[:2])
    assert darkest_y < len(pixels) / 6
    assert darkest_x == pytest.approx(447 / WIDTH * pixels.shape[1], abs=4)
    expect(page.locator("#input li").first).to_have_text("+1790 token 0, channel 447")


def test_text_that_is_cut_off_or_ambiguous_is_refused(page):
    refusals = {
        "[[1,1,0,0],[1,0,1,0],[0,1": "cut off",
        "1,5 2,5": "decimal commas",
        "[[1,1,0,0],[1,0,1,0]": "cut off",
        "[[1,1,0,0], 7, [1,0,1,0]]": "between its rows",
        "[1,1,0,0] 1 0 1 0": "outside its brackets",
        "[[1,1,0,0],[[1,0,1,0]]]": "nested unevenly",
        "[[1,1,0,0],[]]": "Token 1 has width 0",
        "[[1,1,0,0],\n ...,\n [1,0,1,0]]": '"...',
        "1,5;2;3;4": "decimal commas",
        "1\t\t1\t0\t0": "empty cell",
        "1,5, 2,5": "decimal commas",
        "1 2 3": "width 3",
        "1, x": '"x"',
        "0x10 1 1 1": '"0x10"',
        "1e39 1 1 1": "float32",
    }
    for text, phrase in refusals.items():
        run_text(page, text)
        expect_error(page, phrase)
    expect(page.locator("#results")).to_be_hidden()


def test_vectors_are_read_as_programs_print_and_save_them(page):
    forms = [
        "tensor([[0., 0.,\n N., 0.]], grad_fn=<AddBackward0>)",
        "array([0., 0., N., 0.], dtype=float32)",
        "[[0.  0.e+00\n  N.  0. ]]",
        '{"embeddings": [[[0, 0,N,0]]]}',
        "0\t0\tN\t0\n\n",
    ]
    for number, form in enumerate(forms):
        run_text(page, form.replace("N", str(number)))
        expect_output(page, ["0", "0", str(number), "0"])
    open_array(page, np.asfortranarray([[1, 2, 3, 4], [5, 0, 0, 0]], ">f4"))
    expect_output(page, list("12365004"))


@pytest.mark.parametrize("form", ["json", "npy"])
def test_each_sequence_of_a_batch_runs_alone(page, site, form):
    batch = rows(2, 3, 8).round(2)
    page.select_option("#model", "gmlp")
    expect(page.locator("#middle")).to_contain_text("12 output tokens by 12 input tokens")
    if form == "json":
        run_text(page, json.dumps(batch.tolist()))
    else:
        open_array(page, np.asfortranarray(batch))
    expect(page.locator("#output tr")).to_have_count(1 + batch.shape[1])
    set_number(page, "Sequence", 1)
    alone = site.transform("gmlp", batch[1], layer=0)
    expect_output(page, [f"{value:.3g}" for value in alone.flat])
    np.testing.assert_allclose(sent_rows(page), batch[1])


def test_a_pooled_model_shows_one_row(page, site):
    x = rows(4, 6).round(2)
    page.select_option("#model", "topic")
    expect(page.locator("#output")).to_contain_text("One row for the whole sequence")
    run_text(page, json.dumps(x.tolist()))
    expect_output(page, [f"{value:.3g}" for value in site.transform("topic", x)])


@pytest.mark.parametrize(("form", "tokens"), [("paste", 20_000), ("npy", 250_000)])
def test_the_last_of_many_tokens_can_be_reached_and_the_page_stays_small(page, form, tokens):
    x = np.zeros((tokens, 4), "i1")
    x[-1] = 5, 3, 0, 0
    if form == "paste":
        paste(page, json.dumps(x.tolist()).replace("], ", "],\n"))
    else:
        open_array(page, x)
    expect(page.locator("#form")).to_contain_text(f"{tokens:,} tokens")
    settle(page)
    assert page.locator("td").count() < 1000
    assert page.input_value("#vectors") == ""
    page.get_by_role("button", name="Later").click()
    expect(page.locator("#neuron-63-0")).to_be_attached()
    set_number(page, "First token", tokens + 5)
    expect_output(page, list("5307"))
    expect(page.get_by_label(f"Neuron 0 on token {tokens - 1}: 7")).to_be_visible()


def test_a_huge_file_is_refused_by_its_header(page, tmp_path):
    np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", "f4", (1 << 20, WIDTH))  # It takes no room on disk.
    page.evaluate(
        """() => {
          const read = Blob.prototype.arrayBuffer;
          window.bytesRead = 0;
          Blob.prototype.arrayBuffer = function () {
            window.bytesRead += this.size;
            return read.call(this.slice(0, 1 << 20));
          };
        }"""
    )
    page.set_input_files("#file", tmp_path / "huge.npy")
    expect_error(page, "client")
    assert 0 < page.evaluate("bytesRead") < 1 << 20


def test_a_sample_is_labelled_and_never_replaces_the_users_vectors(page):
    run_text(page, "3 1 0 0")
    expect_output(page, list("3103"))
    page.select_option("#model", "wide")
    expect_error(page, "width 4")
    assert page.input_value("#vectors") == "3 1 0 0"
    page.select_option("#model", MARKUP)
    expect_output(page, list("3103"))
    expect(page.locator("#results")).not_to_contain_text("sample")
    page.select_option("#model", "wide")
    page.get_by_role("button", name="Take a sample").click()
    expect(page.locator("#results")).to_contain_text("A random sample")


def test_a_reload_keeps_the_vectors_and_choices_or_says_that_it_could_not(page):
    page.select_option("#model", MARKUP)
    page.select_option("#part", "mlp")
    run_text(page, "3 1 0 0")
    page.reload()
    expect_output(page, list("0003"))
    assert (page.input_value("#vectors"), page.input_value("#model")) == ("3 1 0 0", MARKUP)
    page.evaluate("sessionStorage.setItem('ballast', 'x'.repeat(5_200_000))")  # Chromium allows 5 MiB.
    open_array(page, rows(2000, 4))
    expect(page.locator("#form")).to_contain_text("2,000 tokens")
    page.reload()
    expect_error(page, "too many to keep")


def test_run_repeats_a_refusal_and_does_not_show_the_vectors_before_it(page):
    refusals = {
        '"x"': lambda: paste(page, LONG_TEXT + "x"),
        "shape (0)": lambda: open_array(page, np.zeros(0)),
    }
    page.fill("#vectors", "")
    for phrase, give in refusals.items():
        paste(page, LONG_TEXT)
        expect(page.locator("#input-label")).to_be_visible()
        expect(page.locator("#origin")).to_contain_text("1,001 tokens")
        give()
        expect_error(page, phrase)
        page.get_by_role("button", name="Run").press("Enter")
        settle(page)
        expect(page.locator("#results")).to_be_hidden()
        expect_error(page, phrase)


def test_typing_hides_the_results_and_the_call_even_if_their_reply_comes_later(page):
    page.press("#vectors", "1")
    expect(page.locator("#results")).to_be_hidden()
    held = hold(page, "**/transform*", lambda: run_text(page, "3 1 0 0"))
    page.fill("#vectors", "5 3 0 0")
    held.continue_()
    expect(page.get_by_text("Press Run")).to_be_visible()
    expect(page.locator("#results")).to_be_hidden()


def test_a_slow_reply_hides_the_call_without_the_edit_and_the_results_of_other_tokens(page):
    run_text(page, "3 1 0 0\n" * 33)
    expect(page.locator("#neuron-31-0")).to_be_attached()
    page.press("#neuron-0-0", "Enter")
    hold(page, "**/transform*edit*", lambda: page.click("#silence"))
    expect(page.locator("#copy")).to_be_hidden()
    page.press("#later", "Enter")
    expect(page.locator("#output table")).to_be_hidden()


def test_a_keystroke_does_not_discard_a_file_but_a_paste_replaces_it(page):
    open_array(page, np.ones((1001, 4), "i1"))
    expect(page.locator("#origin")).to_contain_text("1,001 tokens")
    page.press("#vectors", "1")
    expect(page.locator("#origin")).to_contain_text("1,001 tokens")
    expect(page.locator("#notice")).to_contain_text("Typing cannot edit")
    paste(page, "3 1 0 0")
    expect(page.locator("#vectors")).to_have_value("3 1 0 0")


def test_a_paste_replaces_a_sample_and_is_never_joined_unseen(page):
    paste(page, "\n" + LONG_TEXT)
    expect(page.locator("#origin")).to_contain_text("Your pasted vectors: 1,001 tokens")
    page.press("#sample", "Enter")
    expect_output(page, FACTS_SAMPLE_OUTPUT)
    paste(page, "5 3 0 0\n")
    expect(page.locator("#vectors")).to_have_value("5 3 0 0\n")
    paste(page, LONG_TEXT)
    expect(page.locator("#origin")).to_contain_text("joined to those that were in the box: 1,002 tokens")


def test_a_reload_and_back_keep_the_edits_and_the_tokens_on_show(page, site):
    run_text(page, "0 0 0 0\n" * 32 + "3 1 0 0")
    expect(page.locator("#neuron-31-0")).to_be_attached()
    set_number(page, "First token", 32)
    page.press("#neuron-32-0", "Enter")
    page.click("#silence")
    expect_output(page, list("3100"))
    page.reload()
    expect_output(page, list("3100"))
    page.goto(f"{site.url}/health/live")
    page.go_back()
    expect_output(page, list("3100"))
    expect(page.locator("#silence")).to_have_text("Restore it")


def test_a_hung_server_is_reported_and_run_tries_again(browser, site):
    page = browser.new_page()  # A false clock cannot be taken out of a tab again.
    page.clock.install()
    page.goto(site.url)
    expect_output(page, FACTS_SAMPLE_OUTPUT)
    for address in ("**/v1/models", "**/transform*"):
        hold(page, address, lambda: run_text(page, "3 1 0 0"))
        page.clock.fast_forward(60_000)
        expect_error(page, "did not answer within 60 seconds")
        expect(page.get_by_text("Running…")).to_be_hidden()
        page.unroute_all()
    page.get_by_role("button", name="Run").press("Enter")
    expect_output(page, list("3103"))
    page.close()


def test_the_part_is_explained_and_outlasts_a_change_of_layer(page):
    choose_wide(page)
    page.select_option("#part", "mlp")
    page.select_option("#layer", "1")
    expect(page.locator("#call")).to_have_value(re.compile(r"layers/1/transform\?part=mlp"))
    expect(page.locator("#about")).to_contain_text("bare projections")
    page.select_option("#model", "gmlp")
    expect(page.locator("#about")).to_contain_text("has no part “mlp”")
    page.select_option("#model", "facts")
    expect_output(page, list("00010000"))


def hold_layer_one(page):
    """Chooses a layer whose `transform` gets no reply, and gives that call."""
    choose_wide(page)
    return hold(page, "**/layers/1/transform*", lambda: page.select_option("#layer", "1"))


def test_a_slow_reply_shows_a_busy_sign_and_not_the_old_layers_results(page):
    held = hold_layer_one(page)
    expect(page.locator("#output canvas")).to_be_hidden()
    expect(page.get_by_text("Running…")).to_be_visible()
    held.continue_()
    expect(page.locator("#output li").first).to_contain_text(re.compile(r"^\+.*channel 100"))
    expect(page.get_by_text("Running…")).to_be_hidden()


def test_a_late_error_does_not_hide_newer_results(page):
    held = hold_layer_one(page)
    page.select_option("#model", "facts")
    expect_output(page, FACTS_SAMPLE_OUTPUT)
    held.fulfill(status=504, json={"code": "deadline", "error": "too late"})
    page.evaluate("fetch('health/live').then((reply) => reply.text())")  # Its reply follows the late one.
    settle(page)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect_output(page, FACTS_SAMPLE_OUTPUT)


def test_a_wrong_key_gets_its_own_message_and_leaves_the_field(tab, guarded):
    tab.goto(guarded.url)
    expect_error(tab, "API key")
    for wrong in ("barley", "ключ"):
        tab.keyboard.type(f"{wrong}\n")
        expect_error(tab, "refused that API key")
        expect(tab.locator("#key")).to_have_value("")
        expect(tab.locator("#key")).to_be_focused()
    tab.keyboard.type("sesame\n")
    expect_output(tab, FACTS_SAMPLE_OUTPUT)
    tab.reload()
    assert "sesame" not in tab.evaluate("JSON.stringify([sessionStorage, localStorage])")


def test_a_lost_connection_is_explained_and_the_page_recovers_unasked(page):
    page.route("**/v1/**", lambda route: route.abort())
    run_text(page, "3 1 0 0")
    expect_error(page, "cannot be reached")
    page.route("**/v1/**", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    expect_error(page, "A proxy answered 502")
    page.unroute_all()
    expect_output(page, list("3103"))
    expect(page.get_by_role("alert")).to_be_hidden()


def test_the_page_waits_for_a_server_that_is_loading(tab, models):
    may_load = threading.Event()

    def resolve(_):
        assert may_load.wait(60)
        return [models / "facts"]

    with hosted(ready=False, resolve=resolve) as server:
        try:
            tab.goto(server.url)
            expect_error(tab, "loading")
        finally:
            may_load.set()
        expect_output(tab, FACTS_SAMPLE_OUTPUT)


@pytest.fixture
def watched(tab, models, tmp_path, monkeypatch):
    """A server that follows `tmp_path`, where `facts` is an alias. The tab has silenced that model's neuron."""
    monkeypatch.setattr(lifecycle, "WATCH_SECONDS", 0.02)
    (tmp_path / "facts").symlink_to(models / "facts")
    (tmp_path / "gmlp").symlink_to(models / "gmlp")
    with hosted(tmp_path, watch=True) as server:
        tab.goto(server.url)
        tab.click("#neuron-0-0")
        tab.click("#silence")
        expect_output(tab, list("11001010"))
        yield server.service.repository


@pytest.mark.parametrize("step", ["run", "reload"])
def test_a_replaced_model_is_announced_and_runs_without_the_old_edits(tab, watched, repository, tmp_path, step):
    before = watched.models["facts"]
    (tmp_path / ".next").symlink_to(repository / "block")
    (tmp_path / ".next").replace(tmp_path / "facts")
    until(lambda: watched.models["facts"] is not before)
    if step == "run":
        tab.get_by_role("button", name="Run").click()
    else:
        tab.reload()
    expect(tab.get_by_text("was replaced on the server")).to_be_visible()
    expect(tab.locator("#output tr").nth(1).locator("td")).to_have_count(8)
    assert "edit" not in tab.input_value("#call")


def test_failed_and_removed_models_are_named_and_the_others_still_run(tab, watched, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/manifest.json").write_text("{")
    (tmp_path / "facts").unlink()
    until(lambda: "broken" in watched.failures and "facts" not in watched.models)
    tab.get_by_role("button", name="Run").click()
    expect(tab.get_by_text('Model "broken" failed to load')).to_be_visible()
    expect_error(tab, "no longer served")
    tab.select_option("#model", "gmlp")
    expect(tab.locator("#middle canvas")).to_be_visible()


def test_a_prefix_gains_its_last_slash(tab, guarded):
    strip_prefix(tab, guarded)
    tab.goto(f"{guarded.url}/ffn?from=link", wait_until="commit")
    expect_error(tab, "API key")
    assert tab.url == f"{guarded.url}/ffn/?from=link"


def test_a_prefix_that_the_server_was_not_told_of_gets_advice(tab, site):
    strip_prefix(tab, site)
    tab.goto(f"{site.url}/ffn")
    expect(tab.get_by_text("does not end in a slash")).to_be_visible()


def test_on_a_phone_a_neuron_opens_on_screen_and_names_stay_text(page):
    page.set_viewport_size(PHONE)
    page.select_option("#model", MARKUP)
    run_text(page, "1 1 0 0\n" * 20)
    expect(page.locator("#middle tr")).to_have_count(21)
    page.click("#neuron-0-0")
    expect(page.locator("#silence")).to_be_in_viewport(ratio=1)
    expect(page.locator(".tokens li")).to_have_text(json.dumps(MARKUP))
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_the_keyboard_reaches_any_neuron_and_silences_it_in_a_few_presses(page):
    choose_wide(page)
    page.focus("#vectors")
    tab_to(page, "Neuron 0 on token 0", 6)
    page.keyboard.press("Enter")
    expect(page.locator("#neuron")).to_be_visible()
    tab_to(page, "Silence it", 1)
    page.keyboard.press("Enter")
    expect(page.locator("#change")).to_contain_text("#0 silenced")
    for key in ("Escape", "ArrowDown", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#neuron-2-1")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.type("7\n")
    expect(page.locator("#neuron-title")).to_have_text("Neuron #7")


def test_behind_a_prefix_and_a_key_the_calls_shown_run_and_nothing_comes_from_elsewhere(tab, guarded):
    refused = strip_prefix(tab, guarded)
    tab.goto(f"{guarded.url}/ffn/")
    expect_error(tab, "API key")
    tab.keyboard.type("sesame\n")
    tab.click("#neuron-0-0")
    expect(tab.locator("#neuron-body")).to_contain_text("bias -1")
    tab.click("#silence")
    expect_output(tab, list("11001010"))
    expect(tab.locator("#difference td").nth(3)).to_have_text("-1")
    for language, runner in (("curl", "bash"), ("Python", sys.executable)):
        tab.select_option("#language", language)
        code = tab.input_value("#call").replace("/ffn/", "/")
        assert "sesame" not in code
        printed = subprocess.check_output([runner, "-c", code], env={"FFNSERVE_API_KEY": "sesame"}, text=True)
        assert "[[1.0,1.0,0.0,0.0],[1.0,0.0,1.0,0.0]]" in printed.replace(" ", "")
    assert not refused


def test_behind_a_prefix_and_a_key_the_example_in_the_api_reference_runs(tab, guarded):
    refused = strip_prefix(tab, guarded)
    tab.goto(f"{guarded.url}/ffn/docs")
    tab.press("button.authorize", "Enter")
    assert b"facts" not in guarded.get("/openapi.json", Authorization="Bearer barley").body
    tab.fill(".modal-ux input", "sesame")
    tab.keyboard.press("Enter")
    expect(tab.locator("button.authorize.locked")).to_be_visible()
    tab.locator(".opblock-summary-control", has_text="Run one layer").press("Enter")
    tab.press(".try-out__btn", "Enter")
    expect(tab.locator("[data-param-name=model] input")).to_have_value("facts")
    with tab.expect_response("**/transform*") as reply:
        tab.press(".execute", "Enter")
    assert reply.value.json()["embeddings"] == [[1, 1, 0, 1]]
    assert "sesame" not in tab.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie])")
    assert not refused
