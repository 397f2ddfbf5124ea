"""What the page's server accepts and refuses."""

import pytest

from tests.explore.checkpoints import LETTERS


@pytest.fixture
def server(small):
    return small


def edit(**changes):
    return {"text": LETTERS, "edits": [{"layer": "1", "index": 0, "scale": 0} | changes]}


@pytest.mark.parametrize(
    ("route", "question", "phrase"),
    [
        ("prediction", {"text": ""}, "The text is empty"),
        ("prediction", {"text": "a" * 256}, "has 257 tokens, and this page takes 256"),
        ("prediction", {"text": "a" * 4001}, "at most 4000 characters"),
        ("prediction", {"text": "\ud800"}, "broken character"),
        ("prediction", b"{", "cannot read this question"),
        ("pushes", {"text": LETTERS, "target": 50}, "tokens 0 to 49"),
        ("pushes", {"text": LETTERS, "target": -1}, "a whole number from 0"),
        ("word", {"text": LETTERS, "word": ""}, "The word is empty"),
        ("neuron", {"text": LETTERS, "layer": "3", "index": 0}, "This model has layers 0-2"),
        ("experts", {"text": LETTERS, "layer": "1"}, "not a mixture"),
        ("attributions", {"text": "a", "position": 2}, "positions 0 to 1"),
        ("attributions", {"text": "a", "layer": "3"}, "There is no layer 3"),
        ("effects", {"text": "a", "neurons": [{"layer": "1", "index": 0, "position": 2}]}, "positions 0 to 1"),
        ("outcome", edit(position=18), "positions 0 to 17"),
        ("outcome", edit(index=24), "neurons 0 to 23"),
        ("outcome", edit(layer="0); print(1"), "There is no layer"),
        ("outcome", edit(scale=101), "from -100 to 100"),
        ("outcome", edit(scale=float("nan")), "scale"),
    ],
)
def test_a_bad_question_is_refused_with_its_reason(server, route, question, phrase):
    reply = server.post(f"/api/{route}", question)
    assert reply.status == 422
    assert phrase in reply.json()["error"]


def test_the_longest_text_is_continued(server):
    assert len(server.post("/api/prediction", {"text": "a" * 255}).json()["tokens"]) == 256
    assert server.post("/api/outcome", edit() | {"text": "a" * 255}).status == 200


def test_only_small_json_posts_are_read(server):
    assert server.post("/api/prediction", {"text": "a"}, "application/json; charset=utf-8").status == 200
    assert server.post("/api/prediction", {"text": "a"}, "text/plain").status == 415
    assert server.post("/api/prediction", {"text": "a" * 66_000}).status == 413
    assert server.get("/api/prediction").status == 405


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9", 200), ("127.0.0.1", 200), ("[::1]:9", 200), ("other.test", 403), ("localhost.other.test:9", 403)],
)
def test_on_loopback_it_answers_only_to_local_names(server, host, status):
    assert server.get("/", Host=host).status == status
    assert server.post("/api/prediction", {"text": "a"}, Host=host).status == status


def test_only_the_pages_files_are_served_and_they_may_load_nothing_else(server):
    assert "default-src 'none'; script-src 'self';" in server.get("/").headers["content-security-policy"]
    assert server.get("/main.js").headers["content-type"].startswith("text/javascript")
    assert server.get("/../web.py").status == 404
