import json
import os
import shutil
import subprocess

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

from ffnserve import Client, ModelChangedError
from ffnserve.files.job import Job, transform_file
from tests.files.samples import X
from tests.support import FFNSERVE, command, computed, hosted, row_error, rows, until

WRITERS = {
    "npy": lambda path: np.save(path, np.asfortranarray(X.astype(">f4"))),
    "safetensors": lambda path: save_file({"embeddings": torch.tensor(X)}, path),
    "npz": lambda path: np.savez_compressed(path, ids=np.arange(50), words=np.array(["a"] * 8), embeddings=X),
    "pt": lambda path: torch.save(
        {"ids": torch.arange(50), "embeddings": torch.tensor(X, requires_grad=True), "n": 50}, path
    ),
    "csv": lambda path: pd.DataFrame({"id": range(50), "embeddings": X.tolist()}).to_csv(path),
    "json": lambda path: pd.DataFrame({"embeddings": list(X)}).to_json(path, orient="records", double_precision=15),
    "feather": lambda path: pl.DataFrame({"id": range(50), "embeddings": X}).write_ipc(path),
    "jsonl": lambda path: pl.DataFrame({"id": range(50), "embeddings": X.tolist()}).write_ndjson(path),
    "parquet": lambda path: pd.DataFrame({"id": range(50), "embeddings": list(X)}).to_parquet(path),
}
READERS = {
    "npy": np.load,
    "safetensors": lambda path: load_file(path)["embeddings"].numpy(),
    "jsonl": lambda path: np.stack(pd.read_json(path, lines=True, precise_float=True)["embeddings"]),
    "parquet": lambda path: np.stack(pd.read_parquet(path)["embeddings"]),
}


@pytest.mark.parametrize("source", WRITERS)
@pytest.mark.parametrize("out", READERS)
def test_every_format_to_every_format(run, expected, source, out):
    WRITERS[source](f"in.{source}")
    assert row_error(READERS[out](run(f"in.{source}", f"out.{out}")), expected) < 1e-5


@pytest.mark.parametrize("source", WRITERS)
def test_a_file_that_is_cut_off_or_is_something_else_is_refused(run, tmp_path, source):
    WRITERS[source](path := tmp_path / f"in.{source}")
    for content in (path.read_bytes()[:-70], b"\xffjunk"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"in.{source}: "):
            run(path, "out.parquet")
        assert list(tmp_path.iterdir()) == [path]


def test_a_pt_file_may_hold_a_list_of_sequences_but_no_code(run, tmp_path, modules):
    sequences = [torch.tensor(rows(length, 8)) for length in (2, 12, 1)]
    torch.save(sequences, "in.pt", _use_new_zipfile_serialization=False)
    results = pq.read_table(run("in.pt", "out.parquet", "amlp"))["embeddings"].to_pylist()
    for x, y in zip(sequences, results, strict=True):
        assert row_error(y, computed(modules["amlp"], x.numpy())) < 1e-5

    class Program:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"v": sequences[0], "other": Program()}, "code.pt")
    np.savez("code.npz", v=np.array([Program()]))
    for name, phrase in (("code.pt", "weights_only"), ("code.npz", "not objects")):
        with pytest.raises(ValueError, match=phrase):
            run(name, "out.npy")
    assert not (tmp_path / "ran").exists()


def test_a_named_pipe_gives_all_its_rows(run, tmp_path, pool, expected):
    os.mkfifo("in.jsonl")
    pool.submit((tmp_path / "in.jsonl").write_text, "\n".join(json.dumps({"v": x}) for x in X.tolist()))
    assert row_error(np.stack(pd.read_parquet(run("in.jsonl", "out.parquet"))["v"]), expected) < 1e-5


def test_two_arrays_of_the_models_width_are_both_named(run, expected):
    np.savez("in.npz", a=X + 1, b=np.asfortranarray(X))
    with pytest.raises(ValueError, match=r"--column.*'a' of width 8, 'b' of width 8"):
        run("in.npz", "out.npy")
    assert row_error(np.load(run("in.npz", "out.npy", column="b")), expected) < 1e-5


