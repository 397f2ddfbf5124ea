import json

import ml_dtypes
import numpy as np
import pytest

from tests.support import JSON, NPY, RAW, computed, npy, row_error, rows

PATH = "/v1/models/narrow/transform"
ROW = [1, 2, 3, 4, 5, 6, 7, 8]


def listing(*last):
    return b'{"embeddings": [[1,2,3,4,5,6,7,8], [1,2,3,4,5,6,7,%s]]}' % b",".join(last)


@pytest.mark.parametrize("shape", [(8,), (1, 8), (5, 8), (2, 3, 8), (40_000, 8)])
def test_every_encoding_gives_the_same_answer_in_the_same_shape(server, modules, shape):
    x = rows(*shape)
    y = server.transform("block", x)
    assert y.dtype == np.float32
    assert row_error(y, computed(modules["block"], x)) < 1e-5
    as_json = server.post("/v1/models/block/transform", {"embeddings": x.tolist()})
    assert np.array_equal(np.array(as_json.json()["embeddings"], "float32"), y)
    raw = server.post("/v1/models/block/layers/0/transform", x.tobytes(), RAW)
    assert raw.body == y.tobytes()
    assert (as_json.headers["content-type"], raw.headers["content-type"]) == (JSON, RAW)


def test_a_list_of_sequences_keeps_its_lengths(server, modules):
    sequences = [rows(length, 8, seed=length) for length in (0, 3, 1, 0, 6)]
    reply = server.post(PATH, {"embeddings": [x.tolist() for x in sequences]}).json()["embeddings"]
    assert list(map(len, reply)) == [0, 3, 1, 0, 6]
    flat = [row for sequence in reply for row in sequence]
    assert row_error(flat, computed(modules["narrow"], np.concatenate(sequences))) < 1e-5


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("sent", "returned"), [("<i8", "f4"), (">i2", "f4"), ("u1", "f4"), ("<f8", "f8"), (">f8", "f8"), (">f4", "f4")]
)
def test_npy_files_work_as_numpy_saves_them(server, sent, returned, order):
    x = np.arange(48).reshape(2, 3, 8)
    y = server.transform("narrow", np.array(x, sent, order=order))
    assert y.dtype == returned
    assert np.array_equal(y, server.transform("narrow", x.astype("float32")))


@pytest.mark.parametrize("dtype", [np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)])
def test_half_types_come_back_rounded_once(server, dtype):
    x = rows(5, 8).astype(dtype)
    reply = server.post(f"{PATH}?dtype={dtype}", x.tobytes(), RAW)
    assert reply.body == server.transform("narrow", x.astype("float32")).astype(dtype).tobytes()


def test_zero_tokens_give_zero_tokens(server):
    for empty in ([], [[]], [[], []]):
        assert server.post(PATH, {"embeddings": empty}).json() == {"embeddings": empty}
    assert server.post(PATH, b"", RAW)[::2] == (200, b"")
    for axes in ((0,), (0, 4), (4, 0), (10**10, 0)):
        assert server.transform("narrow", np.zeros((*axes, 8), "float32")).shape == (*axes, 3)


def test_padding_is_ignored_and_comes_back_as_zeros(server, modules):
    x = rows(2, 4, 8)
    x[0, 1:] = np.nan
    y = server.transform("narrow", x, query="lengths=1,4")
    assert not y[0, 1:].any()
    assert row_error(y[[0, 1, 1], [0, 0, 3]], computed(modules["narrow"], x[[0, 1, 1], [0, 0, 3]])) < 1e-5


def test_json_works_as_editors_and_clients_write_it(server):
    expected = server.post(PATH, {"embeddings": [ROW]}).body
    pretty = json.dumps({"embeddings": [ROW]}, indent="\t").replace("\n", "\r\n")
    assert server.post(PATH, pretty.encode("utf-8-sig"), "Application/JSON; charset=utf-8").body == expected
    assert server.post(PATH, iter([pretty[:9].encode(), pretty[9:].encode()])).body == expected


