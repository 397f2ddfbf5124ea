"""No input, on any route, is our fault: none gets a 500, and none leaves a traceback in the log."""

import logging
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import JSON, NPY, RAW, every_form, head, npy, read_reply, rows

PATH, V2 = "/v1/models/block/transform", "/v2/models/block/infer"


@pytest.fixture(autouse=True)
def _nothing_is_logged(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno > logging.INFO] == []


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
    st.sampled_from(["shape", "data", "parameters", "layer", "lengths", "part", "edit", "outputs", "id", "timeout"]),
    JSON_VALUES,
)
def test_no_json_value_anywhere_is_our_fault(server, key, value):
    tensor = {"name": "embeddings", "datatype": "FP32", "shape": [1, 8], "data": [1] * 8, key: value}
    assert server.post(V2, {"inputs": [tensor], "parameters": {key: value}, key: value}).status != 500
    assert server.post(PATH, {"embeddings": value}).status < 500
    assert server.post("/v2/repository/index", {"ready": value}).status < 500


def test_deep_nesting_is_refused_in_every_place(server):
    for depth in (900, 1_000_000):
        deep = b"[" * depth + b"]" * depth
        for template in (b'{"inputs":[{"shape":%s}]}', b'{"inputs":[{}],"parameters":{"layer":%s}}'):
            assert server.post(V2, template % deep).status in (400, 413, 422)
        assert server.post(PATH, b'{"embeddings":%s}' % deep).status in (400, 422)
        assert server.post("/v2/repository/index", b'{"ready":%s}' % deep).status == 400
    deep = b"[" * 1015 + b"]" * 1015  # The parser allows this, and Python's recursion does not.
    tensor = b'{"name":"embeddings","datatype":"FP32","shape":[8],"data":[1,1,1,1,1,1,1,1]}'
    for key in (b"layer", b"edit", b"timeout", b"part"):
        assert server.post(V2, b'{"inputs":[%s],"parameters":{"%s":%s}}' % (tensor, key, deep)).status in (
            404,
            413,
            422,
        )


NUMBERS = st.sampled_from(["0", "1", "2", "7", "31", "32", "-1", "1e9", "2147483647", "9" * 5000, "3e38", "nan", ""])
WORDS = st.sampled_from(["mlp", "float16", "bfloat16", "%ff", "%00", "%ed%a0%80"]) | st.text(max_size=3).map(quote)
LISTS = st.lists(NUMBERS | st.tuples(NUMBERS, NUMBERS).map(":".join), max_size=4).map(",".join)
QUERIES = st.dictionaries(
    st.sampled_from(["part", "dtype", "lengths", "edit", "top_k", "neurons", "fingerprint", "timeout", "%ff"]),
    NUMBERS | LISTS | WORDS,
    max_size=2,
)
ROUTES = st.sampled_from(
    [
        *(f"/v1/models/{{}}/layers/{{}}{end}" for end in ("", "/transform", "/neurons", "/neurons/{}", "/spatial")),
        *(f"/v2/models/{{}}/versions/{{}}{end}" for end in ("", "/infer", "/ready", "/config")),
        *("/v1/models/{}/transform", "/v2/models/{}/infer", "/{}", "http://{}/v2", "*", "/docs", "/metrics"),
    ]
)
SHAPES = st.lists(st.sampled_from([0, 1, 2, 13]), max_size=2)
TYPES = st.sampled_from(["f2", "f4", ">f8", "i1", "u8", "?", "c8"])
HEADERS = st.dictionaries(
    st.sampled_from(["Content-Encoding", "Inference-Header-Content-Length", "X-Request-ID", "Expect", "Upgrade"]),
    NUMBERS | st.sampled_from(["gzip", "é"]),
    max_size=1,
)


@settings(max_examples=600)
@given(
    st.sampled_from(["POST", "POST", "POST", "GET", "HEAD", "OPTIONS", "CONNECT"]),
    ROUTES,
    st.tuples(st.sampled_from(["block", "block", "narrow", "amlp", "own", "%ff"]), st.just("0") | WORDS, NUMBERS),
    QUERIES,
    st.tuples(SHAPES, TYPES, st.sampled_from([NPY, NPY, RAW, JSON])),
    HEADERS,
)
def test_no_request_to_any_route_is_our_fault(server, method, route, names, query, tensor, headers):
    shape, dtype, media_type = tensor
    x = np.abs(rows(*shape, 8)).astype(dtype)
    body = npy(x) if media_type == NPY else x.tobytes()
    path = f"{route.format(*names)}?{'&'.join(map('='.join, query.items()))}"
    with server.connect() as connection, connection.makefile("rb") as stream:
        headers |= {"Content-Type": media_type, "Content-Length": len(body)}
        connection.sendall(head(path, headers, method) + body)
        assert read_reply(stream, has_body=method != "HEAD").status != 500


@pytest.mark.parametrize("index", [-1, -32, -(10**30), 32, 10**30])
def test_a_neuron_outside_the_layer_is_not_found(server, index):
    server.get(f"/v1/models/block/layers/0/neurons/{index}").refused(404, "unknown_neuron", "0 to 31")


def test_schemathesis_finds_no_fault_on_any_route(server, tmp_path):
    """Real names let its requests reach the code behind each route, and its coverage phase tries every boundary."""
    names = '[parameters]\n"path.model" = "block"\n"path.layer" = "0"\n"path.version" = "1"\n"query.timeout" = 60\n'
    # Left alone, it prefers positive numbers in a path.
    edges = '"path.index" = {dictionary = "edges"}\n[dictionaries.edges]\nvalues = [-1, 0, 31, 32, 4294967296]\n'
    (tmp_path / "schemathesis.toml").write_text(names + edges)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--checks", checks, "--max-examples", "10", "--seed", "0", "--phases", "examples,coverage,fuzzing"]
    tool = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", *options]
    done = subprocess.run(tool, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert f"Tested: {sum(map(len, server.get('/openapi.json').json()['paths'].values()))}" in done.stdout
