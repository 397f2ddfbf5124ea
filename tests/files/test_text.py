"""JSON and delimited text, as people and their programs save them."""

import base64
import csv
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from ffnserve.files.readers import json as json_reading
from tests.files.samples import X, close, lines, write, write_lines
from tests.support import computed, row_error

NAMES = [f"e{number}" for number in range(8)]
FRAME = pd.DataFrame(X, columns=NAMES)
OTHERS = {"id": list(range(50)), "text": ['a, "b";\tc\r\nd é', " 007", "=1+1", "", "1,5"] * 10}


def spreadsheet(path, before="", after="", delimiter=",", decimal="."):
    text = FRAME.assign(**OTHERS, empty="").rename(columns={"empty": ""})
    Path(path).write_text(
        before + text.to_csv(None, sep=delimiter, decimal=decimal, index=False, lineterminator="\r\n") + after,
        "utf-8-sig",
        newline="",
    )


BARE = {
    "numpy": lambda path: np.savetxt(path, X),
    "numpy with commas and a header": lambda path: np.savetxt(path, X, delimiter=",", header=",".join(NAMES)),
    "numpy with comments": lambda path: np.savetxt(path, X, "%12.8f", header="My vectors\nfrom last week"),
    "numpy with a header and spaces": lambda path: np.savetxt(path, X, header=" ".join("abcdefgh")),
    "numpy with a comma and a space": lambda path: np.savetxt(path, X, delimiter=", "),
    "pandas": lambda path: pd.DataFrame(X).to_csv(path),
    "pandas with no index": lambda path: pd.DataFrame(X).to_csv(path, index=False),
    "pandas with no header": lambda path: FRAME.to_csv(path, sep="\t", index=False, header=False),
    "pandas with all quoted": lambda path: FRAME.to_csv(path, quoting=csv.QUOTE_ALL),
    "polars": lambda path: pl.DataFrame(X).write_csv(path),
    "words for names": lambda path: (
        FRAME.set_axis(list("abcdefgh"), axis=1).assign(label="x").to_csv(path, index=False)
    ),
    "glove": lambda path: FRAME.set_index(pd.Index(["the", ","] * 25)).to_csv(path, sep=" ", header=False),
    "decimal commas": lambda path: FRAME.to_csv(path, sep=";", decimal=",", index=False, header=False),
    "psql with no header": lambda path: pd.Series(map(json.dumps, X.tolist())).to_csv(path, header=False),
    "excel's own first line": lambda path: np.savetxt(path, X, delimiter=";", header="sep=;", comments=""),
    "a list on each line": lambda path: write_lines(path, X.tolist()),
}
CELLS = {
    "list": lambda x: x.tolist(),
    "array": lambda x: x,
    "list of scalars": list,
    "repr": repr,
    "pgvector": lambda x: json.dumps(x.tolist(), separators=(",", ":")),
    "postgres": lambda x: "{" + ",".join(map(str, x)) + "}",
    "spaces": lambda x: " ".join(map(str, x)),
    "commas": lambda x: ",".join(map(str, x)),
}


@pytest.mark.parametrize("name", BARE)
def test_delimited_text_gives_the_same_as_the_array(run, expected, name):
    BARE[name]("in.csv")
    assert row_error(np.load(run("in.csv", "out.npy")), expected) < 1e-5
    assert len(pq.read_table(run("in.csv", "out.parquet"))) == 50


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"delimiter": ";", "decimal": ","},
        {"delimiter": "\t", "decimal": ","},
        {"decimal": ","},
        {"delimiter": ";", "before": "sep=;\r\n"},
        {"before": "Vectors,,,,,,,,,,\r\nExported:,2026,,,,,,,,,\r\n,,,,,,,,,,\r\n", "after": ",,,,,,,,,,\r\n\r\n"},
    ],
)
def test_a_spreadsheet_comes_back_with_its_other_columns(run, expected, options):
    spreadsheet("in.csv", **options)
    for frame in (pl.read_parquet(run("in.csv", "out.parquet")), pl.read_ndjson(run("in.csv", "out.jsonl"))):
        assert frame.drop(NAMES[:3]).to_dict(as_series=False) == OTHERS
        assert row_error(frame.select(NAMES[:3]).to_numpy(), expected) < 1e-5


