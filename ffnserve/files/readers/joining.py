"""The parts of a table as one, with every column that any of them has, in a type that holds all its values."""

from typing import Any

import pyarrow as pa

from ..metadata import joined_metadata
from .parts import Part


def joined_schema(parts: list[Part], schemas: list[Any], columns: list[str] | None) -> Any:
    """`schemas` are the parts'. None stands for all the columns, and the folders' keys."""
    schemas, fields = list({id(schema): schema for schema in schemas}.values()), []
    for name in dict.fromkeys(name for schema in schemas for name in schema.names) if columns is None else columns:
        places = [schema.get_all_field_indices(name) for schema in schemas]
        if max(map(len, places)) > 1:
            raise ValueError(f"it has two columns named {name!r}; rename one")
        field = _joined_field([schema.field(name) for schema, found in zip(schemas, places, strict=True) if found])
        fields.append(field if all(places) else field.with_nullable(True))
    own = {field.name for field in fields}
    fields += [pa.field(key, _key_type(parts, key)) for key in parts[0].keys if key not in own and columns is None]
    return joined_metadata(pa.schema(fields), schemas)


def _joined_field(fields: list[Any]) -> Any:
    """A part in which a column is all null may give it no type."""
    nullable = any(field.nullable for field in fields)
    typed = [field for field in fields if not pa.types.is_null(field.type)] or fields
    kinds = list(dict.fromkeys(field.type for field in typed)) if len(typed) > 1 else [typed[0].type]
    if len(kinds) == 1:
        return typed[0].with_nullable(nullable)
    name = fields[0].name
    plain = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    refusal = ValueError(f"column {name!r} has different types in different parts: {', '.join(map(str, kinds))}")
    try:
        joined = pa.unify_schemas([pa.schema([(name, kind)]) for kind in plain], promote_options="permissive").field(0)
    except pa.ArrowException:
        raise refusal from None
    if any(_changes_values(kind, joined.type) for kind in plain):
        raise refusal
    return joined


def _changes_values(kind: Any, joined: Any) -> bool:
    """Arrow would turn decimals into floats, and text into bytes, without a word."""
    if pa.types.is_struct(kind):
        return any(_changes_values(field.type, joined.field(field.name).type) for field in kind)
    if kind.num_fields:
        return _changes_values(kind.field(0).type, joined.field(0).type)
    return any(word in str(kind) and word not in str(joined) for word in ("decimal", "string"))


def _key_type(parts: list[Part], key: str) -> Any:
    values = [part.keys[key] for part in parts if part.keys[key] is not None]
    if not values or isinstance(values[0], str):
        return pa.string()
    return pa.int32() if all(isinstance(value, int) and abs(value) < 1 << 31 for value in values) else pa.int64()


def conformed(batch: Any, schema: Any, part: Part) -> Any:
    columns, own = [], dict(zip(batch.schema.names, batch.columns, strict=True))
    for field in schema:
        try:
            if field.name in own:
                column = own[field.name]
            else:
                key = part.keys.get(field.name)
                column = pa.nulls(len(batch)) if key is None else pa.repeat(key, len(batch))
            if pa.types.is_null(column.type):
                column = pa.nulls(len(batch), field.type)
            columns.append(column if column.type == field.type else column.cast(field.type))
        except pa.ArrowException as error:
            raise ValueError(
                f"column {field.name!r} does not fit {field.type}, its type in other parts: {error}"
            ) from None
    return pa.record_batch(columns, schema=schema)
