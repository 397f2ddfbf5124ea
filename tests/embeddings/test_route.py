"""POST /v1/embeddings: its answers, what it refuses, and what it makes of an upstream that misbehaves."""

import asyncio
import base64
import gzip
import json
import logging
import ssl
import threading

import numpy as np
import pytest
import trustme

from ffnserve import LocalClient
from ffnserve.cluster.front import Front
from ffnserve.cluster.shards import divide
from ffnserve_export import export
from ffnserve_models import GMLP
from ffnserve_server.core.settings import Settings
from ffnserve_server.protocols.messages import Head
from tests.embeddings.upstream import embed_with, embeddings_service, listing, vectors
from tests.quick import SERVE, command_in_process
from tests.support import JSON, Reply, computed, free_port, hosted, only_reply, row_error, served, until

PATH, TEXTS = "/v1/embeddings", ["one", "two", "three"]
REQUEST = {"model": "narrow", "input": TEXTS}
KEY, OUR_KEY = "sk-upstream-secret", {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def service():
    with embeddings_service() as service:
        yield service


@pytest.fixture
def upstream(service):
    service.calls, service.answer = [], embed_with(vectors)
    return service


@pytest.fixture(scope="module")
def folder(tmp_path_factory, modules):
    folder = tmp_path_factory.mktemp("embeddings")
    export(modules["narrow"], folder / "narrow", d_in=8)
    export(GMLP(8, 16, 4, depth=2), folder / "gmlp", d_in=8)
    return folder


@pytest.fixture(scope="module")
def server(folder, service):
    url = f"{service.url}/v1?token={KEY}"
    settings = {"embeddings_url": url, "embeddings_model": "base", "embeddings_api_key": KEY, "api_key": "sesame"}
    with hosted(folder, **settings) as server:
        yield server


def ask(server, **fields):
    return server.post(PATH, REQUEST | fields, **OUR_KEY)


def embeddings(reply):
    assert reply.status == 200, reply.body
    assert [item["index"] for item in reply.json()["data"]] == list(range(len(reply.json()["data"])))
    found = [item["embedding"] for item in reply.json()["data"]]
    return [np.frombuffer(base64.b64decode(each), "<f4") if isinstance(each, str) else each for each in found]


def refused(reply, status, code, phrase):
    error = reply.json()["error"]
    assert (reply.status, error["code"]) == (status, code), reply.body
    assert error.keys() == {"message", "type", "param", "code"}
    assert phrase in error["message"]
    assert KEY not in f"{reply.headers}{reply.body}" and b"127.0.0.1" not in reply.body


@pytest.mark.parametrize("encoding", [None, "float", "base64"])
@pytest.mark.parametrize("texts", ["one text", TEXTS, [str(n) for n in range(2048)]], ids=["text", "list", "most"])
def test_each_text_gets_what_pytorch_gives_for_its_vector(server, upstream, modules, monkeypatch, texts, encoding):
    monkeypatch.setattr("ffnserve_server.protocols.openai.bodies.NUMBERS_IN_A_STEP", 1000)
    reply = ask(server, input=texts, encoding_format=encoding)
    expected = computed(modules["narrow"], vectors([texts] if isinstance(texts, str) else texts))
    assert row_error(embeddings(reply), expected) < 1e-5
    assert isinstance(reply.json()["data"][0]["embedding"], str) == (encoding == "base64")
    assert reply.json()["usage"] == {"prompt_tokens": 7, "total_tokens": 7}


def test_floats_out_of_order_and_without_usage_are_matched_to_their_texts(server, upstream, modules):
    upstream.answer = lambda call: call.reply({"data": listing(vectors(TEXTS))["data"][::-1]})
    reply = ask(server, model="narrow/layers/0")
    assert row_error(embeddings(reply), computed(modules["narrow"], vectors(TEXTS))) < 1e-5
    assert (reply.json()["model"], reply.json()["usage"]["total_tokens"]) == ("narrow/layers/0", 0)


def test_a_compressed_request_is_read(server, upstream):
    reply = server.post(PATH, gzip.compress(json.dumps(REQUEST).encode()), **OUR_KEY, **{"Content-Encoding": "gzip"})
    assert embeddings(reply) == embeddings(ask(server))


def test_only_the_texts_and_the_operators_settings_go_upstream(server, upstream):
    reply = server.post(PATH, REQUEST | {"user": "sesame", "dimensions": 3}, **OUR_KEY, Cookie="sesame")
    (call,) = upstream.calls
    assert reply.status == 200
    assert call.body == {"model": "base", "input": TEXTS, "encoding_format": "base64"}
    assert (call.path, call.headers["Authorization"]) == (f"{PATH}?token={KEY}", f"Bearer {KEY}")
    assert "sesame" not in str(call.headers)


@pytest.mark.parametrize(
    ("given", "path"),
    [("", PATH), ("/v1/", PATH), (PATH, PATH), ("/embeddings", "/embeddings"), ("/a/v1", f"/a{PATH}")],
)
def test_the_url_is_a_base_or_in_full_and_no_proxy_is_used(folder, upstream, monkeypatch, given, path):
    with embeddings_service() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        with hosted(folder / "narrow", embeddings_url=upstream.url + given) as server:
            assert ask(server).status == 200
    (call,) = upstream.calls
    assert (call.path, call.headers["Authorization"], "model" in call.body, proxy.calls) == (path, None, False, [])


@pytest.mark.parametrize(
    ("body", "status", "code", "phrase"),
    [
        (b'{"model":', 400, "undecodable", "Invalid JSON"),
        (b"[]", 400, "undecodable", '{"model"'),
        (b'{"model":"narrow","input":"\\ud800"}', 400, "undecodable", "Invalid JSON"),
        ({"model": "narrow"}, 422, "wrong_key", 'no key "input"'),
        (REQUEST | {"truncate": True}, 422, "wrong_key", 'unknown key "truncate"'),
        (REQUEST | {"input": []}, 422, "wrong_shape", "0 texts"),
        (REQUEST | {"input": ["a"] * 2049}, 422, "wrong_shape", "1 to 2048"),
        (REQUEST | {"input": ["a", None]}, 422, "wrong_type", "a list of texts"),
        (REQUEST | {"input": [1, 2]}, 422, "wrong_type", "token ids"),
        (REQUEST | {"input": [[1, 2]]}, 422, "wrong_type", "token ids"),
        (REQUEST | {"encoding_format": "int8"}, 422, "bad_option", "'float' or 'base64'"),
        (REQUEST | {"dimensions": 2}, 422, "bad_option", 'dimensions is 2; model "narrow" gives 3'),
        (REQUEST | {"model": "nope"}, 404, "unknown_model", "the models are gmlp, narrow"),
        (REQUEST | {"model": "narrow/layers/7"}, 404, "unknown_layer", "its layers are 0"),
        (REQUEST | {"model": "gmlp"}, 422, "bad_option", "takes a sequence"),
        (REQUEST | {"model": "gmlp/layers/1"}, 422, "bad_option", "takes a sequence"),
    ],
)
def test_a_bad_request_is_refused_before_anything_goes_upstream(server, upstream, body, status, code, phrase):
    refused(server.post(PATH, body, **OUR_KEY), status, code, phrase)
    assert not upstream.calls


def test_the_servers_own_guards_answer_in_openais_form(server, upstream):
    refused(server.post(PATH, REQUEST), 401, "unauthorized", "Authorization: Bearer")
    refused(server.post(PATH, REQUEST, **OUR_KEY, Origin="http://other.example"), 403, "forbidden", "--allowed-hosts")
    refused(server.get(PATH, **OUR_KEY), 405, "wrong_method", "POST")
    refused(server.post(f"{PATH}?part=mlp", REQUEST, **OUR_KEY), 422, "bad_option", "query")
    refused(ask(server, input="a" * (16 << 20)), 413, "too_large", "this route allows")
    with server.open(PATH, b"", 1 << 30, JSON, **OUR_KEY) as connection:
        refused(only_reply(connection), 413, "too_large", "--max-body-bytes")
    assert not upstream.calls


def test_a_model_without_one_whole_program_needs_its_layer_named(folder, upstream):
    with hosted(folder / "gmlp", layers="1", embeddings_url=upstream.url) as server:
        refused(ask(server, model="gmlp"), 422, "layer_required", '"gmlp/layers/1"')


def with_last(**fields):
    """A right reply, but for its last item."""
    reply = listing(vectors(TEXTS))
    reply["data"][-1] |= fields
    return reply


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        (f"<html>{KEY}</html>".encode(), "form of OpenAI's"),
        ({"error": KEY}, "form of OpenAI's"),
        (with_last(embedding=KEY), "form of OpenAI's"),
        (with_last(embedding="AAA="), "form of OpenAI's"),
        (with_last(embedding=[None] * 8), "form of OpenAI's"),
        (with_last(embedding=["1"] * 8), "form of OpenAI's"),
        (with_last(embedding=[[1.0] * 8]), "form of OpenAI's"),
        (listing(vectors(TEXTS)) | {"usage": {"total_tokens": KEY}}, "form of OpenAI's"),
        (listing(vectors(TEXTS[:2])), "2 vectors for 3 texts"),
        (listing(vectors(TEXTS * 2)), "6 vectors for 3 texts"),
        (with_last(index=0), "0 to 2"),
        (with_last(embedding=[1.0] * 7), "from 7 to 8"),
        (with_last(embedding=[float("nan")] * 8), "NaN"),
        (with_last(embedding=[1e39] * 8), "too large for float32"),
        (listing(np.full((3, 8), np.inf, "f4"), as_base64=True), "infinity"),
    ],
)
def test_a_malformed_reply_is_never_an_answer(server, upstream, body, phrase):
    upstream.answer = lambda call: call.reply(body)
    refused(ask(server), 502, "upstream_failed", phrase)


