"""Spark, pandas and Hugging Face's datasets each note their own idea of a table's types in its metadata.

They trust that note over the file, so it must follow every column that is added, joined or changed.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyarrow as pa

from ..client.arrow_vectors import is_list
from .places import Place

_EXTENSION_NAME, _EXTENSION_DETAILS = b"ARROW:extension:name", b"ARROW:extension:metadata"
_DATASETS_ARRAY = b"datasets.features.features.Array"
_SPARK_TYPES = {"float": "float", "double": "double", "string": "string", "int32": "integer", "int64": "long"}
_DATASETS_TYPES = {"halffloat": "float16", "float": "float32", "double": "float64"}

Note = dict[str, Any]


def result_field(original: Any, name: str, kind: Any, width: int) -> Any:
    """Of the extension types that a field can claim, only datasets' arrays are known to fit the results."""
    details = dict(original.metadata or {})
    extension, described = details.pop(_EXTENSION_NAME, b""), details.pop(_EXTENSION_DETAILS, b"")
    if isinstance(original.type, pa.ExtensionType):  # Its library has been imported.
        extension, described = original.type.extension_name.encode(), original.type.__arrow_ext_serialize__()
    if extension.startswith(_DATASETS_ARRAY):
        with suppress(ValueError, TypeError):
            shape, _ = json.loads(described)
            described = json.dumps([[*shape[:-1], width], _feature_type(_innermost(kind))]).encode()
            details |= {_EXTENSION_NAME: extension, _EXTENSION_DETAILS: described}
    return pa.field(name, kind, original.nullable, details if is_list(original.type) or details else None)


def joined_metadata(schema: Any, parts: list[Any]) -> Any:
    """Gives the schema of a whole table the metadata of its parts."""
    if len(parts) == 1 and schema.names == parts[0].names:
        return schema.with_metadata(parts[0].metadata or {})
    types = {field.name: field.type for field in schema}
    kept = [{field.name: field.name for field in part if field.type == types.get(field.name)} for part in parts]
    return _revised(schema, parts, kept)


def revised_metadata(schema: Any, before: Any, place: Place) -> Any:
    """Gives the schema of the results the metadata of the input."""
    changed = {place.path[0]} if len(place.path) > 1 else set(place.result_names)
    kept = {name: name for name in schema.names if name not in changed}
    if before.metadata and len(place.path) == 1:
        # Only its note tells Spark that this struct is one of its vectors.
        kind = schema.field(place.result_names[0]).type
        if pa.types.is_struct(kind) and kind == before.field(place.path[0]).type:
            kept[place.result_names[0]] = place.path[0]
    return _revised(schema, [before], [kept])


def _revised(schema: Any, parts: list[Any], kept: list[dict[str, str]]) -> Any:
    """For each part, `kept` has the columns that are as they were there, each with its name there."""
    metadata = {key: value for part in reversed(parts) for key, value in (part.metadata or {}).items()}
    for key in metadata.keys() & _LIBRARIES.keys():
        entries_of, revise = _LIBRARIES[key]
        try:
            known: Note = {}
            for part, names in reversed(list(zip(parts, kept, strict=True))):
                entries = entries_of(json.loads(part.metadata[key])) if key in (part.metadata or {}) else {}
                known |= {new: entries[old] for new, old in names.items() if old in entries}
            metadata[key] = json.dumps(revise(json.loads(metadata[key]), schema, known)).encode()
        except (ValueError, LookupError, TypeError, AttributeError):
            del metadata[key]  # With no note, a reader goes by the file's own types.
    return schema.with_metadata(metadata)


def _for_spark(note: Note, schema: Any, known: Note) -> Note:
    def entry(field: Any) -> Note:
        described: Note = known.get(field.name) or {"type": _spark_type(field.type), "metadata": {}}
        return described | {"name": field.name, "nullable": field.nullable}

    return note | {"fields": list(map(entry, schema))}


def _spark_type(kind: Any) -> Any:
    if is_list(kind):
        return {"type": "array", "elementType": _spark_type(kind.value_type), "containsNull": True}
    return _SPARK_TYPES[str(kind)]


def _for_pandas(note: Note, schema: Any, known: Note) -> Note:
    """pandas works out for itself the type of a column that has no entry."""
    columns = {name: entry for name, entry in known.items() if entry.get("field_name", name) == name}
    indexes = [index for index in note["index_columns"] if not isinstance(index, str) or index in schema.names]
    for name in (name for name in indexes if isinstance(name, str) and name not in columns):
        label = None if name.startswith("__index_level_") else name
        columns[name] = {"name": label, "field_name": name, "pandas_type": "object", "numpy_type": "object"}
        columns[name]["metadata"] = None
    # It turns the columns' names back into numbers or tuples, which a new name may not be.
    levels = note.get("column_indexes", [])
    were_converted = len(levels) > 1 or any(level["pandas_type"] not in ("unicode", "object") for level in levels)
    if were_converted and any(name not in columns and not name.isdigit() for name in schema.names):
        levels = []
    return note | {"columns": list(columns.values()), "index_columns": indexes, "column_indexes": levels}


def _for_datasets(note: Note, schema: Any, known: Note) -> Note:
    features = {field.name: known.get(field.name) or _feature(field) for field in schema}
    return {"info": note["info"] | {"features": features}}  # The note's fingerprint was that of the old rows.


def _feature(field: Any) -> Any:
    kind, details = field.type, field.metadata or {}
    if details.get(_EXTENSION_NAME, b"").startswith(_DATASETS_ARRAY):
        shape, dtype = json.loads(details[_EXTENSION_DETAILS])
        return {"shape": shape, "dtype": dtype, "_type": f"Array{len(shape)}D"}
    if pa.types.is_struct(kind):
        return {child.name: _feature(child) for child in kind}
    if pa.types.is_large_list(kind):
        return {"feature": _feature(kind.value_field), "_type": "LargeList"}
    if is_list(kind):
        return {"feature": _feature(kind.value_field), "length": getattr(kind, "list_size", -1), "_type": "List"}
    return {"dtype": _feature_type(kind), "_type": "Value"}


def _feature_type(kind: Any) -> str:
    return _DATASETS_TYPES.get(str(kind), str(kind))


def _innermost(kind: Any) -> Any:
    return _innermost(kind.value_type) if is_list(kind) else kind


# For each library's key: what its note says of each column, and the note for a new schema, given those that still hold.
_LIBRARIES: dict[bytes, tuple[Callable[[Note], Note], Callable[[Note, Any, Note], Note]]] = {
    b"org.apache.spark.sql.parquet.row.metadata": (lambda note: {c["name"]: c for c in note["fields"]}, _for_spark),
    b"pandas": (lambda note: {c.get("field_name", c["name"]): c for c in note["columns"]}, _for_pandas),
    b"huggingface": (lambda note: note["info"]["features"], _for_datasets),
}