@pytest.mark.parametrize("form", CELLS)
@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_a_vector_may_be_text_in_one_cell(run, expected, form, delimiter):
    pd.DataFrame({**OTHERS, "v": list(map(CELLS[form], X))}).to_csv("in.csv.gz", sep=delimiter, index=False)
    table = pq.read_table(run("in.csv.gz", "out.parquet"))
    assert table.drop("v").to_pydict() == OTHERS and close(table["v"].to_pylist(), expected)


def test_a_sequence_or_a_tensor_may_be_text_too(run, modules):
    x = X[:6].round(2).reshape(2, 3, 8)
    pd.DataFrame({"v": [str(x[0]), repr(torch.tensor(x[1]))]}).to_csv("in.csv")
    assert row_error(np.load(run("in.csv", "out.npy", "amlp")), computed(modules["amlp"], x)) < 1e-5


def test_a_column_of_text_becomes_numbers_only_if_nothing_is_lost(run):
    texts = {"n": ["1", "", "-7"], "f": ["1", "0.5", "1e-07"], "zip": ["1", "2", "007"], "version": ["1.1", "1.10", ""]}
    pd.DataFrame({"v": X[:3].tolist(), **texts}).to_csv("in.csv", index=False)
    numbers = {"n": [1, None, -7], "f": [1, 0.5, 1e-7]}
    assert pq.read_table(run("in.csv", "out.parquet")).drop("v").to_pydict() == texts | numbers


ROW = "0.5,1.5,2.5,3.5,4.5,5.5,6.5,7.5\n"


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (f"1,{ROW}2,{ROW}", r"'0..8' of width 9.*--column 1..8.*no header"),
        (f"1{ROW[3:]}0{ROW[3:]}", "name the vectors with --column"),
        ("0,1,2,3,4,5,6,7\n1,1,0,0,1,1,0,0\n", "--header or --no-header"),
        (ROW * 30 + ROW[4:], "line 31 has 7 cells"),
        (ROW * 30 + ROW.replace("3.5", "#N/A"), "line 31 has '#N/A' in column '3'"),
        (ROW.replace("3.5", "n/a") + ROW * 3, "line 1 has 'n/a' in column '3'"),
        ("", "it is empty"),
        (ROW * 3 + ",,,,,,,\n" + ROW, "line 4 is empty"),
        ("a;b;c;d;e;f;g;h\n" + "1,234;" * 7 + "2,500\n", "thousands separator"),
        ((ROW * 3).replace(",", ";").replace(".", ",") + ROW.replace(",", ";"), "line 4.*decimal mark"),
        (f"id,id,v\n1,2,{ROW.replace(',', ' ')}", "two columns 'id'"),
        ('id,v\n1,"[0.1 0.2 ... 0.8]"\n', "cut short"),
        (f'v,text\n"{ROW[:-1]}",a\n"{ROW[:-1]}","b\n', "line 3 has a quote that is not closed"),
        (f'a,b\n"{ROW[:-1]}","{ROW[:-1]}"\n', "'a' of width 8, 'b' of width 8"),
    ],
)
def test_text_that_is_wrong_or_ambiguous_says_what_was_found(run, text, phrase):
    with pytest.raises(ValueError, match=phrase):
        run(write("in.csv", text), "out.jsonl")


def test_the_flags_settle_what_is_ambiguous(run):
    write("in.csv", "0,1,2,3,4,5,6,7\n1,1,0,0,1,1,0,0\n")
    assert [len(np.load(run("in.csv", "out.npy", header=header))) for header in (True, False)] == [1, 2]
    (row,) = lines(run(write("in.csv", f"9,{ROW}"), "out.jsonl", column="1..8"))
    assert (list(row), row["0"]) == (["0", "embeddings"], 9)


