"""Drives the page in Chromium."""

import re
from urllib.parse import urlencode

import pytest

_SETTLED = """() => new Promise((resolve, reject) => {
  const busy = document.getElementById("busy");
  const check = () => busy.textContent || resolve();
  new MutationObserver(check).observe(busy, {childList: true});
  setTimeout(() => reject(new Error("the page is still working")), 120000);
  check();
})"""


def settled(page):
    page.evaluate(_SETTLED)


def follow(page, url):
    """Opens a link in the same tab, where a new fragment loads nothing and is announced only by an event."""
    if page.url.partition("#")[0] == url.partition("#")[0] and page.url != url:
        page.evaluate(
            "url => new Promise((done) => { addEventListener('hashchange', () => done()); location = url; })", url
        )
    else:
        page.goto(url)
    settled(page)


def visit(page, server, **view):
    follow(page, f"{server.url}/#{urlencode(view)}")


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
