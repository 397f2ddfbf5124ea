import gzip
import json
import socket
import tracemalloc

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffnserve_export import export
from ffnserve_models import FeedForward
from ffnserve_server.core.scheduler import Scheduler
from ffnserve_server.transports.http import connection
from tests.support import JSON, NPY, RAW, hosted, npy, queued, rows, served, until

PATH, V2 = "/v1/models/block/transform", "/v2/models/block/infer"
GZIP = {"Content-Encoding": "gzip"}


def every_form(x):
    """(path, body, media type, headers)"""
    tensor = {"name": "embeddings", "datatype": "FP32", "shape": x.shape}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": x.nbytes}}]}).encode()
    return [
        (PATH, x.tobytes(), RAW, {}),
        (PATH, npy(x), NPY, {}),
        (PATH, json.dumps({"embeddings": x.tolist()}).encode(), JSON, {}),
        (PATH, gzip.compress(x.tobytes()), RAW, GZIP),
        (V2, json.dumps({"inputs": [tensor | {"data": x.tolist()}]}).encode(), JSON, {}),
        (V2, head + x.tobytes(), RAW, {"Inference-Header-Content-Length": len(head)}),
    ]


def replies(server, x):
    """To each form, sent whole and chunked."""
    for path, body, media_type, headers in every_form(x):
        for sent in (body, iter([body[:10], body[10:]])):
            yield server.post(path, sent, media_type, **headers)


def dropped(sock):
    try:
        while sock.recv(1 << 20):
            pass
    except ConnectionError:
        pass
    return True


@pytest.mark.parametrize("limit", ["body", "reply", "pending"])
def test_past_a_limit_every_form_gets_413_and_below_it_200(repository, limit):
    with hosted(repository / "block", **{f"max_{limit}_bytes": 5000}) as server:
        for reply in replies(server, rows(300, 8)):
            reply.refused(413, "too_large", f"--max-{limit}-bytes")
        assert {reply.status for reply in replies(server, rows(2, 8))} == {200}
        until(lambda: server.service.ledger.held == 0)


def test_json_and_inflated_sizes_have_limits_of_their_own(repository):
    with hosted(repository / "block", max_json_bytes=5000, max_inflated_bytes=20_000) as server:
        assert [reply.status for reply in replies(server, rows(300, 8))][::2] == [200, 200, 413, 200, 413, 200]
        bomb = gzip.compress(bytes(200_000_000), 1)
        tracemalloc.start()
        server.post(PATH, bomb, RAW, **GZIP).refused(413, "too_large", "--max-inflated-bytes")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 10_000_000
        server.post(PATH, gzip.compress(b" " * 6000), JSON, **GZIP).refused(413, "too_large", "--max-json-bytes")
        server.post(PATH, gzip.compress(bytes(32))[:-3], RAW, **GZIP).refused(400, "undecodable", "cut off")
        server.post(PATH, b"", RAW, **{"Content-Encoding": "br"}).refused(415, "unsupported_encoding", "gzip")


def test_a_declared_size_is_refused_before_its_bytes_come(server):
    with server.open(PATH, b"", declared=10**12) as sock:
        assert sock.recv(100).startswith(b"HTTP/1.1 413")


def test_the_defaults_take_4096_tokens_of_width_4096(tmp_path):
    with hosted(export(FeedForward(4096, 1), tmp_path / "m")) as server:
        assert server.transform("m", np.ones((4096, 4096), "float32")).shape == (4096, 4096)


def test_when_full_every_form_gets_429_and_probes_answer_and_it_recovers(busy, pool):
    waiting = pool.submit(busy.transform, "block", rows(10_000, 8))
    until(lambda: queued(busy) == 2)
    busy.service.ledger.limit = busy.service.ledger.held + 20
    for reply in replies(busy, rows(2, 8)):
        reply.refused(429, "overloaded")
        assert reply.headers["Retry-After"] == "1"
    assert busy.get("/health/live").status == busy.get("/health/ready").status == 200
    busy.hold.release()
    waiting.result()
    assert {reply.status for reply in replies(busy, rows(2, 8))} == {200}


def test_a_non_finite_result_is_an_error_in_every_form(server):
    for path, body, media_type, headers in every_form(np.full((2, 8), 3.4e38, "float32")):
        server.post(path.replace("block", "narrow"), body, media_type, **headers).refused(422, "non_finite_result")


