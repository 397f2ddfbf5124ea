import re

import pytest

from ffnserve_export.exporter import export_checkpoint
from ffnserve_models.readers.sources.files import Files
from ffnserve_server.protocols.status import STATUSES
from tests.judges import small_model
from tests.support import NPY, RAW, ROOT, hosted, npy, rows


def test_models_describe_themselves(server):
    listed = {model["name"]: model for model in server.get("/v1/models").json()["models"]}
    model = server.get("/v1/models/narrow").json()
    assert model == listed["narrow"]
    assert (model["kind"], model["precision"], model["device"]) == ("position_wise", "fp32", "cpu")
    widths = {"d_in": 8, "d_out": 3, "d_hidden": 16, "experts": None, "top_k": None, "d_ff": None}
    assert model["layers"] == [
        {"name": "0", **widths, "parts": ["block", "mlp"], "storage": "fp32", "weight_digests": None}
    ]
    reply = server.post(f"/v1/models/narrow/transform?fingerprint={model['fingerprint']}", rows(8).tobytes(), RAW)
    assert reply.headers["X-Model-Fingerprint"] == model["fingerprint"]
    assert re.fullmatch(r"queue;dur=[\d.]+, compute;dur=[\d.]+", reply.headers["Server-Timing"])


@pytest.mark.parametrize(
    ("path", "status", "code", "phrase"),
    [
        ("nope/transform", 404, "unknown_model", '"nope"; the models are amlp, block'),
        ("%2e%2e/transform", 404, "unknown_model", '".."'),
        ("a%0d%0ab/transform", 404, "unknown_model", r'"a\r\nb"'),
        ("block/layers/7/transform", 404, "unknown_layer", 'no layer "7"; its layers are 0'),
        ("block/transfrom", 404, "unknown_route", "/docs"),
        ("block", 405, "wrong_method", "GET"),
        ("block/transform?prat=mlp", 422, "bad_option", 'no option "prat"; the options are part'),
        ("block/transform?part=attention", 422, "bad_option", "'block', 'mlp', 'up' or 'down'"),
        ("block/transform?part=mlp&part=block", 422, "bad_option", "2 times"),
        ("block/transform?dtype=float16", 422, "bad_option", "only for"),
        ("block/transform?lengths=1,-1", 422, "bad_option", "lengths"),
        ("block/transform?lengths=1,5", 422, "wrong_length", "add up to 6"),
        ("block/transform?timeout=nan", 422, "bad_option", "timeout"),
        ("block/transform?timeout=1e-9", 504, "deadline", "timeout"),
        ("block/transform?fingerprint=old", 409, "wrong_fingerprint", '"old"'),
    ],
)
def test_a_wrong_address_or_option_is_named(server, path, status, code, phrase):
    server.post(f"/v1/models/{path}", npy(rows(2, 8)), NPY).refused(status, code, phrase)


def test_get_routes_refuse_what_they_do_not_know(server):
    server.get("/v1/models?verbose=1").refused(422, "bad_option", "verbose")


@pytest.mark.parametrize(
    ("path", "allowed"),
    [
        ("/v1/models/block/transform", "POST"),
        ("/v1/models/block/layers/0/neurons", "POST"),
        ("/v2/models/block/infer", "POST"),
        ("/v2/repository/index", "POST"),
        ("/v1/models", "GET"),
    ],
)
def test_a_wrong_method_is_told_the_right_one(server, path, allowed):
    (reply := server.request("PUT", path)).refused(405, "wrong_method", allowed)
    assert reply.headers["Allow"] == allowed


@pytest.mark.parametrize("headers", [{}, {"Content-Type": "application/x-www-form-urlencoded"}], ids=["none", "curl's"])
def test_a_body_of_no_stated_type_is_told_the_header_to_add(server, headers):
    reply = server.request("POST", "/v1/models/block/transform", b'{"embeddings": []}', headers)
    reply.refused(415, "unsupported_encoding", "-H 'Content-Type: application/json'")


@pytest.fixture
def with_a_mixture(repository):
    with hosted(repository, ROOT / "tests/export/format_2/mixture") as server:
        yield server


def test_the_examples_in_openapi_run(with_a_mixture):
    server = with_a_mixture
    assert server.get("/docs").status == 200
    paths = server.get("/openapi.json").json()["paths"]
    assert "/v1/models/{model}/layers/{layer}/transform" in paths
    for template, methods in paths.items():
        for method, entry in methods.items():
            path = template.format(**{p["name"]: p["example"] for p in entry["parameters"] if p["in"] == "path"})
            if method == "post" and "requestBody" in entry:
                reply = server.post(path, entry["requestBody"]["content"]["application/json"]["example"])
            else:
                reply = server.request(method.upper(), path)
            assert reply.status == 200, (path, reply.body)


def test_several_layers_need_one_to_be_named(tmp_path):
    small_model("gpt2", num_hidden_layers=5).save_pretrained(tmp_path / "source")
    export_checkpoint(Files(str(tmp_path / "source")), tmp_path / "m")
    with hosted(tmp_path / "m", layers="1,3-4") as server:
        server.post("/v1/models/m/transform", b"", RAW).refused(422, "layer_required", "1,3-4")
        server.post("/v1/models/m/layers/2/transform", b"", RAW).refused(404, "unknown_layer", "1,3-4")


def test_every_error_code_is_documented():
    table = re.findall(r"^\| (\d{3}) \| `(\w+)` \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert {code: int(status) for status, code in table} == STATUSES