def test_vectors_of_another_width_are_refused(server, upstream):
    upstream.answer = embed_with(lambda texts: np.ones((len(texts), 384), "f4"))
    refused(ask(server), 422, "wrong_width", 'width 384; model "narrow" takes 8')


@pytest.mark.parametrize(
    ("theirs", "status", "code", "phrase"),
    [
        (307, 502, "upstream_failed", "redirects are not followed"),
        (400, 422, "upstream_refused", "fewer or shorter texts"),
        (401, 502, "upstream_failed", "FFNSERVE_EMBEDDINGS_API_KEY"),
        (404, 502, "upstream_failed", "--embeddings-model"),
        (413, 422, "upstream_refused", "status 413"),
        (429, 429, "upstream_overloaded", "quota"),
        (500, 502, "upstream_failed", "status 500"),
    ],
)
def test_an_upstream_error_is_explained_and_never_quoted(server, upstream, caplog, theirs, status, code, phrase):
    caplog.set_level(logging.DEBUG)
    headers = {"Location": f"/{KEY}", "Retry-After": 17, "Set-Cookie": f"key={KEY}"}
    upstream.answer = lambda call: call.reply({"error": {"message": f"bad key {KEY}"}}, theirs, **headers)
    refused(reply := ask(server), status, code, phrase)
    assert reply.headers["Retry-After"] == ("17" if theirs == 429 else None)
    assert len(upstream.calls) == 1 and KEY not in caplog.text


