"""Tables come back whole, as the libraries that wrote them judge it."""

import json
import shutil
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import dask.dataframe as dd
import datasets
import deltalake
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.files.samples import X, close, lines
from tests.support import command, computed, row_error, rows

SPARK = Path(__file__).parent / "from_spark"
SPARK_NOTE = b"org.apache.spark.sql.parquet.row.metadata"


def write_parts(folder, *tables):
    Path(folder).mkdir()
    for number, columns in enumerate(tables):
        pq.write_table(pa.table({"v": [X[number]], **columns}), f"{folder}/{number}.parquet")


def test_sparks_timestamps_keep_their_values_in_a_type_that_spark_reads(run):
    """Spark itself wrote this folder, in test_spark.py, and reads the output there."""
    table = pq.read_table(run(SPARK, "out.parquet", column="v"))
    times = [datetime(9999, 12, 31, tzinfo=UTC), datetime(2020, 1, 2, 3, 4, 5, 678901, UTC)]
    assert table["at"].type == pa.timestamp("us", "UTC") and table["at"].to_pylist() == times
    assert [row[0]["since"] for row in table["history"].to_pylist()] == times
    noted = {field["name"]: field["type"] for field in json.loads(table.schema.metadata[SPARK_NOTE])["fields"]}
    assert list(noted) == table.schema.names and noted["shop"] == "string" and noted["features"]["type"] == "udt"
    assert lines(run(SPARK, "out.jsonl", column="v"))[0]["at"] == "9999-12-31T00:00:00.000000Z"


def test_int96_with_nanoseconds_keeps_them_or_is_refused_by_name(run):
    fine, far = pa.array([1_600_000_000_123_456_789], pa.timestamp("ns")), pa.array([datetime(9999, 1, 1)])
    pq.write_table(pa.table({"v": [X[0]], "fine": fine}), "in.parquet", flavor="spark")
    assert pq.read_table(run("in.parquet", "out.parquet"))["fine"].chunk(0) == fine
    pq.write_table(pa.table({"v": [X[0]], "fine": fine, "far": far}), "in.parquet", flavor="spark")
    with pytest.raises(ValueError, match=r"'fine' has nanoseconds.*'far'"):
        run("in.parquet", "out.parquet")
    assert np.load(run("in.parquet", "out.npy")).shape == (1, 3)


@pytest.mark.parametrize("kind", ["parquet", "json", "csv"])
def test_dasks_twelve_parts_are_read_in_its_order(run, expected, kind):
    frame = dd.from_pandas(pd.DataFrame(X, columns=[f"e{n}" for n in range(8)]).assign(id=range(50)), npartitions=12)
    frame.to_parquet("in") if kind == "parquet" else getattr(frame, f"to_{kind}")(f"in/part.*.{kind}")
    result = pd.read_parquet(run("in", "out.parquet"))
    assert list(result["id"]) == list(range(50)) and row_error(result[["e0", "e1", "e2"]], expected) < 1e-5


def test_a_delta_table_is_refused_by_name_and_so_is_one_of_its_partitions(run):
    table = pa.table({"id": range(50), "half": [0, 1] * 25, "v": X.tolist()})
    deltalake.write_deltalake("lake/table", table, partition_by=["half"])
    deltalake.DeltaTable("lake/table").delete("id < 4")
    for folder in ("lake/table", "lake/table/half=0", "lake"):
        with pytest.raises(ValueError, match="table of Delta"):
            run(folder, "out.parquet")


@pytest.mark.parametrize(
    ("marker", "phrase"),
    [
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "did not commit 0.parquet"),
        ("more.jsonl", "several formats"),
    ],
)
def test_a_folder_whose_files_may_not_be_its_rows_is_refused(run, marker, phrase):
    write_parts("in", {})
    Path("in", marker).parent.mkdir(exist_ok=True)
    Path("in", marker).touch()
    with pytest.raises(ValueError, match=phrase):
        run("in", "out.parquet")


