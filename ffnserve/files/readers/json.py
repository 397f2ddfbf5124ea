"""JSON as rows: an object on each line, a list of objects, or one object that holds such a list."""

import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from ...client.transports import Info
from ..cells import NumberText, width_of
from ..chunks import Chunk, Job, Source, counted_from, in_chunks
from ..places import DEFAULT_COLUMN, Place, Record
from ..suffixes import Format, format_of, inner_suffix, open_text, writes_table
from .json_types import Column, MembersText, ValueText
from .parts import Part

_READ_CHARACTERS = 1 << 20
_EXAMPLES = 16
# Parsed, JSON can take 50 times its size. So a value's commas and brackets are limited, and not only its length.
_LARGEST_ROW, _LARGEST_DOCUMENT, _CHARACTERS_PER_COMMA, _CHARACTERS_PER_BRACKET = 1 << 27, 1 << 29, 16, 128
_SPACE = re.compile(r"[ \t\r\n]*")
_plain = json.JSONEncoder(ensure_ascii=False).encode


def read_json(parts: list[Part], job: Job, _: Info) -> Source:
    out_format = format_of(job.out)
    first = list(islice((value for part in parts for value in _values(part)), 2))
    is_document, key, frame = not parts[0].label and inner_suffix(parts[0].path) == ".json", None, None
    if is_document and (first[0][0] == counted_from(0)(0) if first else parts[0].stamp[0] > 1):
        frame = "[", "]"
    elif is_document and len(first) == 1 and (key := _key_of_rows(first[0][1])) is not None:
        document, size = first[0][1], first[0][2] // len(first[0][1][key])
        before, after = _members_around(document, (key,))
        frame = f"{{{before}{',' if before else ''}{_plain(key)}:[", f"]{',' if after else ''}{after}}}"
        if len(document) > 1 and writes_table(job.out) and inner_suffix(job.out) != ".json":
            outside = ", ".join(repr(name) for name in document if name != key)
            warnings.warn(
                f"the fields {outside} are outside the rows, and only a .json output keeps them", stacklevel=1
            )

    def rows() -> Iterator[tuple[str, Record, int]]:
        for part in parts:
            listed = () if key is None else ((counted_from(0)(n), row, size) for n, row in enumerate(document[key]))
            for name, value, text_bytes in listed or _values(part):
                record = {DEFAULT_COLUMN: value} if isinstance(value, list) else value
                if not isinstance(record, dict):
                    raise ValueError(f'{name} is not an object such as {{"{DEFAULT_COLUMN}": [...]}}')
                yield name, record | {key: cell for key, cell in part.keys.items() if key not in record}, text_bytes

    def prepared(place: Place) -> Iterator[tuple[list[str], list[Record]]]:
        return in_chunks((name, _prepared(name, row, place.path[:-1], place, out_format), n) for name, row, n in rows())

    def chunks(place: Place) -> Iterator[Chunk]:
        types = Column()
        if out_format is Format.PARQUET:  # It needs every column's type before its first row.
            for _, records in prepared(place):
                types.observe(records)
        for names, records in prepared(place):
            if out_format is not Format.PARQUET:
                types.observe(records)
            batch = pa.RecordBatch.from_struct_array(types.array(records)) if records else pa.record_batch({})
            yield Chunk(batch, names.__getitem__, is_text=True)

    del first
    examples = [record for _, record, _ in islice(rows(), _EXAMPLES)]
    is_by_columns = examples and all(isinstance(value, dict) for value in examples[0].values())
    advice = ". From pandas, save JSON with orient='records'" if is_by_columns else ""
    return Source(examples, chunks, advice=advice, frame=frame if inner_suffix(job.out) == ".json" else None)


def _prepared(name: str, value: Any, keys: tuple[str, ...], place: Place, out_format: Format | None) -> Record:
    """An object on the way to the vectors. They stay JSON, and so does all else unless it needs Parquet's types."""
    needed = keys[:1] or place.originals
    if not isinstance(value, dict) or not value.keys() >= set(needed):
        missing = str(place) if place.path else next(key for key in needed if key not in value)
        has = f"; it has {', '.join(repr(key[:60]) for key in islice(value, 12))}" if isinstance(value, dict) else ""
        raise ValueError(f"{name} has no {missing!r}{has}")
    own: Record
    if keys and isinstance(inner := value[keys[0]], list):
        own = {keys[0]: [_prepared(name, item, keys[1:], place, out_format) for item in inner]}
    elif keys:
        own = {keys[0]: _prepared(name, inner, keys[1:], place, out_format)}
    else:
        is_typed = place.keeps_original and out_format is Format.PARQUET
        own = {key: value[key] if is_typed else ValueText(_encode(value[key])) for key in needed}
        place.arranged(value, place.result_names)  # It refuses a result's name that is taken.
    if out_format is not Format.JSON:
        return value | own if out_format is Format.PARQUET else own
    before, after = _members_around(value, needed)
    return {"\0before": MembersText(before), **own, "\0after": MembersText(after)}


