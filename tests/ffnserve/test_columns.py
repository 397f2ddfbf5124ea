"""The client takes a column of vectors, and gives the same kind back."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ffnserve import Client, InvalidRequestError
from tests.support import computed, row_error, rows

X = rows(6, 8)
INDEX = pd.Index(list("fedcba"))
# Each has a way to make the column, and its type when its vectors have a given width.
KINDS = {
    "pandas": (lambda cells: pd.Series(cells, INDEX[: len(cells)], object, "v"), lambda _: object),
    "pandas on arrow": (
        lambda cells: pd.Series(cells, INDEX[: len(cells)], pd.ArrowDtype(pa.list_(pa.float32())), "v"),
        lambda _: pd.ArrowDtype(pa.list_(pa.float32())),
    ),
    "polars list": (lambda cells: pl.Series("v", cells, pl.List(pl.Float64)), lambda _: pl.List(pl.Float64)),
    "polars array": (lambda cells: pl.Series("v", cells, pl.Array(pl.Float32, 8)), lambda n: pl.Array(pl.Float32, n)),
    "arrow": (
        lambda cells: pa.array([None, *cells], pa.large_list(pa.float32()))[1:],
        lambda _: pa.large_list(pa.float32()),
    ),
    "arrow in chunks": (
        lambda cells: pa.chunked_array([cells[:2], cells[2:]], pa.list_(pa.float64(), 8)),
        lambda n: pa.list_(pa.float64(), n),
    ),
}


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


def cells_in(column):
    cells = column.to_pylist() if hasattr(column, "to_pylist") else column.to_list()
    return [None if cell is pd.NA else cell for cell in cells]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("nulls", [(), (0, 3), range(6), None])
def test_a_column_comes_back_as_its_own_kind_with_its_nulls(client, modules, kind, nulls):
    make, type_for = KINDS[kind]
    cells = [] if nulls is None else [None if row in nulls else x.tolist() for row, x in enumerate(X)]
    column = make(cells)
    result = client.transform("narrow", column)
    assert type(result) is type(column) and (result.type if "arrow" in kind[:5] else result.dtype) == type_for(3)
    assert getattr(result, "name", "v") == "v" and ("pandas" not in kind or result.index.equals(column.index))
    for x, y in zip(cells, cells_in(result), strict=True):
        assert y is None if x is None else row_error(y, computed(modules["narrow"], np.float32(x))) < 1e-5


@pytest.mark.parametrize("make", [pd.Series, pl.Series, pa.array, lambda cells: pa.array(cells).to_pandas()])
@pytest.mark.parametrize("lengths", [(2, 12, 1), (4, 4)])
def test_each_row_of_a_column_is_a_sequence_of_its_own(client, modules, make, lengths):
    sequences = [rows(length, 8, seed=seed) for seed, length in enumerate(lengths)]
    results = cells_in(client.transform("amlp", make([x.tolist() for x in sequences])))
    for x, y in zip(sequences, results, strict=True):
        assert row_error(np.stack(y), computed(modules["amlp"], x)) < 1e-5
    alone = cells_in(client.transform("amlp", make(X.tolist())))
    assert row_error(alone, computed(modules["amlp"], X[:, None])[:, 0]) < 1e-5


def test_tensors_stay_tensors_and_a_column_of_plain_numbers_is_still_one_vector(client):
    tensors = client.transform("narrow", pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(2, 3, 8)))
    assert np.array_equal(tensors.to_numpy_ndarray(), client.transform("narrow", X).reshape(2, 3, 3))
    for make in (pd.Series, pl.Series, pa.array):
        assert np.array_equal(client.transform("narrow", make(X[0])), client.transform("narrow", X[0]))


@pytest.mark.parametrize("kind", KINDS)
def test_neurons_come_as_two_columns(client, kind):
    indices, values = map(cells_in, client.neurons("block", KINDS[kind][0](X.tolist()), top_k=2))
    expected = client.neurons("block", X, top_k=2)
    assert indices == expected.indices.tolist() and type(indices[0][0]) is int and np.allclose(values, expected.values)


@pytest.mark.parametrize("make", [pd.Series, pl.Series, pa.array])
def test_a_short_vector_or_a_null_inside_one_is_refused(client, make):
    for cells in ([[1.0] * 8, [1.0] * 7], [[1.0] * 8, [None, *[1.0] * 7]]):
        with pytest.raises(InvalidRequestError):
            client.transform("narrow", make(cells))