def test_columns_fields_and_types_that_only_later_parts_have_are_kept(run):
    write_parts(
        "in",
        {"n": pa.array([1], pa.int8()), "note": [None], "s": [{"a": 1}], "tags": [[]], "kind": ["x"]},
        {
            "n": [1 << 40],
            "note": ["b"],
            "s": [{"b": "c"}],
            "tags": [["t"]],
            "kind": pa.array(["y"]).dictionary_encode(),
        },
        {"late": [2.5]},
    )
    shutil.move("in/2.parquet", "in/2")  # Hive gives its parts no suffix.
    Path("in/README.md").touch()
    nothing = dict.fromkeys(["n", "note", "s", "tags", "kind", "late"])
    for found in (pq.read_table(run("in", "out.parquet")).to_pylist(), lines(run("in", "out.jsonl"))):
        assert [{key: row[key] for key in nothing} for row in found] == [
            nothing | {"n": 1, "s": {"a": 1, "b": None}, "tags": [], "kind": "x"},
            nothing | {"n": 1 << 40, "note": "b", "s": {"a": None, "b": "c"}, "tags": ["t"], "kind": "y"},
            nothing | {"late": 2.5},
        ]


@pytest.mark.parametrize(
    "values", [(1, "a"), ((1 << 53) + 1, 0.5), (Decimal("0.1"), 0.5), ("a", b"a"), ([Decimal(1)], [0.5])]
)
def test_parts_whose_types_cannot_be_joined_without_loss_name_the_column(run, values):
    write_parts("in", *({"odd": [value]} for value in values))
    with pytest.raises(ValueError, match="column 'odd'"):
        run("in", "out.parquet")
    assert np.load(run("in", "out.npy")).shape == (2, 3)


@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_partition_keys_keep_their_text(run, writer):
    keys = {"code": ["007", "042", "5"], "day": [2, 10, 9], "place": ["a/b c", None, "é=1"]}
    if writer == "pandas":
        pd.DataFrame({"v": list(X[:3]), **keys}).to_parquet("in", partition_cols=list(keys))
    else:
        pl.DataFrame({"v": X[:3], **keys}).write_parquet("in", partition_by=list(keys))
    for frame in (pl.read_parquet(run("in", "out.parquet")), pl.read_ndjson(run("in", "out.jsonl"))):
        assert frame.sort("code").select(list(keys)).to_dict(as_series=False) == keys
    assert sorted(pd.read_parquet("out.parquet")["code"]) == keys["code"]


@pytest.mark.parametrize("out_column", [None, "new"])
@pytest.mark.parametrize("saved_as", ["in.parquet", "in"])
@pytest.mark.parametrize(
    ("feature", "result"),
    [
        (datasets.Array2D((5, 8), "float32"), datasets.Array2D((5, 3), "float32")),
        (datasets.Array2D((None, 8), "int16"), datasets.Array2D((None, 3), "float32")),
        (
            datasets.List(datasets.List(datasets.Value("float64"), 8)),
            datasets.List(datasets.List(datasets.Value("float64"), 3)),
        ),
    ],
)
def test_datasets_loads_its_arrays_in_their_new_shape(run, server, modules, feature, result, saved_as, out_column):
    x, label = rows(6, 5, 8).round(), datasets.ClassLabel(names=["no", "yes"])
    saved = datasets.Dataset.from_dict({"v": x.tolist(), "y": [0, 1] * 3}, datasets.Features(v=feature, y=label))
    saved.save_to_disk("in") if saved_as == "in" else saved.to_parquet(saved_as)
    run(saved_as, "out.parquet", out_column=out_column)
    if saved_as != "in" and not out_column and isinstance(feature, datasets.Array2D):
        # The command has not imported datasets, so Arrow does not know its types there.
        assert command("transform", "narrow", saved_as, "--out", "out.parquet", "--url", server.url).returncode == 0
    loaded = datasets.Dataset.from_parquet("out.parquet", cache_dir="cache")
    assert loaded.features == {"v": feature, "y": label} | {out_column or "v": result}
    assert row_error(loaded[:][out_column or "v"], computed(modules["narrow"], x)) < 1e-5


@pytest.mark.parametrize("shape", [(8,), (5, 8)])
def test_arrows_tensors_stay_tensors(run, modules, shape):
    x = rows(30, *shape)
    pq.write_table(pa.table({"t": pa.FixedShapeTensorArray.from_numpy_ndarray(x)}), "in.parquet")
    y = pq.read_table(run("in.parquet", "out.parquet"))["t"].combine_chunks().to_numpy_ndarray()
    assert row_error(y, computed(modules["narrow"], x)) < 1e-5
    assert close([row["t"] for row in lines(run("in.parquet", "out.jsonl"))], y)


