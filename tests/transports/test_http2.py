"""The gRPC port, frame by frame: callers that stall, flood or break the rules."""

import gzip
import logging
import re
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from tests.support import computed, hosted, row_error, rows, served, until
from tests.transports.raw_grpc import CONTINUATION, DATA, HEADERS, PING, RST_STREAM, SETTINGS, RawGrpc, frame, framed
from tests.transports.ways import infer_request, output_of, stub_for

MIB = 1 << 20
WATCH = "/grpc.health.v1.Health/Watch"
METHODS = ["ServerLive", "ModelMetadata", "ModelInfer", "ModelStreamInfer", WATCH, "Absent"]
GRPC = "ffnserve_server.transports.grpc"


@pytest.fixture(scope="module")
def server(repository):
    with hosted(repository / "block", grpc_port=0) as server:
        server.connections = server.worker.listeners[-1].connections
        yield server


@pytest.fixture(autouse=True)
def _nothing_is_logged(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno > logging.INFO] == []


def message(tokens, request_id=""):
    return framed(infer_request("block", rows(tokens, 8), request_id).SerializeToString())


def replies_in(data):
    while data:
        end = 5 + int.from_bytes(data[1:5])
        yield service_pb2.ModelStreamInferResponse.FromString(data[5:end])
        data = data[end:]


def test_unfinished_messages_on_every_method_stay_within_the_budget_with_a_key_or_without(repository):
    flags = "--grpc-port", 0, "--max-pending-bytes", 16 * MIB, "--api-key", "k", "--device", "cpu"
    with served(repository / "block", *flags) as server, ExitStack() as stack:
        address, before = re.search(r"gRPC is on (\S+)", "".join(server.log))[1], server.memory()
        for key in ("wrong", "k"):
            for method in METHODS:
                for compressed in (False, True):
                    client = stack.enter_context(RawGrpc(address))
                    stream = client.open(method, authorization=f"Bearer {key}", grpc_encoding="gzip")
                    client.send(stream, framed(bytes(10 * MIB), compressed)[:-1])
                    client.sync()
                    assert server.memory() - before < 40 * MIB
        with stub_for(address) as stub:
            assert stub.ServerLive(service_pb2.ServerLiveRequest()).live


@pytest.mark.parametrize("method", ["ServerLive", WATCH])
def test_a_probes_message_is_small_even_once_inflated(server, method):
    with RawGrpc(server.grpc) as client:
        for sent in (framed(bytes(5000))[:5], framed(gzip.compress(bytes(2 * MIB)), compressed=True)):
            client.send(stream := client.open(method, grpc_encoding="gzip"), sent)
            assert client.trailers(stream)["x-error-code"] == "too_large"


def test_many_open_calls_cost_their_own_connections_and_nobody_elses(server, monkeypatch):
    monkeypatch.setattr("ffnserve_server.transports.connections.MAX_BUFFERED_BYTES", MIB)
    monkeypatch.setattr(f"{GRPC}.connection.MAX_STREAMS", 128)
    with ExitStack() as stack:
        honest, *others = [stack.enter_context(RawGrpc(server.grpc)) for _ in range(9)]
        honest.send(stream := honest.open("ModelInfer"), message(2)[:-1])
        for client in others:
            with suppress(ConnectionError):
                for _ in range(129):
                    client.send(last := client.open("ServerLive"), framed(bytes(4000))[:-1])
                assert client.trailers(last) == {"reset": 7}  # REFUSED_STREAM
        until(lambda: len(server.connections) <= 3)
        honest.send(stream, message(2)[-1:], end=True)
        assert honest.trailers(stream)["grpc-status"] == "0"


@pytest.mark.parametrize("method", METHODS[:-1])
def test_a_message_that_stalls_ends_its_call_and_not_its_connection(server, monkeypatch, method):
    monkeypatch.setattr(f"{GRPC}.rpc.STALL_SECONDS", 0)
    with RawGrpc(server.grpc) as client:
        client.send(stream := client.open(method), message(2)[:-1])
        assert client.trailers(stream)["grpc-status"] == "4"
        client.sync()
        until(lambda: not server.service.ledger.tickets)


def test_a_call_keeps_its_deadline_and_a_cut_message_is_refused(server):
    with RawGrpc(server.grpc) as client:
        assert client.trailers(client.open("ModelInfer", grpc_timeout="1m"))["x-error-code"] == "deadline"
        for method in ("ModelInfer", "ModelStreamInfer"):
            client.send(stream := client.open(method), message(2)[:-1], end=True)
            assert client.trailers(stream)["x-error-code"] == "undecodable"
        for metadata in ({"content_type": "text/plain"}, {"grpc_encoding": "br"}):
            assert client.trailers(client.open("ModelInfer", **metadata))["x-error-code"] == "unsupported_encoding"


