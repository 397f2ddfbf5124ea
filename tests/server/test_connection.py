"""HTTP itself, byte by byte, on real sockets."""

import gzip
import json
import select
import shutil
import socket
import ssl
import struct
import subprocess
import time
from contextlib import ExitStack, suppress
from itertools import pairwise

import numpy as np
import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from ffnserve_server.transports.http import connection as connection_module
from tests.support import JSON, RAW, computed, head, hosted, only_reply, read_reply, row_error, rows, served, until

PATH = "/v1/models/block/transform"
H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABkAAQCAAAAAAIAAAAA"}


def request(body, headers=(), path=PATH, chunk_bytes=None):
    headers = {"Content-Type": RAW} | dict(headers)
    if not chunk_bytes:
        return head(path, headers | {"Content-Length": len(body)}) + body
    chunks = [body[start : start + chunk_bytes] for start in range(0, len(body), chunk_bytes)]
    framed = b"".join(b"%x;note=1\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)
    return head(path, headers | {"Transfer-Encoding": "chunked"}) + framed + b"0\r\nContent-Encoding: br\r\n\r\n"


def as_rows(body):
    return np.frombuffer(body, "float32").reshape(-1, 8)


@pytest.mark.parametrize("chunk_bytes", [None, 50])
@pytest.mark.parametrize("offer", [H2C, {"Connection": "upgrade", "Upgrade": "websocket"}], ids=["h2c", "websocket"])
def test_an_offer_to_upgrade_is_ignored_and_the_body_is_read(server, modules, offer, chunk_bytes):
    with server.connect() as connection, connection.makefile("rb") as stream:
        for x in (rows(3, 8), rows(3000, 8), rows(1, 8)):
            connection.sendall(request(x.tobytes(), offer, chunk_bytes=chunk_bytes))
            assert row_error(as_rows(read_reply(stream).body), computed(modules["block"], x)) < 1e-5


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("flags", [["--http2"], ["--http1.0"], ["-H", "Expect: 100-continue"]], ids=" ".join)
def test_curl_gets_the_answer_in_each_of_its_manners(server, modules, flags):
    command = ["curl", "-sf", *flags, "-H", f"Content-Type: {RAW}", "--data-binary", "@-", server.url + PATH]
    printed = subprocess.check_output(command, input=rows(3, 8).tobytes())
    assert row_error(as_rows(printed), computed(modules["block"], rows(3, 8))) < 1e-5


@st.composite
def exchanges(draw):
    """The bytes of a request, the status that it must get, and the rows in it."""
    x = rows(draw(st.sampled_from([1, 2, 130, 2100])), 8, seed=draw(st.integers(0, 9)))
    status, path, body, headers = draw(
        st.sampled_from(
            [
                (200, PATH, x.tobytes(), {}),
                (200, PATH, x.tobytes(), H2C),
                (200, PATH, gzip.compress(x.tobytes()), {"Content-Encoding": "gzip"}),
                (200, PATH, json.dumps({"embeddings": x.tolist()}).encode(), {"Content-Type": JSON}),
                (422, PATH, x.tobytes()[1:], {}),
                (404, "/v1/models/nope/transform", x.tobytes(), {}),
                (405, "/health/live", x.tobytes(), {}),
            ]
        )
    )
    return request(body, headers, path, draw(st.sampled_from([None, None, 777, 5000]))), status, x


@settings(max_examples=150)
@given(st.lists(exchanges(), min_size=1, max_size=5), st.data())
def test_any_split_of_pipelined_requests_gets_the_same_replies_and_a_reset_leaves_nothing(
    server, modules, pool, caplog, sent, data
):
    stream_of_bytes = b"".join(wire for wire, _, _ in sent)
    # Most cuts are near where a request starts, since its head is there, and the end of the one before.
    starts = np.cumsum([0] + [len(wire) for wire, _, _ in sent]).tolist()
    places = st.builds(int.__add__, st.sampled_from(starts), st.integers(-40, 220)) | st.integers(0, starts[-1])
    cuts = sorted({0, starts[-1], *(min(max(cut, 0), starts[-1]) for cut in data.draw(st.lists(places, max_size=8)))})
    pieces = [stream_of_bytes[start:stop] for start, stop in pairwise(cuts)]

    def send(connection, pieces):
        for piece in pieces:
            connection.sendall(piece)
            server.get("/health/live")  # By its reply, the server has had the chance to read that piece alone.

    with server.connect() as connection, connection.makefile("rb") as stream:
        sending = pool.submit(send, connection, pieces)
        for _, status, x in sent:
            reply = read_reply(stream)
            assert reply.status == status, reply.body
            if status == 200:
                y = reply.json()["embeddings"] if reply.headers["Content-Type"] == JSON else as_rows(reply.body)
                assert row_error(y, computed(modules["block"], x)) < 1e-5
        sending.result()
    with server.connect() as connection, suppress(TimeoutError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.settimeout(0.1)
        send(connection, pieces[: data.draw(st.integers(0, len(pieces)))])
    ledger = server.service.ledger
    until(lambda: not server.worker.http.connections, 20)
    assert (ledger.tickets, ledger.held, ledger.reserved, caplog.records) == (set(), 0, 0, [])


def test_pipelined_requests_are_answered_in_order(server):
    with server.open(PATH, rows(50_000, 8).tobytes()) as sock:
        sock.sendall(b"GET /health/live HTTP/1.1\r\nConnection: close\r\n\r\nmore that is ignored")
        assert b"".join(iter(lambda: sock.recv(1 << 20), b"")).endswith(b'{"live":true}')


@pytest.mark.parametrize("one", [request(bytes(32)), b"GET /explorer.js HTTP/1.1\r\n\r\n"], ids=["rows", "page"])
def test_reading_pauses_for_a_caller_that_pipelines_and_takes_no_reply(repository, one):
    with served(repository / "block", "--max-pending-bytes", 16 << 20) as server, server.connect() as connection:
        before, sent, many = server.memory(), 0, one * 1000
        connection.settimeout(0.5)
        with suppress(TimeoutError):
            while sent < 54_000_000:
                connection.sendall(many)
                sent += len(many)
        assert server.memory() - before < 10_000_000
        assert sent < 54_000_000
        with connection.makefile("rb") as stream:
            assert {read_reply(stream).status for _ in range(500)} == {200}


@pytest.mark.parametrize("headers", [b"a:b\r\n" * 200_000, b"a:" + b"b" * 1_000_000], ids=["tiny", "one"])
def test_unfinished_heads_take_bounded_memory_and_others_are_served(repository, headers):
    with served(repository / "block") as server, ExitStack() as stack:
        before = server.memory()
        connections = [stack.enter_context(server.connect()) for _ in range(40)]
        for connection in connections:
            with suppress(ConnectionError):
                connection.sendall(b"POST / HTTP/1.1\r\n" + headers)
        for _ in range(20):  # Each of these lets every connection be read once more.
            assert server.post(PATH, bytes(32), RAW).status == 200
        assert server.memory() - before < 30_000_000


@pytest.mark.parametrize(
    "wire",
    [b"GET / HTTP/1.1\r\nAuthorization: " + b"a" * 70_000, head("/docs/swagger.js", {}, "GET") * 20],
    ids=["unfinished heads", "unread pages"],
)
def test_connections_together_keep_only_so_much_outside_the_budget(repository, monkeypatch, wire):
    monkeypatch.setattr("ffnserve_server.transports.connections.MAX_BUFFERED_BYTES", 200_000)
    with hosted(repository / "block") as server, ExitStack() as stack:
        honest = stack.enter_context(server.open(PATH, bytes(16), declared=32))
        for _ in range(12):
            stack.enter_context(server.connect()).sendall(wire)
        server.get("/health/live")
        until(lambda: len(server.worker.http.connections) <= 4, 10)
        honest.sendall(bytes(16))
        assert only_reply(honest).status == 200


def test_a_head_may_be_large_but_not_endless(server):
    for _ in range(20):
        assert server.post(PATH, bytes(32), RAW, Cookie="a" * 900_000).status == 200
    for start in (b"GET / HTTP/1.1\r\nX: ", request(b"1", chunk_bytes=1)[:-4]):
        with server.connect() as connection, pytest.raises(ConnectionError):
            connection.sendall(start + b"a" * 100_000_000)


@pytest.mark.parametrize(
    ("wire", "status", "code"),
    [
        (b"hello\r\n\r\n", 400, "undecodable"),
        (head(PATH, {"Content-Length": "-1"}), 400, "undecodable"),
        (head(PATH, {"Content-Type": RAW, "Transfer-Encoding": "chunked"}) + b"zz\r\n", 400, "undecodable"),
        (head("/" + "a" * 70_000, {}, "GET"), 400, "undecodable"),
        (request(bytes(32), chunk_bytes=32).replace(b"chunked", b"gzip, chunked"), 415, "unsupported_encoding"),
        (request(bytes(32), {"Content-Encoding": "gzip", "content-encoding": "identity"}), 415, "unsupported_encoding"),
    ],
    ids=["not HTTP", "length", "chunk", "URL", "transfer coding", "two codings"],
)
def test_what_cannot_be_read_is_refused_after_the_requests_before_it(server, wire, status, code):
    with server.connect() as connection, connection.makefile("rb") as stream:
        connection.sendall(request(bytes(32)) + wire)
        assert read_reply(stream).status == 200
        read_reply(stream).refused(status, code)


def test_a_caller_that_asks_first_is_told_to_continue_or_is_refused(server):
    with server.open(PATH, b"", 32, Expect="100-continue") as connection, connection.makefile("rb") as stream:
        assert read_reply(stream).status == 100
        connection.sendall(bytes(32))
        assert read_reply(stream).status == 200
    with server.open(PATH, b"", 10**12, Expect="100-continue") as connection:
        (reply := only_reply(connection)).refused(413, "too_large")
        assert reply.headers["Connection"] == "close"


def test_a_reply_to_head_has_no_body(server):
    with server.connect() as connection, connection.makefile("rb") as stream:
        connection.sendall(head(PATH, {}, "HEAD") + head("/health/live", {}, "GET"))
        assert read_reply(stream, has_body=False).status == 405
        assert read_reply(stream).json() == {"live": True}


def test_a_caller_that_half_closes_counts_as_gone(busy):
    with busy.open(PATH, bytes(32)) as connection:
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b""
    assert busy.service.metrics.requests["block", "disconnected"] == 1


def test_peers_that_stall_are_dropped_and_their_bytes_freed(repository, monkeypatch):
    with (
        hosted(repository / "block") as server,
        server.open(PATH, bytes(100), declared=3200),
        server.open("/v2/repository/index", b"{", declared=2),
        server.open("/v1/models/nope/transform", b"", declared=3200),
        server.connect() as half_a_head,
        server.open(PATH, bytes(32_000_000)),
    ):
        half_a_head.sendall(b"POST / HTTP/1.1\r\nHo")
        until(lambda: server.service.ledger.held > 32_000_000)
        monkeypatch.setattr(connection_module, "STALL_SECONDS", 0.3)
        monkeypatch.setattr(connection_module, "IDLE_SECONDS", 0.3)
        until(lambda: not server.worker.http.connections and server.service.ledger.held == 0)


def test_a_slow_but_steady_reader_gets_its_whole_reply(repository, modules, monkeypatch, tmp_path, pool):
    """It takes far less than the system's send queue in the time allowed for a stall, and outlasts the timeout."""
    monkeypatch.setattr(connection_module, "STALL_SECONDS", 1.5)
    authority, context, x = trustme.CA(), ssl.create_default_context(), rows(250_000, 8)
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")

    def read_slowly(tls):
        with hosted(repository / "block", timeout=2, ssl_certfile=tmp_path / "both.pem" if tls else None) as server:
            connection = socket.socket()
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 14)
            connection.connect(("127.0.0.1", server.port))
            with context.wrap_socket(connection, server_hostname="127.0.0.1") if tls else connection as connection:
                connection.sendall(request(x.tobytes(), {"Connection": "close"}))
                select.select([connection], [], [], 60)
                pieces = []
                for _ in range(30):
                    pieces.append(connection.recv(1 << 14))
                    time.sleep(0.1)
                pieces += iter(lambda: connection.recv(1 << 20), b"")
        body = b"".join(pieces).partition(b"\r\n\r\n")[2]
        assert row_error(as_rows(body), computed(modules["block"], x)) < 1e-5

    list(pool.map(read_slowly, [False, True]))


@pytest.mark.parametrize("tls", [False, True])
def test_a_crowd_of_new_callers_is_accepted_together_and_not_one_for_each_pass(repository, tmp_path, caplog, tls):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    authority.configure_trust(context)
    with hosted(repository, ssl_certfile=tmp_path / "both.pem" if tls else None) as server, ExitStack() as stack:
        loop, crowd, passes = server.worker.http._serving.get_loop(), [], []

        def count_passes():
            passes.append(bool(select.select([server.worker.http._listening], [], [], 0)[0]))
            if passes[-1]:
                loop.call_soon(count_passes)

        def arrive_during_one_pass():
            crowd.extend(stack.enter_context(server.connect()) for _ in range(40))
            count_passes()

        loop.call_soon_threadsafe(arrive_during_one_pass)
        until(lambda: passes and not passes[-1])
        assert len(passes) < 5
        for caller in crowd:
            caller = stack.enter_context(context.wrap_socket(caller, server_hostname="localhost")) if tls else caller
            caller.sendall(request(rows(1, 8).tobytes()))
            assert only_reply(caller).status == 200
    assert not caplog.records
