"""Every record of the input is a row of the output, or cannot be a row, or stops the job."""

import csv
import gzip
import json
import os
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from ffnserve import Client
from ffnserve.files.writers.parquet import ParquetWriter
from tests.files.samples import X, close, lines, write, write_lines
from tests.support import command, row_error


def joined(row, between=","):
    return between.join(map(str, X[row].tolist()))


@pytest.mark.parametrize("header", [None, False])
@pytest.mark.parametrize("vectors", [pd.DataFrame({"v": X[:6].tolist()}), pd.DataFrame(X[:6])], ids=["cell", "columns"])
def test_a_row_that_begins_like_a_comment_is_a_row(run, vectors, header):
    texts = ["# Intro", "# Setup", "#", "Run it", "More", "# End"]
    vectors.set_index(pd.Index(texts)).to_csv("in.csv", header=False)
    assert [row["0"] for row in lines(run("in.csv", "out.jsonl", header=header))] == texts


@pytest.mark.parametrize(
    "names",
    [range(400, 480, 10), np.arange(8) * 2.5 + 400.5, [2019, 1990, 2024, 2001, 7, 8, 3, 5], np.arange(1, 9) ** 2 / 100],
    ids=["wavelengths", "fractions", "unordered", "small"],
)
@pytest.mark.parametrize("others", [{}, {"id": list("abcdef")}, {"id": range(6)}], ids=["bare", "words", "numbers"])
def test_a_header_of_numbers_is_never_taken_for_a_row(run, expected, names, others):
    pd.DataFrame(X[:6], columns=names).assign(**others).to_csv("in.csv", index=False)
    with pytest.raises(ValueError, match="line 1 may be the columns' names or a row; give --header"):
        run("in.csv", "out.npy")
    column = f"{names[0]}..{names[-1]}"
    assert row_error(np.load(run("in.csv", "out.npy", column=column, header=True)), expected[:6]) < 1e-5


@pytest.mark.parametrize(
    "texts",
    [
        ["One", '"Wait here.', "I will be back.", 'Stay put."', "Five"],
        ['"Wait here.', 'Stay put."'],
        ["One", '"No," he said', '5" nails', '"unclosed'],
        [*["plain"] * 45, '"Wait here.', 'Stay put."'],
    ],
    ids=["between", "neighbours", "broken", "late"],
)
@pytest.mark.parametrize("line", ["{text}\t[{vector}]\n", "[{vector}]\t{text}\n"])
def test_quotes_in_a_file_that_does_not_quote_are_text(run, texts, line):
    header = line.format(text="text", vector="").replace("[]", "v")
    write("in.tsv", header + "".join(line.format(text=text, vector=joined(n)) for n, text in enumerate(texts)))
    assert [row["text"] for row in lines(run("in.tsv", "out.jsonl"))] == texts


@pytest.mark.parametrize("header", ["", "embedding\n"])
@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize("null", ["", '""', "\\N", "NULL"])
def test_a_null_in_a_file_of_one_column_stops_the_job(run, header, place, null):
    rows = [f'"[{joined(row)}]"' for row in range(4)]
    write("in.csv", header + "".join(f"{row}\n" for row in [*rows[:place], null, *rows[place:]]))
    with pytest.raises(ValueError, match=f"line {place + 1 + bool(header)} .*null"):
        run("in.csv", "out.npy")


@pytest.mark.parametrize("first", ["a,", "a,NULL", 'a,"[0.5, 1"', "7,"])
def test_a_first_row_that_lacks_its_vector_is_no_title_or_header(run, first):
    write("in.csv", f"{first}\n" + "".join(f'b,"[{joined(row)}]"\n' for row in range(4)))
    with pytest.raises(ValueError, match="line 1 "):
        run("in.csv", "out.npy")


def test_flags_say_how_delimited_text_is_laid_out(server, expected):
    rows = (X[:3] * 1000).round().astype(int) / 1000
    table = "".join(f"word:{':'.join(f'{value:.3f}' for value in row)}\n" for row in rows).replace(".", ",")
    write("in.txt", f'a " title:1:2:3:4:5:6:7:8\n\n{table}')
    job = ["transform", "narrow", "in.txt", "--out", "out.npy", "--url", server.url]
    assert "--delimiter" in command(*job, "--skip-rows", "2").stderr
    assert command(*job, "--delimiter", ":", "--skip-rows", "2", "--decimal", ",").returncode == 0
    assert row_error(np.load("out.npy"), expected[:3]) < 1e-2


