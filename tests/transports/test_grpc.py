"""The gRPC port, against Triton's own client and gRPC's own health client."""

import asyncio
import queue
import re
import socket
import threading

import grpc
import ml_dtypes
import psutil
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
import trustme
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from ffnserve_server.errors import RequestError
from ffnserve_server.protocols.grpc.inference import InferRequest
from tests.support import Hold, command, computed, hosted, queued, row_error, rows, served, until, workers
from tests.transports.ways import UNLIMITED, infer_request, output_of, stub_for

INFER = "/inference.GRPCInferenceService/ModelInfer"
Status = health_pb2.HealthCheckResponse


@pytest.fixture(scope="module")
def server(repository):
    with hosted(repository, grpc_port=0) as server, stub_for(server.grpc) as server.stub:
        yield server


@pytest.fixture
def paused(repository, monkeypatch):
    """Its engine is inside a first batch."""
    with hosted(repository / "block", grpc_port=0) as server, stub_for(server.grpc) as server.stub:
        server.hold, server.counts = Hold(monkeypatch), server.service.metrics.requests
        first = server.stub.ModelInfer.future(infer_request("block", rows(1, 8)))
        until(lambda: server.hold.batches)
        yield server
        server.hold.release()
        first.result()


def inputs(x, datatype="FP32"):
    return [triton.InferInput("embeddings", x.shape, datatype).set_data_from_numpy(x)]


def refusal(call, *arguments, **named):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **named)
    return caught.value.code(), dict(caught.value.trailing_metadata()).get("x-error-code"), caught.value.details()


def test_tritons_client_finds_and_describes_the_models(server):
    with triton.InferenceServerClient(server.grpc) as client:
        assert client.is_server_live() and client.is_server_ready() and client.get_server_metadata().name == "ffnserve"
        names = ["block", "amlp/layers/1", "amlp/layers/2", "absent"]
        assert [client.is_model_ready(name) for name in names] == [True, True, False, False]
        described, config = client.get_model_metadata("narrow", "1"), client.get_model_config("narrow", as_json=True)
        assert (described.inputs[0].shape, described.outputs[0].shape) == ([-1, 8], [-1, 3])
        assert config["config"]["output"] == [{"name": "output", "data_type": "TYPE_FP32", "dims": ["-1", "3"]}]
        index = {model.name: model.state for model in client.get_model_repository_index().models}
        assert index == dict.fromkeys(["amlp", "block", "narrow", "own"], "READY")
        for unsupported in (client.get_inference_statistics, client.get_system_shared_memory_status):
            with pytest.raises(InferenceServerException, match=r"UNIMPLEMENTED.*not implemented"):
                unsupported()


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritons_client_infers_on_its_defaults_past_grpcs_usual_four_megabytes(server, modules, compression):
    x = rows(140_000, 8)
    with triton.InferenceServerClient(server.grpc) as client:
        result = client.infer("block", inputs(x), request_id="mine", compression_algorithm=compression)
    assert row_error(result.as_numpy("output"), computed(modules["block"], x)) < 1e-5
    reply, fingerprint = result.get_response(), server.get("/v1/models/block").json()["fingerprint"]
    assert (reply.id, reply.model_name, reply.parameters["fingerprint"].string_param) == ("mine", "block", fingerprint)


@pytest.mark.parametrize(
    ("datatype", "dtype"), [("FP16", "float16"), ("BF16", ml_dtypes.bfloat16), ("FP64", "float64")]
)
def test_each_type_comes_back_as_itself_and_parameters_may_be_numbers(server, datatype, dtype):
    x = rows(2, 5, 8).astype(dtype)
    request = infer_request("amlp", x, lengths="5,3")
    request.inputs[0].datatype, request.parameters["layer"].int64_param = datatype, 1
    reply = server.stub.ModelInfer(request)
    expected = server.transform("amlp", x.astype("float32"), 1, "lengths=5,3").astype(dtype)
    assert (reply.outputs[0].datatype, reply.raw_output_contents) == (datatype, [expected.tobytes()])


@pytest.mark.parametrize(("field", "dtype"), [("fp32_contents", "float32"), ("fp64_contents", "float64")])
def test_typed_contents_give_what_raw_contents_give(server, field, dtype):
    x = rows(300, 8).astype(dtype)
    request = infer_request("block", x)
    expected = server.stub.ModelInfer(request)
    getattr(request.inputs[0].contents, field).extend(x.ravel())
    assert refusal(server.stub.ModelInfer, request)[:2] == (StatusCode.INVALID_ARGUMENT, "wrong_key")
    del request.raw_input_contents[:]
    assert server.stub.ModelInfer(request) == expected
    request.inputs[0].datatype = "FP16"
    assert refusal(server.stub.ModelInfer, request)[1] == "wrong_type"


