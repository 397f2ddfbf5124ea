"""Models that give one row for each sequence, in every encoding, transport and kind of input."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from ffnserve import Client, InvalidRequestError
from ffnserve.client.transports import CallOptions
from ffnserve.files.job import Job, transform_file
from tests.classifiers import CLASSES, LONGEST, WIDTH
from tests.support import NPY, RAW, Hold, computed, hosted, npy, queued, row_error, rows, until
from tests.transports.ways import WAYS, ByGrpc, opened

PATH, LENGTHS = "/v1/models/topic/transform", [5, LONGEST, 1]
SEQUENCES = [rows(length, WIDTH, seed=length) for length in LENGTHS]
PADDED = np.stack([np.pad(x, ((0, 14 - len(x)), (0, 0)), constant_values=np.nan) for x in SEQUENCES])


@pytest.fixture(scope="module")
def site(classifiers):
    with hosted(classifiers[0], max_batch_tokens=LONGEST) as server:
        yield server


@pytest.fixture
def client(site):
    with Client(site.url) as client:
        yield client


@pytest.fixture(scope="module")
def expected(classifiers):
    return np.stack([computed(classifiers[1]["topic"].alone, x) for x in SEQUENCES])


def test_every_encoding_drops_the_axis_of_the_tokens(site, expected):
    listed = [x.tolist() for x in SEQUENCES]
    tensor = {"name": "embeddings", "datatype": "FP32", "shape": [2, 5, WIDTH], "data": [listed[0]] * 2}
    (output,) = site.post("/v2/models/topic/infer", {"inputs": [tensor]}).json()["outputs"]
    raw = site.post(f"{PATH}?lengths=5,12,1", np.concatenate(SEQUENCES).tobytes(), RAW).body
    for actual, right in [
        (site.post(PATH, {"embeddings": listed}).json()["embeddings"], expected),
        (site.post(PATH, {"embeddings": listed[0]}).json()["embeddings"], expected[0]),
        (site.post(PATH, {"embeddings": listed[2][0]}).json()["embeddings"], expected[2]),
        (site.transform("topic", PADDED, query="lengths=5,12,1"), expected),
        (site.transform("topic", np.concatenate(SEQUENCES).astype("f8"), query="lengths=5,12,1"), expected),
        (np.frombuffer(raw, "f4").reshape(3, CLASSES), expected),
        (np.reshape(output["data"], output["shape"]), expected[[0, 0]]),
    ]:
        assert row_error(actual, right) < 1e-5
    assert site.post(PATH, {"embeddings": []}).json() == {"embeddings": []}
    assert site.get("/v2/models/topic").json()["outputs"][0]["shape"] == [-1, CLASSES]


def test_an_empty_or_short_sequence_is_refused(site, client):
    x = SEQUENCES[0]
    site.post(f"{PATH}?lengths=5,0", npy(x), NPY).refused(422, "wrong_length", "sequence 1 has 0", "at least 1")
    site.post(PATH, {"embeddings": [x.tolist(), []]}).refused(422, "wrong_length")
    site.post(PATH, npy(rows(2, 0, WIDTH)), NPY).refused(422, "wrong_length", "empty")
    site.post("/v1/models/conv/transform", npy(x[:2]), NPY).refused(422, "wrong_length", "at least 3")
    for given, lengths in [([x, x[:0]], None), (x, [5, 0]), (PADDED, [5, 0, 1])]:
        with pytest.raises(InvalidRequestError, match="sequence 1 is empty"):
            client.transform("topic", given, lengths=lengths)


@pytest.mark.parametrize("name", WAYS)
def test_every_transport(name, classifiers, expected):
    x, lengths, y = np.concatenate(SEQUENCES * 200), LENGTHS * 200, np.empty((600, CLASSES), "f4")
    with opened(name, classifiers[0] / "topic") as way:
        if isinstance(way, ByGrpc):
            y = way.send("topic", x, lengths=lengths)
        else:
            way.transport.transform(CallOptions("topic", None, "block", (), way.fingerprint("topic")), x, lengths, y)
    assert row_error(y, np.tile(expected, (200, 1))) < 1e-5


def test_the_client_gives_the_kind_that_it_was_given(client, expected):
    listed = [x.tolist() for x in SEQUENCES]
    from_tensor = client.transform("topic", torch.tensor(PADDED), lengths=torch.tensor(LENGTHS))
    assert isinstance(from_tensor, torch.Tensor)
    for actual in [
        from_tensor,
        client.transform("topic", listed),
        client.transform("topic", list(PADDED), lengths=LENGTHS),
        client.transform("topic", np.concatenate(SEQUENCES), lengths=LENGTHS),
        [client.transform("topic", list(x)) for x in SEQUENCES],
        client.transform("topic", SEQUENCES * 400)[-3:],  # These take two requests.
    ]:
        assert row_error(actual, expected) < 1e-5
    for column in (pa.array([*listed, None]), pl.Series([*listed, None]), pd.Series([*SEQUENCES, None])):
        result = client.transform("topic", column)
        *vectors, null = result.to_pylist() if isinstance(result, pa.Array) else result.to_list()
        assert (type(result), null) == (type(column), None)
        assert row_error(vectors, expected) < 1e-5


def test_lengths_leave_zeros_in_a_model_that_does_not_pool(server, modules):
    padded = np.stack([rows(7, 8), np.full((7, 8), np.nan, "f4")])
    with Client(server.url) as client:
        y = client.transform("amlp", padded, lengths=[4, 0])
        assert row_error(y[0, :4], computed(modules["amlp"], padded[0, :4])) < 1e-5
        assert not y[0, 4:].any() and not y[1].any()
        for x, lengths in [(padded, [4]), (padded, [8, 1]), (padded, [1.5, 1]), (padded, [-1, 1]), (padded[0], [3])]:
            with pytest.raises(InvalidRequestError, match="lengths"):
                client.transform("amlp", x, lengths=lengths)


def test_file_jobs_write_a_vector_for_each_sequence(client, expected, tmp_path):
    def run(source, out):
        transform_file(client, client.describe("topic"), Job(tmp_path / source, tmp_path / out))
        return tmp_path / out

    records = [{"id": number, "v": x.tolist()} for number, x in enumerate(SEQUENCES)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "in.parquet")
    np.save(tmp_path / "in.npy", SEQUENCES[0])
    for source in ("in.jsonl", "in.parquet"):
        assert row_error(np.load(run(source, "out.npy")), expected) < 1e-5
        assert row_error(pq.read_table(run(source, "out.parquet"))["v"].to_pylist(), expected) < 1e-5
        assert (
            row_error(
                [json.loads(line)["v"] for line in run(source, "out.jsonl").read_text().split("\n")[:3]], expected
            )
            < 1e-5
        )
    assert row_error(np.load(run("in.npy", "out.npy")), expected[0]) < 1e-5


@pytest.mark.parametrize(("name", "batches"), [("topic", [(3, 6)]), ("conv", [(2, 5), (1, 6)])])
def test_lengths_share_a_batch_unless_padding_could_reach_an_answer(classifiers, monkeypatch, pool, name, batches):
    with hosted(classifiers[0] / name) as server:
        server.hold = Hold(monkeypatch)
        for count, length in enumerate((3, 5, 6, 5), 1):
            last = pool.submit(server.transform, name, x := rows(length, WIDTH, seed=count))
            until(lambda count=count: queued(server) == count and server.hold.batches)
        server.hold.release()
        assert row_error(last.result(), computed(classifiers[1][name].alone, x)) < 1e-5
        until(lambda: not queued(server))
        assert server.hold.batches[1:] == batches