def test_a_tensor_whose_axes_are_stored_in_another_order_is_read_in_its_own(run, modules):
    x = rows(4, 8, 8)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(x.transpose(0, 2, 1))
    assert tensors.type.permutation == [1, 0]
    pq.write_table(pa.table({"t": tensors}), "in.parquet")
    y = pq.read_table(run("in.parquet", "out.parquet"))["t"].combine_chunks().to_numpy_ndarray()
    assert row_error(y, computed(modules["narrow"], tensors.to_numpy_ndarray())) < 1e-5


@pytest.mark.parametrize("name", [lambda n: n, "dim_{:02}".format, lambda n: f"V{n + 5}"])
def test_a_column_for_each_dimension_gives_columns_that_are_numbered_alike(run, expected, name):
    frame = pd.DataFrame(X, columns=list(map(name, range(8))), index=pd.Index(range(100, 0, -2), name="key"))
    frame[sorted(frame.columns, key=str)].to_parquet("in.parquet")
    result = pd.read_parquet(run("in.parquet", "out.parquet"))
    assert list(result.columns) == list(map(name, range(3))) and result.index.equals(frame.index)
    assert row_error(result, expected) < 1e-5
    assert close(pd.read_parquet(run("in.parquet", "both.parquet", out_column="new"))["new"], expected)


def test_pandas_reads_a_column_that_it_had_noted_as_arrows_own_type(run, expected):
    column = pd.Series(X.tolist(), dtype=pd.ArrowDtype(pa.list_(pa.float32(), 8)))
    pd.DataFrame({"v": column, "n": pd.array([None, 1] * 25, "Int8")}).to_parquet("in.parquet.gzip", compression="gzip")
    result = pd.read_parquet(run("in.parquet.gzip", "out.parquet"))
    assert close(result["v"], expected) and result["n"].dtype == "Int8"


def test_what_json_has_no_type_for_becomes_text_that_loses_nothing(run):
    columns = {
        "at": (pa.array([1], pa.timestamp("ns", "Asia/Tokyo")), "1970-01-01T00:00:00.000000001Z"),
        "wall": (pa.array([datetime(1, 1, 1)], pa.timestamp("ms")), "0001-01-01T00:00:00.000"),
        "day": (pa.array([-1], pa.date32()), "1969-12-31"),
        "clock": (pa.array([1], pa.time64("ns")), "00:00:00.000000001"),
        "took": (pa.array([-1500], pa.duration("ms")), "-PT1.500S"),
        "price": (pa.array([Decimal("1E-20")], pa.decimal128(38, 20)), "0.00000000000000000001"),
        "blob": (pa.array([b"\xff\0"]), "/wA="),
        "uuid": (pa.array([bytes(16)], pa.uuid()), "00000000-0000-0000-0000-000000000000"),
        "names": (pa.array([[("a", b"a")]], pa.map_(pa.string(), pa.binary())), {"a": "YQ=="}),
        "pairs": (pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8())), [[1, 2]]),
    }
    pq.write_table(pa.table({"v": [X[0]]} | {name: array for name, (array, _) in columns.items()}), "in.parquet")
    (row,) = lines(run("in.parquet", "out.jsonl", column="v"))
    assert row | {"v": 0} == {"v": 0} | {name: text for name, (_, text) in columns.items()}


@pytest.mark.parametrize("value", [np.inf, [1.0, np.nan], {"a": -np.inf}, pd.Period("2020-01")])
def test_what_json_cannot_keep_stops_the_job_with_the_columns_name(run, value):
    table = pa.table({"odd": pa.array(pd.Series([value])) if isinstance(value, pd.Period) else [value], "v": [X[0]]})
    pq.write_table(table, "in.parquet")
    with pytest.raises(ValueError, match="column 'odd' cannot be kept in JSON"):
        run("in.parquet", "out.jsonl")


def test_a_table_with_no_rows_keeps_its_columns(run):
    pl.DataFrame({"v": X, "id": range(50)}).clear().write_parquet("in.parquet")
    assert pl.read_parquet(run("in.parquet", "out.parquet")).schema == {"v": pl.Array(pl.Float32, 3), "id": pl.Int64}
    Path("in.jsonl").touch()
    Path("in.csv").write_text("id,v\n")
    for source in ("in.parquet", "in.jsonl", "in.csv"):
        assert np.load(run(source, "out.npy")).shape == (0, 3) and not lines(run(source, "out.jsonl"))
        assert not len(pq.read_table(run(source, "out.parquet")))