def _members_around(record: Record, keys: tuple[str, ...]) -> tuple[str, str]:
    """The other members: those before the first of these keys, and the rest."""
    left_out, first = set(keys), list(record).index(keys[0])
    members = ["" if key in left_out else f"{_encode(key)}:{_encode(value)}" for key, value in record.items()]
    return ",".join(filter(None, members[:first])), ",".join(filter(None, members[first:]))


def _encode(value: Any) -> str:
    """The standard encoder cannot write a number as the text that it came as. Half a surrogate pair stays escaped."""
    if isinstance(value, dict):
        return f"{{{','.join([f'{_encode(key)}:{_encode(item)}' for key, item in value.items()])}}}"
    if isinstance(value, list):
        return f"[{','.join([item.decode() if type(item) is NumberText else _encode(item) for item in value])}]"
    return (value if isinstance(value, NumberText) else _plain(value).encode(errors="backslashreplace")).decode()


def _key_of_rows(document: Any) -> str | None:
    """In OpenAI's reply, and in pandas' orient="table", the rows are under one key of an object."""
    lists = (
        {key: value for key, value in document.items() if isinstance(value, list)} if isinstance(document, dict) else {}
    )
    keys = [key for key, value in lists.items() if value and isinstance(value[0], dict)]
    return keys[0] if len(keys) == 1 and not any(map(width_of, lists.values())) else None


def _object(pairs: list[tuple[str, Any]]) -> Record:
    if len(found := dict(pairs)) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {repeated!r} twice, and only one could be kept")
    return found


_DECODER = json.JSONDecoder(parse_float=str.encode, object_pairs_hook=_object)


def _values(part: Part) -> Iterator[tuple[str, Any, int]]:
    """Each value in the file, or each item of a list of rows, with its name and its size.

    The standard decoder takes one at a time from a buffer. The libraries that stream JSON rewrite its numbers.
    """
    is_json = inner_suffix(part.path) == ".json"
    opens_rows = re.compile(r"\[\s*[{\]\[]" if is_json else r"\[\s*[{\]]")  # A line of vectors is one row's sequence.
    text, at, line, item, expects = "", 0, 1, None, "value"
    with part.named_in_errors(), open_text(part.path) as file:
        while True:
            start, at = at, _SPACE.match(text, at).end()  # type: ignore[union-attr]  # It may be empty.
            line += text.count("\n", start, at)
            name = part.row_name(f"line {line}" if item is None else counted_from(0)(item))
            if len(text) - at < 4096 and (more := file.read(_READ_CHARACTERS)):
                text, at = text[at:] + more, 0
            elif item is None and at == len(text):
                return
            elif item is None and opens_rows.match(text, at):
                at, item, expects = at + 1, 0, "value or end"
            elif item is not None and expects != "value" and text.startswith("]", at):
                at, item, expects = at + 1, None, "value"
            elif expects == "comma or end":
                if not text.startswith(",", at):
                    raise ValueError(f"the list is cut off, or lacks a comma, before {name}")
                at, expects = at + 1, "value"
            else:
                limit = _LARGEST_DOCUMENT if is_json and item is None else _LARGEST_ROW
                try:
                    value, end = _DECODER.raw_decode(text, at)
                except json.JSONDecodeError as error:
                    may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
                    _check_size(name, text, at, error.pos if not may_be_cut else len(text), limit)
                    if not (may_be_cut and (more := file.read(max(_READ_CHARACTERS, len(text) - at)))):
                        found = text[error.pos : error.pos + 20]
                        raise ValueError(f"{name} is not valid JSON: {error.msg}, at {found!r}") from None
                    text, at = text[at:] + more, 0  # It doubles, so a long value is tried only a few times.
                    continue
                except RecursionError:
                    raise ValueError(f"{name} is nested too deeply") from None
                _check_size(name, text, at, end, limit)
                yield name, value, end - at
                line, at = line + text.count("\n", at, end), end
                item, expects = (None, "value") if item is None else (item + 1, "comma or end")


def _check_size(name: str, text: str, start: int, end: int, limit: int) -> None:
    commas, brackets = limit // _CHARACTERS_PER_COMMA, limit // _CHARACTERS_PER_BRACKET
    if end - start > brackets and (
        end - start > limit
        or text.count(",", start, end) > commas
        or text.count("[", start, end) + text.count("{", start, end) > brackets
    ):
        limits = f"{limit >> 20} MiB, {commas:,} values, or {brackets:,} lists and objects"
        raise ValueError(f"{name} has over {limits}; save smaller rows, one on each line")
