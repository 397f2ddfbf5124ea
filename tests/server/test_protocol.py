"""The Open Inference Protocol, judged by Triton's own clients."""

import asyncio
from contextlib import closing

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support import computed, hosted, row_error, rows

PATH = "/v2/models/narrow/infer"


@pytest.fixture
def client(server):
    with closing(triton.InferenceServerClient(f"127.0.0.1:{server.port}")) as client:
        yield client


def given(x, binary=True, datatype=None, name="embeddings"):
    tensor = triton.InferInput(name, x.shape, datatype or np_to_triton_dtype(x.dtype))
    return [tensor.set_data_from_numpy(x, binary)]


def request(**changes):
    return {"inputs": [{"name": "embeddings", "datatype": "FP32", "shape": [1, 8], "data": [1] * 8} | changes]}


def test_the_server_and_its_models_describe_themselves(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("block") and client.is_model_ready("block", "1")
    assert not client.is_model_ready("nope") and not client.is_model_ready("block", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("narrow")["outputs"] == [{"name": "output", "datatype": "FP32", "shape": [-1, 3]}]
    assert client.get_model_config("amlp", "1")["input"][0]["dims"] == [-1, -1, 8]
    assert {"name": "block", "version": "1", "state": "READY"} in client.get_model_repository_index()


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize(("name", "shape"), [("block", (5, 8)), ("block", (70_000, 8)), ("amlp", (2, 7, 8))])
def test_default_settings_and_compression_work(client, modules, name, shape, compression):
    options = {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
    result = client.infer(name, given(rows(*shape)), request_id="mine", **options)
    assert result.get_response()["id"] == "mine"
    assert row_error(result.as_numpy("output"), computed(modules[name], rows(*shape))) < 1e-5


def test_the_aio_client_works(server, modules):
    async def run():
        async with triton_aio.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
            assert await client.is_model_ready("amlp")
            calls = [client.infer("amlp", given(rows(3, 8)), request_compression_algorithm=c) for c in (None, "gzip")]
            return await asyncio.gather(*calls)

    for result in asyncio.run(run()):
        assert row_error(result.as_numpy("output"), computed(modules["amlp"], rows(3, 8))) < 1e-5


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_each_type_in_each_form_gives_what_v1_does(server, client, dtype, binary_in, binary_out):
    x, outputs = rows(2, 3, 8).astype(dtype), [triton.InferRequestedOutput("output", binary_out)]
    y = client.infer("block", given(x, binary_in), "1", outputs, parameters={"layer": 0, "part": "mlp"})
    assert y.as_numpy("output").dtype == dtype
    assert np.array_equal(y.as_numpy("output"), server.transform("block", x, query="part=mlp"))


def test_bf16_nested_data_and_a_bare_tensor_work(server, client):
    import ml_dtypes

    x = np.arange(16, dtype="float32").reshape(2, 8)
    y = server.transform("narrow", x)
    half = client.infer("narrow", given(x.astype(ml_dtypes.bfloat16), datatype="BF16")).as_numpy("output")
    assert np.array_equal(half, y.astype(ml_dtypes.bfloat16))
    nested = server.post(PATH, request(shape=[2, 8], data=x.tolist()) | {"model_name": "narrow", "outputs": None})
    assert np.array_equal(np.float32(nested.json()["outputs"][0]["data"]), y.ravel())
    assert server.post(PATH, x.tobytes(), **{"Inference-Header-Content-Length": 0}).body.endswith(y.tobytes())


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda client: client.infer("block", given(rows(1, 9))), "width 9"),
        (lambda client: client.infer("block", given(rows(1, 8), name="x")), "'embeddings'"),
        (lambda client: client.infer("block", given(np.ones((1, 8), "int32"))), "'FP32'"),
        (lambda client: client.infer("block", given(rows(1, 8)), timeout=1), "deadline"),
        (lambda client: client.infer("block", given(rows(1, 8)), sequence_id=3), "not implemented"),
        (lambda client: client.infer("block", [given(rows(1, 8))[0].set_shared_memory("a", 32)]), "not implemented"),
        (lambda client: client.load_model("block"), "not implemented"),
    ],
)
def test_a_refusal_reaches_the_client_as_its_message(client, call, phrase):
    with pytest.raises(InferenceServerException, match=phrase):
        call(client)


def test_data_must_fit_its_shape(server):
    server.post(PATH, request(shape=[2, 8])).refused(422, "wrong_shape", "16 numbers")
    server.post(PATH, request(shape=[2**31 - 1, 2**31 - 1, 0], data=[])).refused(422, "wrong_shape")
    server.post(PATH, request(parameters={"binary_data_size": 32})).refused(400, "undecodable", "0 came")
    server.post(PATH, b"{}", **{"Inference-Header-Content-Length": 9}).refused(400, "undecodable", "9 bytes")


def test_an_early_refusal_is_heard_by_a_client_that_is_still_writing(repository):
    with (
        hosted(repository / "block", max_body_bytes=1000) as server,
        closing(triton.InferenceServerClient(f"127.0.0.1:{server.port}")) as client,
    ):
        with pytest.raises(InferenceServerException, match="--max-body-bytes"):
            client.infer("block", given(rows(1_000_000, 8)))
        for path, status in ((PATH.replace("narrow", "block"), 413), ("/nowhere", 404)):
            assert server.post(path, bytes(30_000_000), Connection="close").status == status


@pytest.mark.parametrize(
    ("shape", "data"),
    [
        ([2, 8], np.ones((8, 2)).tolist()),
        ([2, 8], [[1] * 7, [1] * 9]),
        ([2, 8], [1] * 8 + [[1] * 8]),
        ([2, 8], [[[1] * 8], [[1] * 8]]),
        ([2, 3, 8], np.ones((3, 2, 8)).tolist()),
    ],
    ids=["transposed", "ragged", "mixed", "deeper", "sequences"],
)
def test_nested_data_must_be_nested_as_its_shape_says(server, shape, data):
    server.post(PATH, request(shape=shape, data=data)).refused(422, "wrong_shape", "nested")


def test_a_timeout_is_in_microseconds_however_it_is_written(server):
    for short in (1, 1.0, "1", "1e0"):
        server.post(PATH, request() | {"parameters": {"timeout": short}}).refused(504, "deadline")
    for ample in (0, "0", "60000000"):
        assert server.post(PATH, request() | {"parameters": {"timeout": ample}}).status == 200
    for wrong in (True, -1, "soon", "nan", [1]):
        server.post(PATH, request() | {"parameters": {"timeout": wrong}}).refused(422, "bad_option", "microseconds")


def test_the_server_is_described_with_or_without_a_last_slash(server):
    assert server.get("/v2/").json() == server.get("/v2").json()


def test_the_index_lists_only_ready_models_if_asked(repository, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/manifest.json").write_text("{")
    with hosted(repository / "block", tmp_path) as server:
        for body, names in ((b"", 2), (b'{"ready": false}', 2), (b'{"ready": true}', 1)):
            listed = server.request("POST", "/v2/repository/index", body).json()
            assert [model["name"] for model in listed] == ["broken", "block"][-names:]