def test_each_refusal_has_grpcs_own_status_and_the_callers_id(server):
    short = infer_request("block", rows(2, 8))
    short.inputs[0].shape[0] = 3
    for request, status, code in (
        (infer_request("absent", rows(2, 8)), StatusCode.NOT_FOUND, "unknown_model"),
        (infer_request("é" * 5000, rows(2, 8)), StatusCode.NOT_FOUND, "unknown_model"),
        (infer_request("block", rows(2, 7)), StatusCode.INVALID_ARGUMENT, "wrong_width"),
        (infer_request("block", rows(2, 8), fingerprint="old"), StatusCode.FAILED_PRECONDITION, "wrong_fingerprint"),
        (infer_request("block", rows(2, 8), "x" * (1 << 20)), StatusCode.RESOURCE_EXHAUSTED, "too_large"),
        (short, StatusCode.INVALID_ARGUMENT, "wrong_shape"),
        (service_pb2.ModelInferRequest(model_name="block"), StatusCode.INVALID_ARGUMENT, "wrong_key"),
    ):
        assert refusal(server.stub.ModelInfer, request)[:2] == (status, code)
    _, call = server.stub.ModelInfer.with_call(infer_request("block", rows(1, 8)), metadata=[("x-request-id", "a1")])
    assert dict(call.trailing_metadata())["x-request-id"] == "a1"
    with grpc.insecure_channel(server.grpc) as channel:
        assert refusal(channel.unary_unary(INFER), b"\xff" * 40)[1] == "undecodable"
        assert refusal(channel.stream_unary(INFER), iter([]))[1] == "undecodable"


@given(st.data())
def test_a_damaged_message_is_read_as_protobuf_reads_it_or_is_refused(data):
    message = bytearray(infer_request("block/layers/0", rows(1, 2), "id", part="mlp").SerializeToString())
    for _ in range(data.draw(st.integers(1, 3))):
        message[data.draw(st.integers(0, len(message) - 1))] = data.draw(st.integers(0, 255))
    try:
        ours = InferRequest(bytes(message))
    except RequestError as error:
        assert error.code in ("undecodable", "wrong_key")
    else:
        theirs = service_pb2.ModelInferRequest.FromString(bytes(message))
        assert (ours.id, list(map(bytes, ours._raw))) == (theirs.id, theirs.raw_input_contents)


def test_a_stream_answers_in_order_shares_batches_and_goes_on_after_an_error(paused, modules):
    replies, sent = queue.Queue(), [rows(tokens, 8, seed=tokens) for tokens in (2, 3, 4, 5)]
    with triton.InferenceServerClient(paused.grpc) as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        for number, x in enumerate(sent):
            client.async_stream_infer("absent" if number == 1 else "block", inputs(x), request_id=str(number))
        until(lambda: queued(paused) == 4)
        paused.hold.release()
        for number, x in enumerate(sent):
            reply = replies.get(timeout=60)
            if number == 1:
                assert 'no model "absent"' in str(reply)
            else:
                assert reply.get_response().id == str(number)
                assert row_error(reply.as_numpy("output"), computed(modules["block"], x)) < 1e-5
    assert paused.hold.batches[1] == (11,)


def test_tritons_asyncio_client_infers_and_streams(server, modules):
    x = rows(3, 8)

    async def requests():
        for _ in range(200):  # This is more than a stream has in flight.
            yield {"model_name": "block/layers/0", "inputs": inputs(x)}

    async def main():
        async with triton_aio.InferenceServerClient(server.grpc) as client:
            return [
                await client.infer("block", inputs(x)),
                *[each async for each, _ in client.stream_infer(requests())],
            ]

    results = asyncio.run(main())
    assert len(results) == 201
    assert all(row_error(each.as_numpy("output"), computed(modules["block"], x)) < 1e-5 for each in results)


def test_one_channel_may_have_more_calls_open_than_a_connection_takes_at_once(server):
    request = infer_request("block", rows(1, 8))
    calls = [server.stub.ModelInfer.future(request) for _ in range(1500)]
    assert {call.result().model_name for call in calls} == {"block"}


def test_a_stock_client_that_does_not_read_its_stream_is_told_why_it_ended(repository, monkeypatch):
    with hosted(repository / "block", grpc_port=0) as server, stub_for(server.grpc) as stub:
        replies = stub.ModelStreamInfer(iter([infer_request("block", rows(30_000, 8))] * 200))
        until(lambda: len(server.service.ledger.tickets) == 64)
        monkeypatch.setattr("ffnserve_server.transports.grpc.rpc.STALL_SECONDS", 0.3)
        until(lambda: server.service.ledger.held == 0)
        assert refusal(list, replies)[:2] == (StatusCode.DEADLINE_EXCEEDED, "deadline")


def test_a_caller_that_cancels_or_passes_its_own_deadline_costs_no_batch(paused):
    request = infer_request("block", rows(5, 8))
    for start in (paused.stub.ModelInfer.future, lambda one: paused.stub.ModelStreamInfer(iter([one]))):
        call = start(request)
        until(lambda: queued(paused) == 2)
        call.cancel()
        until(lambda: queued(paused) == 1)
    assert paused.counts["block", "disconnected"] == 2
    assert refusal(paused.stub.ModelInfer, request, timeout=0.3)[0] == StatusCode.DEADLINE_EXCEEDED
    until(lambda: queued(paused) == 1)
    paused.hold.release()
    paused.stub.ModelInfer(infer_request("block", rows(2, 8)))
    assert paused.hold.batches == [(1,), (2,)]


