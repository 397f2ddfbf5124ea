"""The latency histogram, the process's metrics, the port for metrics, the access log and the traces."""

import json
import re
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import RAW, hosted, only_reply, rows, served, until, workers
from tests.transports.ways import infer_request, stub_for

TRANSFORM = "/v1/models/block/transform"
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def samples(server, name):
    families = text_string_to_metric_families(server.get("/metrics").body.decode())
    return [sample for family in families for sample in family.samples if sample.name == name]


def test_latency_runs_from_the_first_byte_of_the_head_to_the_last_of_the_reply(repository):
    body = rows(400_000, 8).tobytes()
    with hosted(repository) as server, server.connect() as connection:
        server.transform("narrow", rows(1, 8))
        connection.sendall(f"POST {TRANSFORM} HTTP/1.1\r\n".encode())
        time.sleep(0.4)
        connection.sendall(
            f"Host: localhost\r\nContent-Type: {RAW}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
        connection.recv(1, socket.MSG_PEEK)
        time.sleep(0.4)
        assert only_reply(connection).status == 200
        until(lambda: len(samples(server, "ffnserve_request_seconds_sum")) == 2)
        seconds = {each.labels["model"]: each.value for each in samples(server, "ffnserve_request_seconds_sum")}
        assert seconds.keys() == {"narrow", "block"} and seconds["block"] > 0.7


def test_each_worker_reports_its_own_cpu_time_and_memory(repository):
    with served(repository / "block", "--workers", 2, "--device", "cpu") as server:
        memory, cpu = (samples(server, f"process_{name}") for name in ("resident_memory_bytes", "cpu_seconds_total"))
        processes = workers(server)
        assert sorted(each.labels["worker"] for each in memory) == ["0", "1"]
        assert sum(each.value for each in memory) == pytest.approx(sum(p.memory_info().rss for p in processes), rel=0.2)
        assert sum(each.value for each in cpu) == pytest.approx(sum(sum(p.cpu_times()[:2]) for p in processes), rel=0.3)


def test_the_metrics_port_asks_for_no_key_and_has_nothing_else(repository):
    with hosted(repository, api_key="secret", metrics_port=0) as server:
        assert server.get("/metrics").status == 401
        assert samples(server.metrics, "ffnserve_model_loaded") and server.metrics.get("/health/ready").status == 200
        for path in ("/v1/models", "/", "/docs", "/v2"):
            server.metrics.get(path).refused(404, "unknown_route", "--port")
        server.metrics.post(TRANSFORM, rows(1, 8).tobytes(), RAW).refused(404, "unknown_route")


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_the_access_log_has_one_line_for_each_request_whatever_the_caller_wrote(repository, log_format):
    flags = "--access-log", "--log-format", log_format, "--api-key", "secret", "--grpc-port", 0
    with served(repository / "block", *flags) as server:
        key = {"Authorization": "Bearer secret"}
        server.post(f"{TRANSFORM}?part=mlp", rows(3, 8).tobytes(), RAW, **key, **{"X-Request-Id": 'a"b'})
        server.get('/v1/models/x%0A"%20status=200', **key)
        server.post(TRANSFORM, b"", RAW)
        with stub_for(re.search(r"gRPC is on ([\d.:]+)", "".join(server.log))[1]) as stub:
            stub.ModelInfer(infer_request("block", rows(2, 8)), metadata=[("authorization", "Bearer secret")])
    lines = [line for line in server.log if "outcome" in line]
    if log_format == "json":
        entries = list(map(json.loads, lines))
    else:
        pairs = [re.findall(r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)', line) for line in lines]
        entries = [{name: json.loads(value) for name, value in line} for line in pairs]
    assert [(each["transport"], each["status"], each["outcome"], each.get("tokens")) for each in entries] == [
        ("http", 200, "ok", 3),
        ("http", 404, "unknown_model", None),
        ("http", 401, "unauthorized", None),
        ("grpc", 200, "ok", 2),
    ]
    first = entries[0]
    assert (first["request_id"], first["target"], first["layer"]) == ('a"b', f"{TRANSFORM}?part=mlp", "0")
    assert {each["peer"] for each in entries} == {"127.0.0.1"} and "secret" not in "".join(server.log)


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            self.server.paths.add(self.path)
            self.server.spans += [span for each in message.resource_spans for span in each.scope_spans[0].spans]
            for each in message.resource_spans:
                self.server.resource |= {pair.key: pair.value.string_value for pair in each.resource.attributes}
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as collector:
        collector.paths, collector.spans, collector.resource = set(), [], {}
        threading.Thread(target=collector.serve_forever, args=(0.02,)).start()
        yield collector
        collector.shutdown()


def test_spans_join_the_callers_trace_unless_the_caller_does_not_sample_it(repository, collector):
    body, endpoint = rows(3, 8).tobytes(), f"http://127.0.0.1:{collector.server_port}"
    with hosted(repository, otlp_endpoint=endpoint, grpc_port=0) as server, stub_for(server.grpc) as stub:
        server.post(TRANSFORM, body, RAW, traceparent=f"00-{TRACE}-{PARENT}-01", tracestate="ours=1")
        server.post(TRANSFORM, body, RAW, traceparent=f"00-{TRACE}-{PARENT}-00")
        server.post(TRANSFORM, body[:-1], RAW, traceparent="nonsense")
        server.get("/health/ready")
        stub.ModelInfer(infer_request("narrow", rows(2, 8)), metadata=[("traceparent", f"00-{TRACE}-{PARENT}-01")])
    assert collector.paths == {"/v1/traces"}
    joined, alone, by_grpc = collector.spans
    assert [(span.trace_id.hex(), span.parent_span_id.hex()) for span in (joined, by_grpc)] == [(TRACE, PARENT)] * 2
    assert (joined.name, by_grpc.name, joined.trace_state) == ("infer block", "infer narrow", "ours=1")
    assert {pair.key: pair.value for pair in joined.attributes}["ffnserve.tokens"].int_value == 3
    assert not alone.parent_span_id and 0 < alone.end_time_unix_nano - alone.start_time_unix_nano < 60e9


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({}, "ffnserve"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=heads"}, "heads"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=heads", "OTEL_SERVICE_NAME": "first"}, "first"),
    ],
)
def test_the_usual_variables_name_the_service(repository, collector, monkeypatch, variables, name):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    with hosted(repository / "block", otlp_endpoint=f"http://127.0.0.1:{collector.server_port}") as server:
        server.transform("block", rows(1, 8))
    assert collector.resource["service.name"] == name


def test_while_they_are_off_nothing_is_logged_or_imported_for_them(repository):
    with served(
        repository / "block", command=(sys.executable, "-X", "importtime", "-m", "ffnserve", "serve", "--port", "0")
    ) as server:
        server.transform("block", rows(1, 8))
    log = "".join(server.log)
    assert "fastapi" in log and not re.search(r"\| +(opentelemetry\.sdk|hpack)\b|INFO request", log)