@pytest.mark.parametrize("codec", ["gz", "bz2", "xz"])
def test_json_lines_may_be_compressed_in_and_out(run, expected, codec):
    pd.DataFrame({**OTHERS, "v": X.tolist()}).to_json(f"in.jsonl.{codec}", orient="records", lines=True)
    result = pd.read_json(run(f"in.jsonl.{codec}", f"out.jsonl.{codec}"), lines=True, precise_float=True)
    assert close(result["v"], expected) and list(result["text"]) == OTHERS["text"]
    Path(f"cut.jsonl.{codec}").write_bytes(Path(f"in.jsonl.{codec}").read_bytes()[:-9])
    with pytest.raises(ValueError, match="cannot be read to its end"):
        run(f"cut.jsonl.{codec}", "out.npy")


def test_zstandard_goes_through_pyarrow(run, expected):
    run(write_lines("in.jsonl", X.tolist()), "kept.jsonl.zst", out_column="first")
    assert close(pl.read_ndjson("kept.jsonl.zst")["first"], expected)
    assert row_error(np.load(run("kept.jsonl.zst", "out.npy")), expected) < 1e-5


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", ["records", "table"])
def test_pandas_reads_back_its_own_json(run, expected, monkeypatch, orient, indent):
    monkeypatch.setattr(json_reading, "_READ_CHARACTERS", 7)
    pd.DataFrame({**OTHERS, "v": X.tolist()}).to_json("in.json", orient=orient, indent=indent)
    result = pd.read_json(run("in.json", "out.json"), orient=orient, precise_float=True)
    assert close(result.pop("v"), expected) and result.to_dict("list") == OTHERS


def test_pandas_default_layout_gets_the_advice_that_it_needs(run):
    pd.DataFrame({"id": range(50), "v": X.tolist()}).to_json("in.json")
    with pytest.raises(ValueError, match="orient='records'"):
        run("in.json", "out.npy")


def test_pgvectors_text_is_read_from_json_and_from_parquet(run, expected):
    records = [{"id": n, "title": "[draft]", "v": CELLS["pgvector"](x)} for n, x in enumerate(X)]
    pq.write_table(pa.Table.from_pylist(records), "in.parquet")
    for source in (write_lines("in.jsonl", records), "in.parquet"):
        assert close([row["v"] for row in lines(run(source, "out.jsonl"))], expected)
        assert close(pq.read_table(run(source, "out.parquet"))["v"].to_pylist(), expected)


def reply(vectors, encode=np.ndarray.tolist):
    data = [{"object": "embedding", "index": n, "embedding": encode(x)} for n, x in enumerate(vectors)]
    return {"object": "list", "data": data, "model": "text-embedding-3-small", "usage": {"total_tokens": 8}}


def without_vectors(found):
    return found | {"data": [item | {"embedding": None} for item in found["data"]]}


@pytest.mark.parametrize("encode", [np.ndarray.tolist, lambda x: base64.b64encode(x).decode()])
def test_openais_reply_has_a_row_for_each_embedding(run, expected, encode):
    write("in.json", json.dumps(reply(X, encode), indent=2))
    result = json.loads(run("in.json", "out.json").read_text())
    assert without_vectors(result) == without_vectors(reply(X))
    assert close([item["embedding"] for item in result["data"]], expected)
    assert row_error(np.load(run("in.json", "out.npy")), expected) < 1e-5
    with pytest.warns(UserWarning, match="'model', 'usage' are outside the rows"):
        assert pq.read_table(run("in.json", "out.parquet"))["index"].to_pylist() == list(range(50))


def test_openais_batch_output_keeps_its_shape_and_a_failed_line_is_named(run, expected):
    records = [
        {"custom_id": f"doc-{n}", "response": {"status_code": 200, "body": reply(x)}, "error": None}
        for n, x in enumerate(np.split(X, [1, 2, 30]))
    ]
    write_lines("in.jsonl", records)
    run("in.jsonl", "kept.parquet", out_column="first")
    for source in ("in.jsonl", "kept.parquet"):
        assert row_error(np.load(run(source, "out.npy")), expected) < 1e-5
        for found in (lines(run(source, "out.jsonl")), pq.read_table(run(source, "out.parquet")).to_pylist()):
            assert [row["custom_id"] for row in found] == [row["custom_id"] for row in records]
            bodies = [row["response"]["body"] for row in found]
            assert [len(body["data"]) for body in bodies] == [1, 1, 28, 20] and bodies[3]["usage"] == {
                "total_tokens": 8
            }
            assert close([item["embedding"] for body in bodies for item in body["data"]], expected)
    write_lines("in.jsonl", [*records, {"custom_id": "lost", "response": None, "error": {"code": "expired"}}])
    with pytest.raises(ValueError, match=r"line 5 has no 'response\.body\.data\.embedding'"):
        run("in.jsonl", "out.npy")