def test_calls_whose_messages_never_come_hold_up_nobody_and_count_as_gone_when_they_leave(repository):
    never = threading.Event()
    with hosted(repository / "block", grpc_port=0) as server, grpc.insecure_channel(server.grpc) as channel:
        calls = [channel.stream_unary(INFER).future(iter(never.wait, True)) for _ in range(40)]
        until(lambda: len(server.service.ledger.tickets) == 40)
        with stub_for(server.grpc) as stub:
            assert stub.ModelInfer(infer_request("block", rows(1, 8))).model_name == "block"
        for call in calls:
            call.cancel()
        never.set()
        until(lambda: not server.service.ledger.tickets)
        assert server.service.metrics.requests == {("block", "ok"): 1, ("", "disconnected"): 40}


def test_the_health_service_follows_loading_and_draining_and_asks_for_no_key(repository):
    may_load = threading.Event()
    with (
        hosted(ready=False, resolve=lambda _: may_load.wait() and [repository], grpc_port=0, api_key="k") as server,
        grpc.insecure_channel(server.grpc) as channel,
        stub_for(server.grpc) as stub,
    ):
        health, whole = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        assert health.Check(whole, wait_for_ready=True).status == Status.NOT_SERVING
        request, key = infer_request("block", rows(1, 8)), [("authorization", "Bearer k")]
        assert refusal(stub.ModelInfer, request, metadata=key)[:2] == (StatusCode.UNAVAILABLE, "loading")
        watching = health.Watch(whole)
        assert next(watching).status == Status.NOT_SERVING
        may_load.set()
        assert next(watching).status == Status.SERVING and stub.ServerReady(service_pb2.ServerReadyRequest()).ready
        assert refusal(health.Check, health_pb2.HealthCheckRequest(service="other"))[0] == StatusCode.NOT_FOUND
        assert refusal(stub.RepositoryIndex, service_pb2.RepositoryIndexRequest())[0] == StatusCode.UNAUTHENTICATED

        # A stream that is idle must not keep the server from stopping.
        outbox = queue.Queue()
        replies = stub.ModelStreamInfer(iter(outbox.get, None), metadata=key)
        outbox.put(request)
        assert output_of(next(replies).infer_response).shape == (1, 8)
        server.worker.stopping = True
        assert [each.status for each in watching] == [Status.NOT_SERVING]
        assert refusal(next, replies)[:2] == (StatusCode.UNAVAILABLE, "draining")
        outbox.put(None)


def test_the_certificate_is_for_grpc_too(repository, tmp_path, caplog):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with hosted(repository / "block", grpc_port=0, ssl_certfile=tmp_path / "both.pem") as server:
        with triton.InferenceServerClient(
            server.grpc, ssl=True, root_certificates=tmp_path / "authority.pem"
        ) as client:
            assert client.infer("block", inputs(rows(200_000, 8))).as_numpy("output").shape == (200_000, 8)
        assert not caplog.records
        with stub_for(server.grpc) as plain:
            assert refusal(plain.ServerLive, service_pb2.ServerLiveRequest())[0] == StatusCode.UNAVAILABLE


def test_workers_share_the_port_but_another_server_cannot(repository):
    with served(repository / "block", "--grpc-port", 0, "--workers", 2, "--device", "cpu") as server:
        address, port = re.search(r"gRPC is on (\S+:(\d+))", "".join(server.log)).groups()
        assert "--grpc-port" in command("serve", repository, "--port", 0, "--grpc-port", port).stderr

        def takers():
            with stub_for(address) as stub:
                stub.ModelInfer(infer_request("block", rows(1, 8)))
                return {
                    worker.pid
                    for worker in workers(server)
                    for each in worker.net_connections()
                    if each.laddr.port == int(port) and each.status == psutil.CONN_ESTABLISHED
                }

        seen = set()
        until(lambda: seen.update(takers()) or len(seen) == 2)
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert not [line for line in server.log if "INFO" not in line]
    with socket.create_server(("127.0.0.1", int(port))):
        pass


def test_a_small_compressed_message_cannot_take_more_memory_than_the_limit(repository):
    with served(repository / "block", "--grpc-port", 0, "--max-body-bytes", 1 << 20, "--device", "cpu") as server:
        address, before = re.search(r"gRPC is on (\S+)", "".join(server.log))[1], server.memory()
        with grpc.insecure_channel(address, UNLIMITED, grpc.Compression.Gzip) as channel:
            assert refusal(channel.unary_unary(INFER), bytes(300 << 20))[0] == StatusCode.RESOURCE_EXHAUSTED
        with open(f"/proc/{server.process.pid}/status") as status:  # noqa: PTH123
            peak = int(re.search(r"VmHWM:\s+(\d+)", status.read())[1]) << 10
        assert peak < before + (100 << 20)
