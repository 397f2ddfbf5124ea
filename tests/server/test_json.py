"""JSON is read and written in pieces. The standard library's parser is the judge of where they may be cut."""

import json
from contextlib import suppress

import numpy as np
import orjson
import pytest
import simdjson
from hypothesis import given, settings
from hypothesis import strategies as st

from ffnserve_server.protocols import json_reading, json_writing
from tests.support import NPY, RAW, computed, every_form, npy, row_error, rows

PATH = "/v1/models/narrow/transform"


@pytest.mark.parametrize("form", [2, 4], ids=["v1", "v2"])
def test_probes_and_small_requests_are_answered_while_large_json_is_read_and_written(
    server, modules, pool, monkeypatch, form
):
    """Both libraries hold the GIL throughout a call, so each call must be short, with answers in between."""
    x, read, written = rows(100_000, 8), [], []
    path, body, _, _ = every_form(x)[form]

    class Parser(simdjson.Parser):
        def parse(self, text):
            read.append(len(text))
            return super().parse(text)

    def dumps(value, option=None, dumps=orjson.dumps):
        text = dumps(value, option=option)
        written.append(len(text))
        return text

    monkeypatch.setattr(simdjson, "Parser", Parser)
    monkeypatch.setattr(orjson, "dumps", dumps)
    large, seen = pool.submit(server.post, path, body), []
    while not large.done():
        before = len(read), len(written)
        assert server.get("/health/live").status == server.post(PATH, bytes(32), RAW).status == 200
        seen.append((before, (len(read), len(written))))
    assert max(read + written) < 500_000
    assert any(before[0] > 0 and after[0] < len(read) for before, after in seen)
    reply = large.result().json()
    y = reply["embeddings"] if form == 2 else np.reshape(reply["outputs"][0]["data"], x.shape)
    assert row_error(y, computed(modules["block"], x)) < 1e-5


ROW = st.just([1.5, -2, 3e-5, 4, 5, 6, 7, 8])
RIGHT = ROW | st.lists(ROW, max_size=4) | st.lists(st.lists(ROW, max_size=3), max_size=4)
DAMAGE = st.sampled_from(["", "", ",", "[", "]", "[]", ",[]", "1,", " ", "null,", '"a",', "{}", "}", "NaN,"])


@settings(max_examples=400)
@given(RIGHT, st.sampled_from([None, 1]), st.floats(0, 1), st.integers(0, 2), DAMAGE, st.integers(1, 40))
def test_the_size_of_the_pieces_changes_no_answer(server, embeddings, indent, where, cut, damage, piece_bytes):
    text = json.dumps({"embeddings": embeddings}, indent=indent)
    place = 14 + round(where * (len(text) - 14))
    for body in (text, text[:place] + damage + text[place + cut :]):
        whole = server.post(PATH, body.encode())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(json_reading, "PIECE_BYTES", piece_bytes)
            patch.setattr(json_writing, "NUMBERS_IN_A_STEP", piece_bytes // 4 + 1)
            in_pieces = server.post(PATH, body.encode())
        expected = None
        with suppress(ValueError, KeyError, TypeError):
            expected = _with_results_for_rows(json.loads(body, parse_constant=int)["embeddings"])
        if expected is None:
            assert {whole.status, in_pieces.status} <= {400, 422}
        else:
            assert whole.body == in_pieces.body
            assert _with_results_for_rows(whole.json()["embeddings"], width=3) == expected


def _with_results_for_rows(value, width=8):
    """The layout, with a mark for each row. It is None unless the rows are all at one depth and all of this width."""

    def marked(item, depth):
        if not isinstance(item, list):
            raise TypeError
        if depth > 1:
            return [marked(child, depth - 1) for child in item]
        if len(item) != width or not all(type(number) in (int, float) and abs(number) < 1e30 for number in item):
            raise TypeError
        return "row"

    for rank in (1, 2, 3):
        with suppress(TypeError):
            return marked(value, rank)


@pytest.mark.parametrize(
    ("bad", "code", "phrase"),
    [
        (None, "wrong_type", "embeddings[9000] is null"),
        ([1, 2, "3", 4, 5, 6, 7, 8], "wrong_type", "embeddings[9000][2] is a string"),
        ([1] * 7 + [{"a": 1}], "wrong_type", "embeddings[9000][7] is an object"),
        ([1] * 7 + [float("nan")], "non_finite_input", "NaN"),
        ([1] * 7, "wrong_width", "row 9000 has width 7"),
        (1, "wrong_shape", "unevenly"),
    ],
)
def test_a_fault_far_into_a_large_body_is_named_by_its_place(server, bad, code, phrase):
    embeddings = rows(10_000, 8).tolist()
    embeddings[9000] = bad
    server.post(PATH, {"embeddings": embeddings}).refused(422, code, phrase)


def test_only_the_tensor_may_be_large(server):
    many = rows(40_000, 8).tolist()
    server.post(PATH, {"vectors": many}).refused(422, "wrong_key", '"embeddings"')
    server.post(PATH, {"embeddings": many[:1], "more": many}).refused(413, "too_large", "around the numbers")


def test_the_tensor_is_found_by_its_keys_and_not_by_look_alikes(server):
    tensor = {"name": "embeddings", "parameters": {"data": [0]}, "datatype": "FP32", "shape": [8], "data": [1] * 8}
    request = {"id": '\\" "inputs": [{"data": [', "other": [{"data": ["x"]}], "inputs": [tensor]}
    escaped = json.dumps(request).replace('"inputs"', '"\\u0069nputs"').encode()
    reply = server.post("/v2/models/narrow/infer", escaped).json()
    assert reply["id"] == request["id"]
    assert reply["outputs"][0]["data"] == server.post(PATH, {"embeddings": [1] * 8}).json()["embeddings"]


def test_large_readings_keep_their_layout(server):
    x = rows(3, 5000, 8)
    whole = server.post("/v1/models/block/layers/0/neurons?lengths=5000,0,17", npy(x), NPY).json()
    short = server.post("/v1/models/block/layers/0/neurons", npy(x[2, :17]), NPY).json()
    assert np.shape(whole["values"]) == (3, 5000, 10)
    assert whole["indices"][2][:17] == short["indices"]
    assert not np.any(whole["values"][1])