def test_a_comma_that_may_separate_thousands_needs_the_flag(run):
    write("in.csv", "a;b;c;d;e;f;g;h\n" + "1,234;" * 7 + "2,500\n")
    with pytest.raises(ValueError, match="--decimal"):
        run("in.csv", "out.npy")
    assert lines(run("in.csv", "out.jsonl", decimal=",", out_column="y"))[0]["h"] == 2.5


@pytest.mark.parametrize("name", ["in.txt", "in.vec.gz"])
@pytest.mark.parametrize(("first", "end"), [("", "\n"), ("10 8\n", " \n")], ids=["glove", "word2vec"])
def test_word_vectors(run, expected, name, first, end):
    words = ["the", ",", '"', "#", '"quoted"', "007", "1.10", ". . .", '"', "nan"]
    text = first + "".join(f"{word} {joined(row, ' ')}{end}" for row, word in enumerate(words))
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    rows = lines(run(name, "out.jsonl"))
    assert [row["0"] for row in rows] == words and close([row["embeddings"] for row in rows], expected[:10])
    with pytest.raises(ValueError, match="says that it has 11 words, and it has 10"):
        run(write("cut.vec", "11 8\n" + text.removeprefix(first)), "out.jsonl")


TEXTS = st.text(st.sampled_from('ab1 ,;\t|"\n#é'), max_size=8)


@settings(max_examples=80)
@given(
    st.lists(TEXTS, min_size=2, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.booleans(),
    st.booleans(),
)
def test_any_table_comes_back_whole_or_is_refused_with_the_flag_that_helps(
    run, texts, delimiter, quoting, header, wide
):
    texts = [f"t{text}" for text in texts]
    vectors = pd.DataFrame(X[: len(texts)]).add_prefix("e") if wide else pd.DataFrame({"v": X[: len(texts)].tolist()})
    vectors.set_index(pd.Index(texts, name="text")).to_csv("in.csv", sep=delimiter, quoting=quoting, header=header)
    try:
        out = run("in.csv", "out.jsonl")
    except ValueError as error:
        assert "--delimiter" in str(error)
        out = run("in.csv", "out.jsonl", delimiter=delimiter)
    assert [next(iter(row.values())) for row in lines(out)] == texts


def test_a_part_is_read_whatever_its_name(run):
    Path("in").mkdir()
    for number, name in enumerate(["LICENSES_2024.jsonl", "README.jsonl", "cache-a.jsonl", "state.json"]):
        write_lines(f"in/{name}", [{"id": number, "v": X[0].tolist()}])
    for name in ("README.md", "LICENSE", "_SUCCESS", ".DS_Store"):
        write(f"in/{name}", "words")
    assert [row["id"] for row in lines(run("in", "out.jsonl"))] == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["_2024.jsonl", ".old/a.jsonl", "rows.txt", "rows.dat", "rows.npy", "rows.jsonl.lz4"])
def test_a_file_that_may_hold_rows_and_is_not_read_stops_the_job(run, name):
    Path("in/.old").mkdir(parents=True)
    for each in ("a.jsonl", name):
        write_lines(f"in/{each}", [{"v": X[0].tolist()}])
    with pytest.raises(ValueError, match=name):
        run("in", "out.jsonl")


def test_a_dataset_has_the_rows_that_load_from_disk_gives(run):
    table = datasets.Dataset.from_dict({"id": range(6), "embedding": X[:6].tolist()})
    table.save_to_disk("in", num_shards=3)
    table.select(range(4)).save_to_disk("in")
    datasets.load_from_disk("in").map(lambda row: {"id": 9})  # It leaves a cache beside the shards.
    assert [row["id"] for row in lines(run("in", "out.jsonl"))] == list(datasets.load_from_disk("in")["id"])
    datasets.DatasetDict(train=table, test=table.select([5])).save_to_disk("splits")
    with pytest.raises(ValueError, match=r"train, test; name one split, as in .*splits/train"):
        run("splits", "out.jsonl")
    assert [row["id"] for row in lines(run("splits/test", "out.jsonl"))] == [5]


