import shutil
import socket
import threading
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from ffnserve.explore.web import web_server
from tests.explore.checkpoints import explored, save_small
from tests.explore.hooks import Plain
from tests.support import DISTILGPT2, Address

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture(scope="session")
def distilgpt2(exported):
    """An Explorer, and the same model in plain PyTorch."""
    with explored(DISTILGPT2, lambda *_: exported(DISTILGPT2)) as explorer:
        yield explorer, Plain(DISTILGPT2)


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    """Layers 0 and 2 have routed experts and a gated shared one. Layer 1 is dense."""
    folder = save_small(tmp_path_factory.mktemp("mixture") / "it's <b>mixed", "qwen2_moe")
    with explored(folder) as explorer:
        yield explorer, Plain(folder)


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """It has as many layers as Granite."""
    with explored(save_small(tmp_path_factory.mktemp("deep") / "deep", "gpt2", num_hidden_layers=24)) as explorer:
        yield explorer


@pytest.fixture(scope="session")
def site():
    """Serves an Explorer's page on a thread."""

    @contextmanager
    def site(explorer, port=0):
        with socket.create_server(("127.0.0.1", port)) as listening:
            address, server = Address(listening.getsockname()[1]), web_server(explorer, listening)
            thread = threading.Thread(target=server.run, args=[[listening]])
            thread.start()
            try:
                yield address
            finally:
                server.should_exit = True
                thread.join()

    return site


@pytest.fixture(scope="session")
def small(site, mixture):
    with site(mixture[0]) as server:
        yield server


@pytest.fixture(scope="module")  # No other test can start Playwright, or an event loop, while this one runs.
def tab():
    if not CHROMIUM:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        tab, problems = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page(), []
        tab.on("pageerror", lambda error: problems.append(error))
        tab.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        yield tab, problems


@pytest.fixture
def page(tab):
    """The tests share one tab, since a new one takes longer than most of them do."""
    page, problems = tab
    problems.clear()
    page.set_viewport_size({"width": 1280, "height": 800})
    yield page
    page.unroute_all()
    page.goto("about:blank")
    assert not problems