@pytest.mark.parametrize(
    ("body", "media_type", "status", "code", "phrase"),
    [
        ({"embeddings": [[1, 2]]}, JSON, 422, "wrong_width", 'width 2; model "narrow" takes 8'),
        ({"embeddings": ROW * 2}, JSON, 422, "wrong_width", "width 16"),
        ({"embeddings": [ROW, ROW[1:], [0, *ROW]]}, JSON, 422, "wrong_width", "uneven: row 1 has width 7"),
        ({"embeddings": [[ROW], [ROW[1:]]]}, JSON, 422, "wrong_width", "uneven"),
        ({"embeddings": [ROW, 1]}, JSON, 422, "wrong_shape", "unevenly"),
        ({"embeddings": [[ROW], ROW]}, JSON, 422, "wrong_shape", "unevenly"),
        ({"embeddings": [*ROW[1:], [1]]}, JSON, 422, "wrong_shape", "unevenly"),
        ({"embeddings": [[[ROW]]]}, JSON, 422, "wrong_shape", "too deep"),
        ({"embeddings": "hello"}, JSON, 422, "wrong_type", "is a string"),
        ({"embeddings": ROW, "layer": 3}, JSON, 422, "wrong_key", '"layer"'),
        ({"inputs": ROW}, JSON, 422, "wrong_key", '"inputs"'),
        (b"[1, 2]", JSON, 422, "wrong_key", "an object"),
        (listing(b"[8]"), JSON, 422, "wrong_shape", "unevenly"),
        (listing(b"NaN"), JSON, 422, "non_finite_input", "NaN"),
        (listing(b"-Infinity"), JSON, 422, "non_finite_input", "-Infinity"),
        (listing(b"1e999"), JSON, 422, "non_finite_input", "1e999"),
        (listing(b"1e39"), JSON, 422, "non_finite_input", "token 1 has 1e+39 at index 7, which is too large"),
        (listing(b"1" + b"0" * 40), JSON, 422, "wrong_type", "too large"),
        (listing(b"null"), JSON, 422, "wrong_type", "embeddings[1][7] is null"),
        (listing(b'"8"'), JSON, 422, "wrong_type", "embeddings[1][7] is a string"),
        (listing(b"true"), JSON, 422, "wrong_type", "true or false"),
        (listing(b"8")[:-9], JSON, 400, "undecodable", "cut off"),
        (listing(b"8").decode().encode("utf-16"), JSON, 400, "undecodable", "UTF-8"),
        (b"", JSON, 400, "undecodable", "not valid JSON"),
        (b'{"embeddings":' + b"[" * 100_000 + b"]" * 100_000 + b"}", JSON, 400, "undecodable", "deep"),
        (npy(rows(2, 9)), NPY, 422, "wrong_width", "width 9"),
        (npy(rows(1, 1, 1, 8)), NPY, 422, "wrong_shape", "rank 4"),
        (npy(np.float32(1)), NPY, 422, "wrong_shape", "rank 0"),
        (npy(np.array(["a"] * 8)), NPY, 422, "wrong_type", "floats or integers"),
        (npy(np.array([None] * 8)), NPY, 422, "wrong_type", "object"),
        (npy(np.full(8, 1e39)), NPY, 422, "non_finite_input", "too large for float32"),
        (npy(rows(2, 8))[:-4], NPY, 400, "undecodable", "cut off"),
        (npy(rows(2, 8))[:40], NPY, 400, "undecodable", "cut off"),
        (npy(rows(2, 8)).replace(b"(2, 8), }       ", b"(99999999, 8), }"), NPY, 400, "undecodable", "promises"),
        (rows(2, 8).tobytes(), NPY, 400, "undecodable", "not a .npy file"),
        (rows(2, 8).tobytes()[:-4], RAW, 422, "wrong_width", "cut off"),
        (np.full(8, np.inf, "float32").tobytes(), RAW, 422, "non_finite_input", "inf"),
        (b"{}", "application/x-www-form-urlencoded", 415, "unsupported_encoding", JSON),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_its_cause_and_harms_nothing(server, body, media_type, status, code, phrase):
    server.post(PATH, body, media_type).refused(status, code, phrase)
    assert server.post(PATH, {"embeddings": ROW}).status == 200


def test_overflow_is_an_error_in_every_encoding(server, modules):
    x = np.full((1, 8), 3.4e38, "float32")
    for body, media_type in ((x.tobytes(), RAW), (npy(x), NPY), ({"embeddings": x.tolist()}, JSON)):
        server.post(PATH, body, media_type).refused(422, "non_finite_result")
    half = (np.sign(rows(64, 8)) * 65_000).astype("float16")
    assert abs(computed(modules["narrow"], half.astype("float32"))).max() > 66_000
    server.post(PATH, npy(half), NPY).refused(422, "non_finite_result", "float16")