@pytest.mark.parametrize(
    "other",
    [{"embedding": f"[{joined(0)}]"}, {"inner": {"v": X[0].tolist()}}, {f"e{n}": 0.5 for n in range(8)}],
    ids=["text", "nested", "columns"],
)
@pytest.mark.parametrize("source", ["in.jsonl", "in.parquet"])
def test_two_places_of_the_models_width_get_a_question(run, other, source):
    records = [{"bbox": list(range(8))} | each for each in (dict.fromkeys(other), other)]
    write_lines("in.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), "in.parquet")
    with pytest.raises(ValueError, match=r"--column.*'bbox' of width 8, '.*' of width 8"):
        run(source, "out.jsonl")


@pytest.mark.parametrize("source", ["in.jsonl", "in.parquet"])
def test_numbers_may_have_been_saved_as_text(run, expected, source):
    for records in ([{"v": list(map(str, x))} for x in X], [{f"e{n}": str(x[n]) for n in range(8)} for x in X]):
        write_lines("in.jsonl", records)
        pq.write_table(pa.Table.from_pylist(records), "in.parquet")
        assert row_error(np.load(run(source, "out.npy")), expected) < 1e-5


def test_a_row_with_no_vector_in_its_list_cannot_vanish_from_an_array(run):
    write_lines("in.jsonl", [{"data": [{"v": X[0].tolist()}]}, *[{"data": []}] * 40])
    assert [len(row["data"]) for row in lines(run("in.jsonl", "out.jsonl"))] == [1] + [0] * 40
    with pytest.raises(ValueError, match=r"line 2 has no 'data\.v'"):
        run("in.jsonl", "out.npy")


SAVERS = {
    "in.npy": np.save,
    "in.csv": np.savetxt,
    "in.jsonl": lambda path, x: write_lines(path, x.tolist()),
    "in.parquet": lambda path, x: pq.write_table(pa.table({"v": x.tolist()}), path),
}


@pytest.mark.parametrize("source", SAVERS)
@pytest.mark.parametrize("how", ["replaced", "rewritten"])
def test_an_input_that_changes_stops_the_job(run, monkeypatch, source, how):
    SAVERS[source](source, X)
    transform, before = Client.transform, Path(source).stat()

    def changing(*arguments, **options):
        SAVERS[source](path := source if how == "rewritten" else f"new_{source}", X[::-1])
        os.utime(Path(path).replace(source), ns=(before.st_atime_ns, before.st_mtime_ns))
        return transform(*arguments, **options)

    monkeypatch.setattr(Client, "transform", changing)
    with pytest.raises(ValueError, match="changed during the job"):
        run(source, "out.npy")
    assert not Path("out.npy").exists()


def test_rows_are_counted_before_the_output_appears(run, monkeypatch):
    SAVERS["in.parquet"]("in.parquet", X)
    write_all = ParquetWriter.write
    monkeypatch.setattr(
        ParquetWriter, "write", lambda self, chunk, y: write_all(self, chunk._replace(batch=chunk.batch[1:]), y[1:])
    )
    with pytest.raises(ValueError, match=r"it has 50 rows, and the output would have 4\d"):
        run("in.parquet", "out.parquet")
    assert not Path("out.parquet").exists()


def test_the_output_is_never_something_that_the_job_reads(run):
    for folder in ("in", "elsewhere"):
        Path(folder).mkdir()
    kept = Path(write_lines("elsewhere/rows.jsonl", X.tolist())).read_text()
    Path("in/a.jsonl").symlink_to("../elsewhere/rows.jsonl")
    for source, out in (("in", "elsewhere/rows.jsonl"), ("in", "in/b.jsonl"), ("in/a.jsonl", "elsewhere/rows.jsonl")):
        with pytest.raises(ValueError, match=r"--out is (the input|inside)"):
            run(source, out)
    assert Path("elsewhere/rows.jsonl").read_text() == kept


@pytest.mark.parametrize(
    "change",
    [
        {"data_offsets": [-64, 1536]},
        {"data_offsets": [0, 32]},
        {"data_offsets": [0]},
        {"data_offsets": None},
        {"data_offsets": [0, 1 << 70]},
        {"shape": [-1, 8]},
        {"shape": [49, 8]},
    ],
    ids=str,
)
def test_a_damaged_safetensors_file_gets_one_line(run, change):
    entry = {"dtype": "F32", "shape": [50, 8], "data_offsets": [0, 1600]} | change
    header = json.dumps({"v": {key: value for key, value in entry.items() if value}}).encode()
    Path("in.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + save({"v": X})[-1600:])
    with pytest.raises(ValueError, match="its header does not fit its tensors"):
        run("in.safetensors", "out.npy")


def test_a_small_file_with_a_huge_row_is_refused_in_little_memory(run):
    Path("in.jsonl.gz").write_bytes(
        gzip.compress(b'{"v":[%b],"x":[%b[]]}' % (joined(0).encode(), b"[]," * (4 << 20)), 1)
    )
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"line 1 has over .* 1,048,576 lists and objects"):
            run("in.jsonl.gz", "out.npy")
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()