@pytest.mark.parametrize("source", WRITERS)
@pytest.mark.parametrize("out", ["jsonl", "parquet"])
def test_out_column_keeps_the_vectors_beside_the_results(run, expected, source, out):
    WRITERS[source](f"in.{source}")
    path = run(f"in.{source}", f"out.{out}", out_column="new")
    frame = pd.read_parquet(path) if out == "parquet" else pd.read_json(path, lines=True, precise_float=True)
    kept = [json.loads(cell) if source == "csv" else cell for cell in frame.iloc[:, -2]]
    assert np.allclose(kept, X, rtol=0, atol=1e-14) and row_error(np.stack(frame["new"]), expected) < 1e-5
    with pytest.raises(ValueError, match="a column 'new' already"):
        run(path, f"again.{out}", out_column="new")
    with pytest.raises(ValueError, match="--out-column needs a table"):
        run(path, "out.npy", out_column="other")


@pytest.mark.parametrize(
    ("model", "shape"), [("block", (8,)), ("block", (0, 8)), ("amlp", (11, 8)), ("amlp", (9, 7, 8))]
)
def test_an_array_keeps_its_shape_and_type(run, modules, model, shape):
    np.save("in.npy", rows(*shape).astype("float64"))
    y = np.load(run("in.npy", "out.npy", model))
    assert y.dtype == np.float64
    np.testing.assert_allclose(y, computed(modules[model], rows(*shape)), atol=1e-5)
    save_file({"x": torch.tensor(rows(*shape)).bfloat16(), "other": torch.ones(1)}, "in.safetensors")
    half = load_file(run("in.safetensors", "out.safetensors", model, "x"))["x"]
    assert (half.shape, half.dtype) == (shape, torch.bfloat16)


def test_pandas_and_polars_get_their_other_columns_back(run, expected):
    frame = pd.DataFrame({"v": list(X), "when": pd.date_range("2020", periods=50, tz="UTC"), "tags": [["a"]] * 50})
    frame = frame.assign(kind=pd.Categorical(["a", "b"] * 25)).set_index(pd.Index(range(99, 49, -1), name="key"))
    frame.to_parquet("pandas.parquet", row_group_size=7)
    pd.testing.assert_frame_equal(
        pd.read_parquet(run("pandas.parquet", "a.parquet")).drop(columns="v"), frame.drop(columns="v")
    )
    pl.DataFrame({"v": X, "name": ["é"] * 50}).write_parquet("polars.parquet")
    result = pl.read_parquet(run("polars.parquet", "b.parquet"))
    assert result.schema == {"v": pl.Array(pl.Float32, 3), "name": pl.String}
    assert row_error(result["v"].to_numpy(), expected) < 1e-5


def test_a_partitioned_folder_of_spark_vectors(run, tmp_path, modules):
    """Laid out by hand as Spark does it: part files, a marker, checksums, and its struct for vectors."""
    fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
    vectors = [{"type": 1, "values": [1] * 8}, {"type": 0, "size": 8, "indices": [2], "values": [5]}]
    for day, vector in enumerate(vectors):
        (folder := tmp_path / f"spark/day={day}").mkdir(parents=True)
        pq.write_table(pa.table({"features": pa.array([vector], pa.struct(fields))}), folder / "part-0.snappy.parquet")
        (folder / ".part-0.snappy.parquet.crc").write_bytes(b"crc")
    (tmp_path / "spark/_SUCCESS").touch()
    result = pq.read_table(run("spark", "out.parquet")).to_pylist()
    assert [row["day"] for row in result] == [0, 1]
    x = np.float32([[1] * 8, [0, 0, 5, 0, 0, 0, 0, 0]])
    assert row_error([row["features"]["values"] for row in result], computed(modules["narrow"], x)) < 1e-5