def test_a_folder_of_json_keeps_its_partition_keys_and_names_the_file_at_fault(run):
    for key, x in (("007", X[0]), ("042", X[1])):
        Path(f"in/shop={key}").mkdir(parents=True)
        write_lines(f"in/shop={key}/part-0.json", [{"v": {"type": 1, "values": x.tolist()}}])
    assert [(row["shop"], len(row["v"]["values"])) for row in lines(run("in", "out.jsonl"))] == [("007", 3), ("042", 3)]
    write("in/shop=042/part-1.json", "\n{")
    with pytest.raises(ValueError, match=r"line 2 of shop=042/part-1\.json is not valid JSON"):
        run("in", "out.jsonl")


def test_a_number_in_another_column_loses_no_digit(run):
    numbers = '"third":0.33333333333333333333,"huge":1000000000000000000000000000001,"top":18446744073709551615'
    write("in.jsonl", f'{{{numbers},"tenth":0.10000000000000001,"v":{X[0].tolist()}}}')
    assert numbers in run("in.jsonl", "out.jsonl").read_text()
    (row,) = pq.read_table(run("in.jsonl", "out.parquet")).drop("v").to_pylist()
    assert row == {"third": Decimal("0." + "3" * 20), "huge": 10**30 + 1, "top": 2**64 - 1, "tenth": 0.1}


def test_a_type_that_first_shows_in_the_last_row_and_an_empty_object_reach_parquet(run):
    early, late = (
        {"n": 1, "note": None, "tags": [], "meta": {}, "never": {}},
        {"n": 0.5, "note": "a", "tags": [{"a": 1}], "meta": {"b": True}, "never": {}, "new": 1},
    )
    write_lines("in.jsonl", [{"v": x.tolist()} | (late if n == 49 else early) for n, x in enumerate(X)])
    run("in.jsonl", "kept.parquet", out_column="first")
    first, *_, last = [{key: row[key] for key in late} for row in lines(run("kept.parquet", "back.jsonl"))]
    assert (first, last) == (early | {"meta": {"b": None}, "new": None}, late)


@pytest.mark.parametrize(
    "values",
    [
        ("1", '"a"'),
        ("true", "0.5"),
        ("[1]", "[[1]]"),
        ('{"a": 1}', '{"a": {}}'),
        ("1e999", "1"),
        ("1" * 40, "1"),
        ('"\\ud83d"', "null"),
        ("[" * 30 + "]" * 30, "null"),
        (json.dumps(dict.fromkeys(range(1001))), "null"),
    ],
    ids=range(9),
)
def test_what_parquet_cannot_keep_stops_the_job_with_the_columns_name(run, values):
    write("in.jsonl", "".join(f'{{"odd": {value}, "v": {X[0].tolist()}}}\n' for value in values))
    with pytest.raises(ValueError, match="column 'odd"):
        run("in.jsonl", "out.parquet")
    assert [row["odd"] for row in lines(run("in.jsonl", "out.jsonl"))] == list(map(json.loads, values))


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ('{"id": 1, "id": 2, "v": V}', "key 'id' twice"),
        ('[{"v": V}, {"v": V}', "cut off"),
        ('[{"v": V} {"v": V}]', "lacks a comma"),
        ('{"v": V}\n{"v": [true, 1, 1, 1, 1, 1, 1, 1]}', "line 2 is not a vector"),
        ('{"v": V}\n{"v": ["a", 1, 1, 1, 1, 1, 1, 1]}', "line 2 has text that is not a vector"),
        ('{"v": V}\n7', "line 2 is not an object"),
        ('{"v": V, "deep": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_json_that_is_wrong_says_where(run, text, phrase):
    with pytest.raises(ValueError, match=phrase):
        run(write("in.json", text.replace("V", str(X[0].tolist()))), "out.jsonl")
