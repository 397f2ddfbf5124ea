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
# For each column that is as it was, this has the notes of a schema in which it was so, and its name there.
Origins = dict[str, tuple[Note, str]]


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


def joined_notes(schema: Any, parts: list[Any]) -> Any:
    """Gives the schema of a whole table the metadata of its parts."""
    if len(parts) == 1 and schema.names == parts[0].names:
        return schema.with_metadata(parts[0].metadata or {})
    sources = {
        field.name: [
            (part, field.name)
            for part in parts
            if field.name in part.names and part.field(field.name).type == field.type
        ]
        for field in schema
    }
    metadata = {key: value for part in reversed(parts) for key, value in (part.metadata or {}).items()}
    return _noted(schema, metadata, sources)


def revised_notes(schema: Any, before: Any, place: Place) -> Any:
    """Gives the schema of the results the metadata of the input."""
    changed = {place.path[0]} if len(place.path) > 1 else set(place.result_names)
    sources = {name: [] if name in changed else [(before, name)] for name in schema.names}
    if len(place.path) == 1 and pa.types.is_struct(kind := schema.field(place.result_names[0]).type):
        # Only its note tells Spark that this struct is one of its vectors.
        sources[place.result_names[0]] = [(before, place.path[0])] if kind == before.field(place.path[0]).type else []
    return _noted(schema, dict(before.metadata or {}), sources)


def _noted(schema: Any, metadata: dict[bytes, bytes], sources: dict[str, list[tuple[Any, str]]]) -> Any:
    for key, revise in _REVISERS.items():
        if key not in metadata:
            continue
        try:
            notes = {id(part): part for found in sources.values() for part, _ in found if key in (part.metadata or {})}
            notes = {number: json.loads(part.metadata[key]) for number, part in notes.items()}
            origins = {
                name: (notes[id(part)], old)
                for name, found in sources.items()
                for part, old in found[::-1]
                if id(part) in notes
            }
            metadata[key] = json.dumps(revise(json.loads(metadata[key]), schema, origins)).encode()
        except (ValueError, LookupError, TypeError, AttributeError):
            del metadata[key]  # With no note, a reader goes by the file's own types.
    return schema.with_metadata(metadata)


def _entries(origins: Origins, listed: Callable[[Note], dict[str, Any]]) -> dict[str, Any]:
    """What the notes say of each column that they describe."""
    tables = {id(note): note for note, _ in origins.values()}
    tables = {number: listed(note) for number, note in tables.items()}
    return {name: tables[id(note)][old] for name, (note, old) in origins.items() if old in tables[id(note)]}


def _for_spark(note: Note, schema: Any, origins: Origins) -> Note:
    known = _entries(origins, lambda other: {entry["name"]: entry for entry in other["fields"]})
    entries = [known.get(field.name) or {"type": _spark_type(field.type), "metadata": {}} for field in schema]
    named = [
        entry | {"name": field.name, "nullable": field.nullable} for entry, field in zip(entries, schema, strict=True)
    ]
    return note | {"fields": named}


def _spark_type(kind: Any) -> Any:
    if is_list(kind):
        return {"type": "array", "elementType": _spark_type(kind.value_type), "containsNull": True}
    return _SPARK_TYPES[str(kind)]


def _for_pandas(note: Note, schema: Any, origins: Origins) -> Note:
    """pandas works out for itself the type of a column that has no entry."""
    known = _entries(
        origins, lambda other: {entry.get("field_name", entry["name"]): entry for entry in other["columns"]}
    )
    columns = [entry for name, entry in known.items() if entry.get("field_name", name) == name]
    indexes = [index for index in note["index_columns"] if not isinstance(index, str) or index in schema.names]
    described = {entry.get("field_name") for entry in columns}
    for name in indexes:
        if isinstance(name, str) and name not in described:
            label = None if name.startswith("__index_level_") else name
            columns.append(
                {"name": label, "field_name": name, "pandas_type": "object", "numpy_type": "object", "metadata": None}
            )
    # It turns the columns' names back into numbers or tuples, which a new name may not be.
    has_new_words = any(name not in described and name not in indexes and not name.isdigit() for name in schema.names)
    kept: Note = {"column_indexes": []} if has_new_words and _names_were_converted(note) else {}
    return note | {"columns": columns, "index_columns": indexes} | kept


def _names_were_converted(note: Note) -> bool:
    levels = note.get("column_indexes", [])
    return len(levels) > 1 or any(level["pandas_type"] not in ("unicode", "object") for level in levels)


def _for_datasets(note: Note, schema: Any, origins: Origins) -> Note:
    known = _entries(origins, lambda other: other["info"]["features"])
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


_REVISERS: dict[bytes, Callable[[Note, Any, Origins], Note]] = {
    b"org.apache.spark.sql.parquet.row.metadata": _for_spark,
    b"pandas": _for_pandas,
    b"huggingface": _for_datasets,
}
