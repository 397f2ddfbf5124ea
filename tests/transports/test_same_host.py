"""The Unix socket, and the memory that each of its connections shares."""

import mmap
import os
import pickle
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ffnserve import Client, InvalidRequestError, UnavailableError
from tests import quick
from tests.support import (
    RAW,
    ROOT,
    Hold,
    command,
    computed,
    head,
    hosted,
    only_reply,
    queued,
    row_error,
    rows,
    served,
    until,
    workers,
)
from tests.transports.ways import socket_path

MIXTURE = ROOT / "tests/export/format_2/mixture"
TRANSFORM = "/v1/models/block/transform"


@pytest.fixture
def path():
    with socket_path() as path:
        yield path


@pytest.fixture
def server(repository, path):
    with hosted(repository, MIXTURE, uds=path, max_pending_bytes=64 << 20) as server:
        server.client, server.ledger = Client(f"unix://{path}", retries=0), server.service.ledger
        yield server


class Caller:
    """The protocol as docs/api.md gives it, without our client."""

    def __init__(self, connection):
        self.socket, self.file, self.memory = connection, None, None

    def ask_for(self, size):
        self.socket.sendall(head(f"/v1/memory?bytes={size}", {"Content-Length": 0}))
        if self.socket.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL).endswith(b"102"):
            _, (self.file,), _, _ = socket.recv_fds(self.socket, len(b"HTTP/1.1 102 Processing\r\n\r\n"), 1)
            self.memory = np.frombuffer(mmap.mmap(self.file, size), "float32")
        return only_reply(self.socket)

    def send(self, size, path=TRANSFORM, body=b"", media_type=RAW):
        headers = {"Content-Type": media_type, "Shared-Memory": size, "Content-Length": len(body)}
        self.socket.sendall(head(path, headers) + body)

    def post(self, *arguments, **named):
        self.send(*arguments, **named)
        return only_reply(self.socket)


@contextmanager
def calling(path):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        caller = Caller(connection)
        yield caller
        if caller.file is not None:
            os.close(caller.file)


def mapped_files():
    return Path("/proc/self/maps").read_text().count("memfd:ffnserve")


def test_every_method_of_the_client_gives_what_it_gives_over_http(server):
    near, far = server.client, Client(server.url)
    width = far.describe("mixture")["layers"][0]["d_in"]
    assert near.models() == far.models() and near.neuron("block", 3) == far.neuron("block", 3)
    for tokens in (0, 1, 5000, 30_000, 2100):  # The memory must grow, and then hold less than before.
        x = rows(tokens, 16, seed=tokens)[:, ::2]
        for dtype in ("float32", "float16", ml_dtypes.bfloat16, "float64"):
            np.testing.assert_array_equal(*(each.transform("narrow", x.astype(dtype)) for each in (near, far)))
        np.testing.assert_array_equal(near.neurons("block", x), far.neurons("block", x))
        np.testing.assert_array_equal(*(each.experts("mixture", rows(tokens, width)) for each in (near, far)))
    assert server.ledger.shared == 2 << 20
    assert pickle.loads(pickle.dumps(near)).transform("block", x).shape == x.shape


def test_a_result_is_the_callers_own_and_a_refusal_does_not_end_the_sharing(server, modules):
    x, bad = rows(5000, 8), np.full((5000, 8), np.nan, "float32")
    first = server.client.transform("block", x)
    with pytest.raises(InvalidRequestError, match="token 0 has NaN"):
        server.client.transform("block", bad)
    server.client.transform("block", 2 * x)
    assert row_error(first, computed(modules["block"], x)) < 1e-5 and server.ledger.shared


def test_the_rows_go_at_the_start_and_the_result_follows_at_a_multiple_of_64_bytes(server, path, modules):
    x = rows(3, 8)
    with calling(path) as caller:
        assert caller.ask_for(4096).headers["Shared-Memory"] == "4096"
        caller.memory[:24] = x.ravel()
        reply = caller.post(96)
        assert (reply.status, reply.body, reply.headers["Shared-Memory"]) == (200, b"", "96")
        assert row_error(caller.memory[32:56].reshape(3, 8), computed(modules["block"], x)) < 1e-5
        assert server.ledger.shared == 4096
        assert caller.ask_for(0).status == 200 and server.ledger.shared == 0


def test_the_file_has_no_name_and_cannot_be_resized(server, path):
    with calling(path) as caller:
        caller.ask_for(4096)
        assert os.fstat(caller.file).st_nlink == 0
        for size in (0, 8192):
            with pytest.raises(PermissionError):
                os.ftruncate(caller.file, size)


@pytest.mark.parametrize(
    ("size", "others", "status", "code", "phrase"),
    [
        (8192, {}, 422, "bad_option", "shares 4096"),
        (-32, {}, 422, "bad_option", "number of bytes"),
        (4096, {}, 413, "too_large", "after the rows"),
        (33, {}, 422, "wrong_width", "33 bytes"),
        (32, {"body": b"x" * 32}, 422, "bad_option", "no body"),
        (32, {"media_type": "application/json"}, 415, "unsupported_encoding", "holds only"),
        (32, {"path": "/v2/models/block/infer"}, 422, "bad_option", "/v1"),
    ],
)
def test_a_request_that_misuses_the_memory_is_refused(server, path, size, others, status, code, phrase):
    with calling(path) as caller:
        caller.ask_for(4096)
        caller.post(size, **others).refused(status, code, phrase)
        until(lambda: server.ledger.held == 0)


