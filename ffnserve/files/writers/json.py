"""Arrow's values as JSON can hold them. What JSON has no type for becomes text that loses nothing."""

import base64
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...client.arrow_vectors import cells_of, holds_vectors, is_list, lengths_of
from ..chunks import Record

_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}


def to_records(batch: Any) -> list[Record]:
    columns = []
    for field, column in zip(batch.schema, batch.columns, strict=True):
        try:
            columns.append(_of_field(field, column))
        except (ValueError, pa.ArrowException) as error:
            raise ValueError(f"column {field.name!r} cannot be kept in JSON: {error}; write .parquet") from None
    names = batch.schema.names
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _of_field(field: Any, array: Any) -> list[Any]:
    extension = (
        getattr(field.type, "extension_name", None) or (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    )
    if extension == "pandas.period":
        raise ValueError("it holds periods, which are stored as bare counts")
    if extension == "arrow.uuid":
        return _each(str, array.to_pylist())
    return array.to_pylist() if extension == "arrow.bool8" else _values(array)


def _values(array: Any) -> list[Any]:
    kind, types = array.type, pa.types
    if holds_vectors(kind) and _is_plain(array):
        cells = cells_of(array)
        if isinstance(cells, np.ndarray) or isinstance(kind, pa.FixedShapeTensorType):
            return list(cells)
    if isinstance(kind, pa.BaseExtensionType):
        return _values(array.storage)
    if types.is_dictionary(kind):
        return _values(array.dictionary_decode())
    if types.is_map(kind):
        entries = pa.struct([kind.key_field, kind.item_field])
        return _each(_as_object, _values(array.cast(pa.list_(entries))))
    if is_list(kind):
        items, lengths = _of_field(kind.value_field, array.flatten()), lengths_of(array)
        return _where_valid(
            array, [items[end - size : end] for end, size in zip(np.cumsum(lengths), lengths, strict=True)]
        )
    if types.is_struct(kind):
        children = dict(zip([field.name for field in kind], map(_of_field, kind, array.flatten()), strict=True))
        if len(children) < kind.num_fields:
            raise ValueError("two of its fields have one name")
        return _where_valid(
            array, [{name: values[row] for name, values in children.items()} for row in range(len(array))]
        )
    return _scalars(array)


def _scalars(array: Any) -> list[Any]:
    kind, types = array.type, pa.types
    if types.is_timestamp(kind) or types.is_date(kind):
        times = array.to_numpy(zero_copy_only=False)
        times = times.astype("datetime64[D]") if types.is_date(kind) else times
        return _where_valid(
            array, np.datetime_as_string(times, timezone="UTC" if getattr(kind, "tz", None) else "naive").tolist()
        )
    if types.is_time(kind):
        return list(array.cast(pa.string()).to_pylist())
    if types.is_duration(kind):
        return _each(lambda count: _duration(count, kind.unit), array.cast(pa.int64()).to_pylist())
    if types.is_decimal(kind):
        return _each("{:f}".format, array.to_pylist())
    if "binary" in str(kind):
        return _each(lambda data: base64.b64encode(data).decode(), array.to_pylist())
    if types.is_floating(kind):
        if not _is_plain(array.drop_null()):
            raise ValueError("it has a NaN or an infinity")
        return list(array.cast(pa.float64()).to_pylist())
    if types.is_integer(kind) or types.is_boolean(kind) or types.is_null(kind) or "string" in str(kind):
        return list(array.to_pylist())
    raise ValueError(f"it holds {kind}")


def _is_plain(array: Any) -> bool:
    """Whether it has only finite numbers, with no null at any depth. A null tensor is no number, and is allowed."""
    if isinstance(array, pa.ExtensionArray):
        return _is_plain(array.storage.flatten())
    if array.null_count:
        return False
    return _is_plain(array.flatten()) if is_list(array.type) else bool(np.isfinite(array.to_numpy()).all())


def _duration(count: int, unit: str) -> str:
    return f"{'-' * (count < 0)}PT{Decimal(abs(count)).scaleb(-_DIGITS[unit]):f}S"


def _as_object(entries: list[Record]) -> Any:
    """A map whose keys are not all different texts stays a list of pairs."""
    pairs = [list(entry.values()) for entry in entries]
    is_object = all(isinstance(key, str) for key, _ in pairs) and len(dict(pairs)) == len(pairs)
    return dict(pairs) if is_object else pairs


def _each(change: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    return [None if value is None else change(value) for value in values]


def _where_valid(array: Any, values: list[Any]) -> list[Any]:
    return [value if valid else None for value, valid in zip(values, pc.is_valid(array).to_pylist(), strict=True)]
