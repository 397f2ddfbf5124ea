"""Random tables go from format to format, and only their vectors change."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.files.samples import X, close, lines
from tests.support import computed

NAMES = st.text(max_size=4).filter(lambda name: name != "v")
IN_JSON = [
    (pa.bool_(), st.booleans()),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.float64(), st.floats(allow_nan=False, allow_infinity=False)),
    (pa.float32(), st.floats(allow_nan=False, allow_infinity=False, width=32)),
    (pa.string(), st.text(max_size=6)),
]
ONLY_IN_ARROW = [
    (pa.binary(), st.binary(max_size=4)),
    (pa.date32(), st.dates()),
    (pa.time64("us"), st.times()),
    (pa.timestamp("us"), st.datetimes()),
    (pa.timestamp("ns", "Asia/Tokyo"), st.integers(-(2**62), 2**62)),
    (pa.duration("ms"), st.integers(-(2**40), 2**40)),
    (pa.decimal128(12, 4), st.decimals(-(10**7), 10**7, places=4)),
    (pa.large_string(), st.text(max_size=6)),
    (pa.map_(pa.string(), pa.int8()), st.dictionaries(NAMES, st.integers(0, 9), max_size=2)),
]


def as_list(item):
    return pa.list_(item[0]), st.lists(st.none() | item[1], max_size=3)


def as_struct(fields):
    values = st.fixed_dictionaries({name: st.none() | values for name, (_, values) in fields.items()})
    return pa.struct({name: kind for name, (kind, _) in fields.items()}), values


@st.composite
def tables(draw, leaves):
    """Each column is null down to a random row, so that its type may first show in any chunk."""
    kinds = st.recursive(
        st.sampled_from(leaves),
        lambda inner: inner.map(as_list) | st.dictionaries(NAMES, inner, min_size=1, max_size=3).map(as_struct),
        max_leaves=4,
    )
    count, columns = draw(st.integers(1, 12)), {}
    for name, (kind, values) in draw(st.dictionaries(NAMES, kinds, max_size=4)).items():
        nulls = draw(st.integers(0, count))
        drawn = draw(st.lists(st.none() | values, min_size=count - nulls, max_size=count - nulls))
        columns[name] = pa.array([None] * nulls + drawn, kind)
    return pa.table(columns | {"v": X[:count].tolist()})


def others(rows):
    return [{name: value for name, value in row.items() if name != "v"} for row in rows]


@settings(max_examples=60)
@given(table=tables(IN_JSON), route=st.lists(st.sampled_from(["jsonl", "parquet", "json"]), min_size=2, max_size=3))
def test_what_json_can_hold_is_the_same_after_any_route(run, tmp_path, modules, table, route):
    path, expected = tmp_path / f"0.{route[0]}", X[: len(table)]
    if route[0] == "parquet":
        pq.write_table(table, path, row_group_size=5)
    else:
        path.write_text(
            json.dumps(table.to_pylist()) if route[0] == "json" else "\n".join(map(json.dumps, table.to_pylist()))
        )
    for step, suffix in enumerate([*route[1:], "jsonl"], 1):
        path, expected = run(path, f"{step}.{suffix}", "block", "v"), computed(modules["block"], expected)
        if suffix == "parquet":
            assert others(pq.read_table(path).to_pylist()) == others(table.to_pylist())
    assert others(lines(path)) == others(table.to_pylist()) and close([row["v"] for row in lines(path)], expected)


@settings(max_examples=60)
@given(table=tables(IN_JSON + ONLY_IN_ARROW), cut=st.integers(0, 12))
def test_every_arrow_type_is_the_same_from_parts_and_is_valid_json(run, tmp_path, expected, table, cut):
    (tmp_path / "in").mkdir(exist_ok=True)
    for number, part in ((2, table[:cut]), (10, table[cut:])):
        pq.write_table(part, tmp_path / f"in/part.{number}.parquet")
    result = pq.read_table(run("in", "out.parquet", column="v"))
    assert result.drop("v").equals(table.drop("v")) and close(result["v"].to_pylist(), expected[: len(table)])
    found = lines(run("in", "out.jsonl", column="v"))
    for name in table.schema.names:
        assert [row[name] is None for row in found] == table[name].is_null().to_pylist()