def test_a_hundred_dropped_connections_cost_nothing_lasting(held):
    running = held.open(PATH, rows(3, 8).tobytes())
    until(lambda: held.hold.batches)
    sockets = [held.open(PATH, rows(4, 8).tobytes(), declared) for declared in [None, 9999] * 50]
    until(lambda: queued(held) == 51)
    for sock in [running, *sockets]:
        sock.close()
    until(lambda: not held.service.ledger.tickets)
    held.hold.release()
    for _ in range(100):
        held.transform("block", rows(1, 8))
    assert held.hold.batches == [(3,)] + [(1,)] * 100
    until(lambda: held.service.ledger.held == 0)


def test_after_a_fault_in_batch_assembly_callers_hear_at_once_and_the_next_request_works(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "_rows", lambda *_: 1 / 0)
        server.post(PATH, rows(8).tobytes(), RAW).refused(500, "internal")
    assert server.post(PATH, rows(8).tobytes(), RAW).status == 200


def test_peers_that_stall_are_dropped_and_their_bytes_freed(repository, monkeypatch):
    with (
        hosted(repository / "block") as server,
        server.open(PATH, bytes(100), declared=3200),
        socket.create_connection(("127.0.0.1", server.port)) as half_a_head,
        server.open(PATH, bytes(32_000_000)),
    ):
        half_a_head.sendall(b"POST / HTTP/1.1\r\nHo")
        until(lambda: server.service.ledger.held > 32_000_000)
        monkeypatch.setattr(connection, "STALL_SECONDS", 0.3)
        monkeypatch.setattr(connection, "IDLE_SECONDS", 0.3)
        until(lambda: not server.worker.http.connections and server.service.ledger.held == 0)


def test_endless_headers_are_refused(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as sock, pytest.raises(ConnectionError):
        sock.sendall(b"GET / HTTP/1.1\r\nX: " + b"a" * 100_000_000)


def test_pipelined_requests_are_answered_in_order(server):
    with server.open(PATH, rows(50_000, 8).tobytes()) as sock:
        sock.sendall(b"GET /health/live HTTP/1.1\r\nConnection: close\r\n\r\n")
        assert b"".join(iter(lambda: sock.recv(1 << 20), b"")).endswith(b'{"live":true}')


def test_memory_levels_off_over_2000_random_shapes(repository):
    random, sizes = np.random.default_rng(0), []
    with served(repository) as server:
        for _ in range(4):
            for tokens in random.integers(1, 3000, 250):
                server.transform("block", rows(tokens, 8))
                server.transform("amlp", rows(1 + tokens % 40, 1 + tokens % 12, 8))
            sizes.append(psutil.Process(server.process.pid).memory_info().rss)
    assert sizes[-1] - sizes[0] < 5_000_000


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=8) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
)


@pytest.mark.parametrize("form", range(6))
@given(st.integers(0, 300), st.integers(0, 6), st.binary(max_size=4) | st.sampled_from([b"[", b"-", b"9" * 30, b'"']))
def test_no_damage_to_a_body_is_our_fault(server, form, start, cut, patch):
    path, body, media_type, headers = every_form(np.ones((2, 8), "float32"))[form]
    start %= len(body)
    assert server.post(path, body[:start] + patch + body[start + cut :], media_type, **headers).status < 500


@given(
    st.sampled_from(["shape", "data", "parameters", "layer", "lengths", "part", "edit", "outputs", "id"]), JSON_VALUES
)
def test_no_json_value_anywhere_is_our_fault(server, key, value):
    tensor = {"name": "embeddings", "datatype": "FP32", "shape": [1, 8], "data": [1] * 8, key: value}
    assert server.post(V2, {"inputs": [tensor], "parameters": {key: value}, key: value}).status < 500
    assert server.post(PATH, {"embeddings": value}).status < 500


def test_deep_nesting_is_refused_in_every_place(server):
    for depth in (900, 1_000_000):
        deep = b"[" * depth + b"]" * depth
        for template in (b'{"inputs":[{"shape":%s}]}', b'{"inputs":[{}],"parameters":{"layer":%s}}'):
            assert server.post(V2, template % deep).status in (400, 413, 422)
        assert server.post(PATH, b'{"embeddings":%s}' % deep).status in (400, 422)