def test_a_port_shares_no_memory(server):
    server.post("/v1/memory?bytes=4096", b"").refused(404, "unknown_route")
    server.post(TRANSFORM, b"", RAW, **{"Shared-Memory": 32}).refused(422, "bad_option", "--uds")


def test_memory_counts_against_the_budget_and_the_client_does_without_when_there_is_no_room(server, path, modules):
    x = rows(5000, 8)
    with calling(path) as greedy, calling(path) as other:
        assert greedy.ask_for(32 << 20).status == 200 and server.ledger.held == 32 << 20
        other.ask_for(4096).refused(429, "overloaded")
        other.ask_for(1 << 45).refused(429, "overloaded")
        assert row_error(server.client.transform("block", x), computed(modules["block"], x)) < 1e-5
    until(lambda: server.ledger.held == 0)


def test_without_memory_files_the_bytes_go_over_the_socket(server, modules, monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    x = rows(5000, 8)
    assert row_error(server.client.transform("block", x), computed(modules["block"], x)) < 1e-5
    assert server.ledger.shared == 0


def test_a_client_that_is_killed_in_a_batch_leaves_nothing_behind(server, path, monkeypatch):
    before, server.hold = mapped_files(), Hold(monkeypatch)
    script = f"import ffnserve, numpy; ffnserve.Client('unix://{path}').transform('block', numpy.ones((9000, 8)))"
    with subprocess.Popen([sys.executable, "-c", script]) as child:
        until(lambda: server.hold.batches)
        assert mapped_files() == before + 1
        child.kill()
    until(lambda: server.ledger.held == 0)
    server.hold.jobs.clear()
    server.hold.release()
    until(lambda: mapped_files() <= before)
    assert len(server.hold.batches) == 1 and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("model", ["block", "own"])
def test_a_client_that_rewrites_its_rows_in_the_queue_spoils_no_neighbour(
    server, path, modules, monkeypatch, pool, model
):
    server.hold, x = Hold(monkeypatch), rows(4, 8)
    first = pool.submit(server.transform, "narrow", x)
    until(lambda: server.hold.batches)
    with calling(path) as caller:
        caller.ask_for(4096)
        caller.send(96, f"/v1/models/{model}/transform")
        neighbour = pool.submit(server.transform, model, x)
        until(lambda: queued(server) == 3)
        caller.memory[:] = np.nan
        server.hold.release()
        assert row_error(neighbour.result(), computed(modules[model], x)) < 1e-5
        assert server.hold.batches[1] == (7,) and first.result().shape == (4, 3)
        # onnxruntime gets a copy of the rows, which was made before they were rewritten.
        assert only_reply(caller.socket).status == (200 if model == "own" else 422)


def test_a_client_that_scribbles_on_its_memory_throughout_cannot_harm_a_mixture(server, path):
    width = server.client.describe("mixture")["layers"][0]["d_in"]
    x, done, bits = rows(50, width), threading.Event(), np.random.default_rng(0).bytes(1 << 16)
    expected = server.transform("mixture", x, layer=0)
    with calling(path) as caller:

        def scribble():
            while not done.is_set():
                caller.memory[:] = np.frombuffer(bits, "float32")
                caller.memory[:] = 1

        caller.ask_for(1 << 16)
        (scribbler := threading.Thread(target=scribble)).start()
        try:
            for _ in range(100):
                caller.send(200 * 4 * width, "/v1/models/mixture/layers/0/transform")
                assert row_error(server.transform("mixture", x, layer=0), expected) < 1e-5
                if only_reply(caller.socket).status != 200:
                    os.close(caller.file)
                    caller.ask_for(1 << 16)
        finally:
            done.set()
            scribbler.join()


def test_the_socket_outlives_a_worker_replaces_a_stale_file_and_goes_with_the_server(repository, path, modules):
    with socket.socket(socket.AF_UNIX) as killed_server:
        killed_server.bind(str(path))
    client, x = Client(f"unix://{path}"), rows(5000, 8)
    with served(repository / "block", "--uds", path, "--workers", 2, "--device", "cpu", command=quick.SERVE) as server:
        assert "choose another --uds" in command("serve", repository, "--port", 0, "--uds", path).stderr
        for worker in workers(server):
            client.transform("block", x)
            worker.kill()
            assert row_error(client.transform("block", x), computed(modules["block"], x)) < 1e-5
    assert not path.exists()
    with pytest.raises(UnavailableError, match=f"unix://{path}"):
        Client(f"unix://{path}", retries=0).models()


def test_a_file_at_the_sockets_path_is_kept(repository, path):
    path.write_text("mine")
    assert "other than a socket" in command("serve", repository, "--port", 0, "--uds", path).stderr
    assert path.read_text() == "mine"