def endless(call):
    call.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
    while True:
        call.wfile.write(b" " * (1 << 16))


def then_hang_up(sent):
    def answer(call):
        call.wfile.write(sent)
        call.close_connection = True

    return answer


@pytest.mark.parametrize(
    ("answer", "phrase"),
    [
        (endless, "too many for 3 vectors"),
        (lambda call: call.reply(gzip.compress(b"{}"), **{"Content-Encoding": "gzip"}), "compressed"),
        (then_hang_up(b""), "broke off"),
        (then_hang_up(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{"), "broke off"),
        (then_hang_up(f"{KEY}\r\n\r\n".encode()), "does not speak HTTP"),
    ],
    ids=["endless", "compressed", "nothing", "cut off", "not HTTP"],
)
def test_a_broken_reply_is_refused_and_frees_its_memory(server, upstream, caplog, answer, phrase):
    upstream.answer = answer
    refused(ask(server), 502, "upstream_failed", phrase)
    assert server.service.ledger.held == 0 and KEY not in caplog.text


def test_an_upstream_that_is_down_is_named_by_its_flag(folder):
    with hosted(folder / "narrow", embeddings_url=f"http://user:{KEY}@127.0.0.1:{free_port()}") as server:
        refused(ask(server), 502, "upstream_failed", "cannot be reached; check that it runs at --embeddings-url")


def stall(upstream):
    """Makes it answer nothing. The event is set when the server hangs up on it."""
    hung_up = threading.Event()
    upstream.answer = lambda call: (call.rfile.read(1), hung_up.set())
    return hung_up


def test_a_slow_upstream_is_dropped_at_the_deadline(folder, upstream):
    hung_up = stall(upstream)
    with hosted(folder / "narrow", embeddings_url=upstream.url, timeout=0.5) as server:
        refused(ask(server), 504, "deadline", "deadline")
        assert hung_up.wait(60)


def test_the_upstream_is_dropped_when_the_caller_leaves(server, upstream):
    hung_up = stall(upstream)
    with server.open(PATH, json.dumps(REQUEST).encode(), media_type=JSON, **OUR_KEY):
        until(lambda: upstream.calls)
    assert hung_up.wait(60)
    assert (server.service.ledger.held, server.service.metrics.requests["narrow", "disconnected"]) == (0, 1)


def test_the_budget_counts_our_reply_and_the_upstreams(folder, upstream):
    limits = {"max_pending_bytes": 500_000, "max_reply_bytes": 150_000}
    with hosted(folder / "narrow", embeddings_url=upstream.url, **limits) as server:
        refused(ask(server, input=["a"] * 2000), 413, "too_large", "--max-reply-bytes")
        assert not upstream.calls
        upstream.answer = endless
        refused(ask(server), 413, "too_large", "--max-pending-bytes")
        stall(upstream)
        large = json.dumps(REQUEST | {"input": ["a"] * 1000}).encode()
        with server.open(PATH, large, media_type=JSON):
            until(lambda: len(upstream.calls) == 2)
            refused(server.post(PATH, large), 429, "overloaded", "full")


def test_without_the_flag_the_route_says_how_to_turn_it_on(folder):
    with hosted(folder / "narrow") as server:
        refused(ask(server), 404, "unknown_route", "--embeddings-url URL")
        assert PATH not in server.get("/openapi.json").json()["paths"]


def test_a_cluster_and_a_local_client_say_that_they_lack_it(folder):
    front = Front(Settings(), divide(folder, 1, None), ask=None)
    status, headers, (body,) = asyncio.run(front.gateway.answer(Head(b"POST", PATH, b"", {}), b"{}"))
    refused(Reply(status, headers, body), 404, "unknown_route", "ffnserve serve --embeddings-url")
    with pytest.raises(TypeError, match="no setting 'embeddings_url'"):
        LocalClient(folder, embeddings_url="http://127.0.0.1")


@pytest.fixture
def secure_upstream(tmp_path):
    """It speaks TLS, with a certificate of the authority in ca.pem."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with embeddings_service(tls=context) as service:
        yield service


def test_an_upstream_with_an_unknown_certificate_gets_nothing(folder, secure_upstream):
    with hosted(folder / "narrow", embeddings_url=secure_upstream.url) as server:
        refused(ask(server), 502, "upstream_failed", "check its certificate")
    assert not secure_upstream.calls


def test_a_password_in_the_url_is_sent_as_basic_authentication(folder, upstream):
    with hosted(folder / "narrow", embeddings_url=upstream.url.replace("//", "//user:p%40ss@")) as server:
        assert ask(server).status == 200
    assert upstream.calls[0].headers["Authorization"] == f"Basic {base64.b64encode(b'user:p@ss').decode()}"


def test_the_command_serves_it_from_several_workers(folder, secure_upstream, tmp_path):
    upstream = secure_upstream
    env = {"FFNSERVE_EMBEDDINGS_API_KEY": f"{KEY}\n", "SSL_CERT_FILE": str(tmp_path / "ca.pem")}
    flags = ["--workers", 2, "--access-log", "--embeddings-url", upstream.url, "--embeddings-model", "base"]
    with served(folder, *flags, command=SERVE, env=env) as server:
        entry = server.get("/openapi.json").json()["paths"][PATH]["post"]
        assert len(embeddings(server.post(PATH, entry["requestBody"]["content"][JSON]["example"]))) == 1
        until(lambda: b'ffnserve_requests_total{model="narrow",outcome="ok"} 1' in server.get("/metrics").body)
    log = "".join(server.log)
    assert upstream.calls[0].headers["Authorization"] == f"Bearer {KEY}"
    assert f'target="{PATH}" status=200 outcome="ok" model="narrow"' in log
    assert KEY not in log and upstream.url not in log and "Unclosed" not in log


@pytest.mark.parametrize(
    ("flags", "key", "phrase"),
    [
        (["--embeddings-url", f"127.0.0.1/{KEY}"], None, "--embeddings-url is not valid"),
        (["--embeddings-model", "base"], None, "needs --embeddings-url"),
        (["--embeddings-url", "http://127.0.0.1"], "", "FFNSERVE_EMBEDDINGS_API_KEY is set but empty"),
        (["--embeddings-url", "http://127.0.0.1"], f"{KEY}\nmore", "one line"),
        (["--embeddings-url", f"http://user:{KEY}@127.0.0.1"], KEY, "keep one"),
    ],
)
def test_a_bad_setting_stops_the_command_and_is_not_repeated(monkeypatch, flags, key, phrase):
    if key is not None:
        monkeypatch.setenv("FFNSERVE_EMBEDDINGS_API_KEY", key)
    done = command_in_process("serve", *flags)
    assert done.returncode == 2 and phrase in done.stderr and KEY not in done.stderr
