"""What the client makes of replies that come from something in between, and not from the server."""

import asyncio
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, repeat

import numpy as np
import pytest

import ffnserve
from ffnserve import AsyncClient, Client
from tests.support import JSON, RAW, rows, until

X = rows(2, 8)


@contextmanager
def proxy(reply, server=None):
    """It writes each piece that `reply()` gives. If there is a `server`, descriptions of models come from that."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if server:
                self.wfile.write(ok(server.get(self.path).body, JSON))
            else:
                self.do_POST()

        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append(self.path)
            with suppress(OSError):
                for piece in reply():
                    self.wfile.write(piece)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{listener.server_port}", seen
        finally:
            listener.shutdown()


def ok(body, media_type=RAW, length=None):
    return b"HTTP/1.0 200 OK\r\nContent-Type: %b\r\nContent-Length: %d\r\n\r\n%b" % (
        media_type.encode(),
        length or len(body),
        body,
    )


WRONG = {
    "a page": ok(b"<html>Please sign in</html>" * 9, "text/html"),
    "a page of just the right size": ok(b"<html>".ljust(X.nbytes), "text/html"),
    "short": ok(bytes(X.nbytes - 4)),
    "long": ok(bytes(X.nbytes + 32)),
    "empty": ok(b""),
    "cut off": ok(bytes(8), length=X.nbytes),
    "other JSON": ok(b'{"models": [1], "layers": [], "indices": [1], "values": [1]}', JSON),
    "a JSON list": ok(b"[]", JSON),
    "not HTTP": b"SSH-2.0\r\n",
}


@pytest.mark.parametrize("reply", WRONG.values(), ids=WRONG)
def test_a_reply_of_the_wrong_form_is_an_error_in_every_method(server, reply):
    with proxy(lambda: [reply], server) as (address, _):
        for call in (Client.transform, Client.neurons):
            with pytest.raises(ffnserve.FfnserveError):
                call(Client(address, retries=0), "block", X)
    with proxy(lambda: [reply]) as (address, _):
        client = Client(address, retries=0)
        for call in (client.models, lambda: client.transform("block", X), lambda: client.neuron("block", 0)):
            with pytest.raises(ffnserve.FfnserveError):
                call()


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX: ", ok(b"", length=X.nbytes)], ids=["head", "body"])
def test_the_timeout_is_for_the_whole_reply_however_it_drips(server, start):
    def drip():
        yield start
        for _ in range(X.nbytes):
            time.sleep(0.05)
            yield b"0"

    with proxy(drip, server) as (address, _):
        client = Client(address, timeout=1, retries=0)
        with pytest.raises(ffnserve.DeadlineError):
            client.transform("block", X)


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\n\r\n"], ids=["head", "body"])
def test_an_endless_reply_is_not_read_to_its_end(server, start):
    with (
        proxy(lambda: chain([start], repeat(b"0" * 65536, 2000)), server) as (address, _),
        pytest.raises(ffnserve.FfnserveError, match=r"over 1\d{6} bytes|too large"),
    ):
        Client(address, retries=0).transform("block", X)


@pytest.mark.parametrize(
    "framed",
    [
        b"Transfer-Encoding: chunked\r\n\r\n1\r\n%b\r\n3f\r\n%b\r\n0\r\n\r\n" % (X.tobytes()[:1], X.tobytes()[1:]),
        b"\r\n" + X.tobytes(),
    ],
    ids=["chunked", "ended by closing"],
)
def test_a_proxy_may_frame_the_reply_in_its_own_way(server, framed):
    reply = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\ncontent-type: %b\r\n%b" % (RAW.encode(), framed)
    with proxy(lambda: [reply], server) as (address, _):
        assert np.array_equal(Client(address).transform("block", X), X)


@pytest.mark.parametrize(
    ("status", "body", "tries"),
    [(500, b"Internal Server Error", 4), (502, b"<html>", 4), (500, b'{"error": "ours", "code": "internal"}', 1)],
)
def test_a_proxy_that_lost_its_replica_is_retried_but_our_own_fault_is_not(monkeypatch, status, body, tries):
    monkeypatch.setattr("ffnserve.client.cancellation.sleep", lambda _: None)
    with (
        proxy(lambda: [b"HTTP/1.0 %d Oops\r\n\r\n%b" % (status, body)]) as (address, seen),
        pytest.raises(ffnserve.FfnserveError) as caught,
    ):
        Client(address).models()
    assert (caught.value.status, len(seen)) == (status, tries)


def test_a_cancelled_call_is_not_retried():
    async def cancel_after_the_first_try(client, seen):
        call = asyncio.create_task(client.models())
        await asyncio.to_thread(until, lambda: seen)
        call.cancel()

    with proxy(lambda: [b"HTTP/1.0 503 Busy\r\n\r\n"]) as (address, seen):
        client = AsyncClient(address)
        asyncio.run(cancel_after_the_first_try(client, seen))
        client._threads.shutdown()
    assert len(seen) == 1