def test_a_stream_whose_replies_wait_reads_no_further_and_loses_none(server, modules):
    with RawGrpc(server.grpc) as client:
        client.socket.sendall(frame(SETTINGS, 0, 0, b"\0\4" + bytes(4)))  # No stream has a window at first.
        stream = client.open("ModelStreamInfer")
        client.send(stream, b"".join(message(1, str(number)) for number in range(300)), end=True)
        client.sync()
        assert len(server.service.ledger.tickets) == 64
        client.widen(stream, MIB)
        assert client.trailers(stream)["grpc-status"] == "0"
    replies = [each.infer_response for each in replies_in(client.data[stream])]
    assert [reply.id for reply in replies] == list(map(str, range(300)))
    assert row_error(output_of(replies[-1]), computed(modules["block"], rows(1, 8))) < 1e-5


def test_a_stream_goes_on_after_a_message_that_was_refused_by_its_size(repository):
    with hosted(repository / "block", grpc_port=0, max_body_bytes=1000) as server, RawGrpc(server.grpc) as client:
        client.send(stream := client.open("ModelStreamInfer"), message(50_000, "a") + message(1, "b"), end=True)
        assert client.trailers(stream)["grpc-status"] == "0"
    first, second = replies_in(client.data[stream])
    assert (first.infer_response.id, second.infer_response.id) == ("a", "b")
    assert "--max-body-bytes" in first.error_message and not second.error_message


@given(st.data())
def test_any_split_and_padding_of_a_call_gets_the_same_answer(server, modules, data):
    def cut(whole):
        places = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=3)))
        return [whole[start:stop] for start, stop in zip([0, *places], [*places, len(whole)], strict=True)]

    with RawGrpc(server.grpc) as client:
        padding = data.draw(st.integers(0, 3))
        first, *others = cut(client.block("ModelInfer"))
        wire = frame(HEADERS, 0x28, 1, bytes([padding]) + bytes(5) + first + bytes(padding))
        wire += b"".join(frame(CONTINUATION, 0, 1, piece) for piece in others) + frame(CONTINUATION, 4, 1)
        wire += b"".join(frame(DATA, 8, 1, bytes([padding]) + piece + bytes(padding)) for piece in cut(message(3)))
        for piece in cut(wire + frame(0x77, 0, 0, b"unknown") + frame(DATA, 1, 1)):
            client.socket.sendall(piece)
            server.get("/health/live")  # By its reply, the server has had the chance to read that piece alone.
        assert client.trailers(1)["grpc-status"] == "0"
    reply = service_pb2.ModelInferResponse.FromString(client.data[1][5:])
    assert row_error(output_of(reply), computed(modules["block"], rows(3, 8))) < 1e-5


PAYLOADS = st.sampled_from([b"", bytes(4), bytes(5), bytes(8), b"\xff" * 4, b"\0\4\xff\xff\xff\xff", message(1)])
FRAMES = st.builds(frame, st.integers(0, 10), st.integers(0, 63), st.integers(0, 7), PAYLOADS | st.binary(max_size=12))


@given(st.lists(FRAMES, max_size=6))
def test_no_frames_are_our_fault_or_leave_anything_behind(server, sent):
    with RawGrpc(server.grpc) as client:
        for method in ("ModelInfer", "ModelStreamInfer", WATCH):
            client.open(method)
        client.socket.sendall(b"".join(sent))
        server.get("/health/live")
    until(lambda: not server.connections)
    assert (server.service.ledger.tickets, server.service.ledger.held) == (set(), 0)


@pytest.mark.parametrize(
    ("wire", "code"),
    [
        (frame(HEADERS, 0, 3) + frame(CONTINUATION, 0, 3, bytes(16_000)) * 5, 11),
        (frame(HEADERS, 4, 3, b"\x40\1a\x7f\x81\x1e" + bytes(3968) + b"\xbe" * 1000), 9),
        (frame(DATA, 0, 1, bytes(70_000)), 3),
    ],
    ids=["endless metadata", "metadata that expands", "past the window"],
)
def test_a_connection_that_passes_a_limit_is_told_and_closed(server, wire, code):
    with RawGrpc(server.grpc) as client:
        client.sync()
        client.open("ModelInfer")
        client.socket.sendall(wire)
        with pytest.raises(ConnectionError):
            client.trailers(1)
        assert client.goaway == code


def test_calls_that_are_opened_and_reset_leave_nothing(server):
    with RawGrpc(server.grpc) as client:
        for _ in range(500):
            client.send(stream := client.open("ModelInfer"), message(1))
            client.socket.sendall(frame(RST_STREAM, 0, stream, (8).to_bytes(4)))
        client.sync()
        assert not server.service.ledger.tickets and client.goaway is None


def test_a_caller_that_pings_and_takes_no_answer_is_dropped(server):
    with RawGrpc(server.grpc) as client, pytest.raises(ConnectionError):
        for _ in range(1000):
            client.socket.sendall(frame(PING, 0, 0, bytes(8)) * 4000)


def test_an_idle_connection_is_sent_away_and_a_silent_one_is_dropped(server, monkeypatch):
    with RawGrpc(server.grpc) as idle, RawGrpc(server.grpc) as silent:
        silent.open("ModelStreamInfer")
        silent.sync()
        idle.sync()
        monkeypatch.setattr(f"{GRPC}.connection.IDLE_SECONDS", 0.1)
        monkeypatch.setattr(f"{GRPC}.connection.STALL_SECONDS", 0.1)
        until(lambda: not server.connections)
        idle.read()
        assert idle.goaway == 0
