import gzip
import math
import resource
import select
import tracemalloc
from contextlib import ExitStack

import numpy as np
import pytest

from ffnserve_export import export
from ffnserve_models import FeedForward
from ffnserve_server.core.scheduler import Scheduler
from ffnserve_server.transports.http import connection
from tests.support import JSON, NPY, RAW, every_form, hosted, npy, only_reply, queued, rows, served, until

PATH, V2 = "/v1/models/block/transform", "/v2/models/block/infer"
GZIP = {"Content-Encoding": "gzip"}


def replies(server, x):
    """To each form, sent whole and chunked."""
    for path, body, media_type, headers in every_form(x):
        for sent in (body, iter([body[:10], body[10:]])):
            yield server.post(path, sent, media_type, **headers)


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
        patch.setattr(Scheduler, "_fill", lambda *_: 1 / 0)
        server.post(PATH, rows(8).tobytes(), RAW).refused(500, "internal")
    assert server.post(PATH, rows(8).tobytes(), RAW).status == 200


def test_memory_levels_off_over_2000_random_shapes(repository):
    random, sizes = np.random.default_rng(0), []
    with served(repository) as server:
        for _ in range(4):
            for tokens in random.integers(1, 3000, 250):
                server.transform("block", rows(tokens, 8))
                server.transform("amlp", rows(1 + tokens % 40, 1 + tokens % 12, 8))
            sizes.append(server.memory())
    assert sizes[-1] - sizes[0] < 5_000_000


def test_empty_sequences_count_toward_the_reply_limit(repository):
    with served(repository / "block") as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        for count in (10**9, 2**39):
            empty = npy(np.zeros((count, 0, 8), "float32"))
            server.post("/v1/models/block/layers/0/neurons", empty, NPY).refused(413, "too_large", "--max-reply-bytes")
        few = server.post("/v1/models/block/layers/0/neurons", npy(np.zeros((70_000, 0, 8), "float32")), NPY)
        assert few.json() == {"indices": [[]] * 70_000, "values": [[]] * 70_000}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (V2, {"inputs": [{"name": "embeddings", "datatype": "FP64", "shape": [30, 8], "data": rows(240).tolist()}]}),
        (V2, {"id": "x" * 5000, "inputs": [{"name": "embeddings", "datatype": "FP32", "shape": [8], "data": [1] * 8}]}),
        (PATH, {"embeddings": [[]] * 2000}),
    ],
    ids=["float64", "id", "empty sequences"],
)
def test_no_json_reply_passes_the_limit(server, repository, path, body):
    with hosted(repository / "block", max_reply_bytes=len(server.post(path, body).body) - 1) as limited:
        limited.post(path, body).refused(413, "too_large", "--max-reply-bytes")


@pytest.mark.parametrize("option", ["edit", "lengths"])
@pytest.mark.parametrize("value", ["," * 250_000, "," * 60_000, [""] * 60_000], ids=["many", "fewer", "list"])
def test_a_long_bad_option_is_refused_at_its_first_fault(server, option, value):
    tensor = {"name": "embeddings", "datatype": "FP32", "shape": [1, 8], "data": [1] * 8}
    tracemalloc.start()
    server.post(V2, {"inputs": [tensor], "parameters": {option: value}}).refused(422, "bad_option", option)
    if len(value) < 65_000 and isinstance(value, str):
        server.post(f"{PATH}?{option}={value}", bytes(32), RAW).refused(422, "bad_option", option)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000


def test_distinct_long_urls_and_headers_leave_nothing_behind(repository):
    with served(repository / "block") as server:
        before = server.memory()
        for number in range(300):
            lengths = "257," * 15_000 + str(number)
            server.post(f"{PATH}?lengths={lengths}", bytes(32), RAW).refused(422, "wrong_length")
            server.post(f"/v1/models/{number}{'a' * 60_000}/transform", b"", RAW).refused(404, "unknown_model")
            assert server.post(PATH, bytes(32), f"{RAW}; x={number}{'a' * 60_000}").status == 200
        assert server.memory() - before < 10_000_000


def test_long_options_count_toward_the_budget_while_their_request_waits(busy):
    with busy.open(f"{PATH}?lengths={'0,' * 30_000}1", bytes(32)):
        until(lambda: queued(busy) == 2)
        assert busy.service.ledger.held > 30_000 * 8


@pytest.mark.parametrize("form", range(6))
def test_an_admitted_upload_has_room_for_its_reply(repository, monkeypatch, form):
    """Twelve callers send half of their bodies, which would fit. Those that are not refused then must succeed."""
    monkeypatch.setattr("ffnserve_server.core.ticket._REVIEW_SECONDS", math.inf)
    path, body, media_type, headers = every_form(rows(4000, 8))[form]
    half = len(body) // 2
    with hosted(repository / "block", max_pending_bytes=9 * len(body)) as server, ExitStack() as stack:
        admitted = []
        for _ in range(12):
            held = server.service.ledger.held
            upload = stack.enter_context(server.open(path, body[:half], len(body), media_type, **headers))
            until(lambda up=upload, held=held: has_reply(up) or server.service.ledger.held == held + half)
            if has_reply(upload):
                only_reply(upload).refused(429, "overloaded")
            else:
                admitted.append(upload)
        assert 1 <= len(admitted) <= 4
        for upload in admitted:
            upload.sendall(body[half:])
            assert only_reply(upload).status == 200


def test_a_full_server_says_so_at_once_but_is_in_no_hurry_to_read_the_refused_body(busy, monkeypatch):
    monkeypatch.setattr(connection, "BACK_OFF_SECONDS", 3600)
    busy.service.ledger.held += busy.service.ledger.limit - 1000
    with busy.open(PATH, b"", declared=64_000_000) as refused:
        only_reply(refused).refused(429, "overloaded")
        refused.settimeout(0.5)
        with pytest.raises(TimeoutError):
            refused.sendall(bytes(64_000_000))


def has_reply(connection):
    return select.select([connection], [], [], 0)[0]


def test_an_upload_that_stalls_holds_only_what_it_has_sent_and_can_still_finish(repository):
    body = rows(10_000, 8).tobytes()
    with (
        hosted(repository / "block", max_pending_bytes=3 * len(body)) as server,
        server.open(PATH, body[:64], len(body)) as stalled,
    ):
        until(lambda: (server.service.ledger.held, server.service.ledger.reserved) == (64, 0))
        expected = server.post(PATH, body, RAW)
        stalled.sendall(body[64:])
        assert only_reply(stalled)[::2] == (200, expected.body)