def test_json_lines_from_windows_keep_every_other_value_and_ragged_sequences(run, tmp_path, modules):
    records = [
        {"id": 10**30 + n, "text": "naïve \u2028\ud83d", "v": rows(n, 8).tolist(), "x": None} for n in (2, 12, 1)
    ]
    (tmp_path / "in.jsonl").write_text("\r\n\r\n".join(map(json.dumps, records)), "utf-8-sig")
    results = list(map(json.loads, run("in.jsonl", "out.jsonl", "amlp").read_bytes().splitlines()))
    for record, result in zip(records, results, strict=True):
        assert result | {"v": 0} == record | {"v": 0}
        assert row_error(result["v"], computed(modules["amlp"], np.float32(record["v"]))) < 1e-5
    pl.DataFrame({"v": [record["v"] for record in records]}).write_parquet("in.parquet")
    assert np.allclose(
        pl.read_parquet(run("in.parquet", "out.parquet", "amlp"))["v"].to_list()[1], results[1]["v"], atol=1e-5
    )
    with pytest.raises(ValueError, match="differ in length"):
        run("in.jsonl", "out.npy", "amlp")


@pytest.mark.parametrize(
    ("bad", "phrase"), [(None, "is null"), ([1.0] * 7, "has width 7"), ([None] + [1.0] * 7, ".*a null")]
)
@pytest.mark.parametrize(("suffix", "name"), [("parquet", r"row 41 \(counting from 0\)"), ("jsonl", "line 42")])
def test_a_bad_row_is_named_and_the_old_output_stays(run, tmp_path, bad, phrase, suffix, name):
    frame = pl.DataFrame({"v": [bad if number == 41 else row for number, row in enumerate(X.tolist())]})
    (frame.write_parquet if suffix == "parquet" else frame.write_ndjson)(f"in.{suffix}")
    (tmp_path / f"out.{suffix}").write_text("old")
    with pytest.raises(ValueError, match=f"{name} {phrase}"):
        run(f"in.{suffix}", f"out.{suffix}")
    assert (tmp_path / f"out.{suffix}").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2


def test_the_command_reports_progress_and_mistakes(server, tmp_path):
    def stderr(*arguments):
        return command("transform", "narrow", *arguments, "--url", server.url).stderr

    np.save("good.npy", X)
    np.save("nan.npy", np.where(np.arange(50)[:, None] == 33, np.nan, X))
    np.save("objects.npy", np.array([{}]))
    (tmp_path / "wide.jsonl").write_text('{"v": [1]}', "utf-16")
    for suffix in READERS:
        (tmp_path / f"junk.{suffix}").write_text("junk")
    assert "50/50" in stderr("good.npy", "--out", "new/out.npy")
    mistakes = {"nan.npy": "row 33", "objects.npy": "objects", "wide.jsonl": "UTF-8", "absent.npy": "absent.npy"}
    for name, phrase in (mistakes | {f"junk.{suffix}": f"junk.{suffix}" for suffix in READERS}).items():
        printed = stderr(name, "--out", "out.npy")
        assert phrase in printed.splitlines()[-1]
        assert "Traceback" not in printed
    assert "must end in" in stderr("good.npy", "--out", "out.csv")
    assert not (tmp_path / "out.npy").exists()


def test_a_finished_job_removes_what_a_killed_one_left(held, run, tmp_path, expected):
    np.save("in.npy", X)
    with subprocess.Popen([FFNSERVE, "transform", "narrow", "in.npy", "--out", "[y].npy", "--url", held.url]) as job:
        until(lambda: held.hold.batches)
        job.kill()
    held.hold.release()
    run("in.npy", "y.npy")
    assert (
        len(list(tmp_path.glob(".*.partial"))) == 1
    )  # It belongs to another output, whose job might still be running.
    assert row_error(np.load(run("in.npy", "[y].npy")), expected) < 1e-5
    assert {path.name for path in tmp_path.iterdir()} == {"in.npy", "y.npy", "[y].npy"}


def test_a_job_stops_if_the_model_is_replaced(repository, tmp_path):
    np.save("in.npy", X)
    with hosted(shutil.copytree(repository / "block", tmp_path / "m")) as server:
        info = (client := Client(server.url)).describe("m")
        shutil.copytree(repository / "own", tmp_path / "m", dirs_exist_ok=True)
        server.service.repository.refresh()
        with pytest.raises(ModelChangedError):
            transform_file(client, info, Job(tmp_path / "in.npy", tmp_path / "out.npy"))
    assert not (tmp_path / "out.npy").exists()
