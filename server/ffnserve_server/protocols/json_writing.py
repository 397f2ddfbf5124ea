"""Writes arrays as JSON, a piece at a time, since orjson holds the GIL for as long as it writes."""

import math

import numpy as np
import orjson

from ..core.ticket import PAUSE, Steps
from ..engine import Array
from .messages import Body

# This is the longest that a float32 and a float64 get, each with its comma.
NUMBER_BYTES, FLOAT64_NUMBER_BYTES = 18, 25
LIST_BYTES = 2  # A list adds its two brackets.
NUMBERS_IN_A_STEP = 1 << 15
_SEQUENCES_IN_A_STEP = 1 << 11


def write_array(array: Array, chunks: list[Body]) -> Steps[None]:
    """Appends an array of any rank to `chunks`."""
    numbers_in_an_item = math.prod(max(axis, 1) for axis in array.shape[1:])
    if len(array) * numbers_in_an_item <= NUMBERS_IN_A_STEP:
        chunks.append(_dump(array))
        return
    count = NUMBERS_IN_A_STEP // numbers_in_an_item
    for start in range(0, len(array), count or 1):
        chunks.append(b"," if start else b"[")
        if count:
            chunks.append(_dump_items(array[start : start + count]))
        else:
            yield from write_array(array[start], chunks)
        yield PAUSE
    chunks.append(b"]")


def write_sequences(rows: Array, sizes: Array, chunks: list[Body]) -> Steps[None]:
    """Appends `rows` [tokens, width] to `chunks`, as a list of one or more sequences that have these sizes."""
    first = row = 0
    while first < len(sizes):
        chunks.append(b"," if first else b"[")
        if first:
            yield PAUSE
        ends = np.cumsum(sizes[first : first + _SEQUENCES_IN_A_STEP])
        count = int(np.count_nonzero(ends * rows.shape[1] <= NUMBERS_IN_A_STEP))
        stops = (row + ends[: count or 1]).tolist()
        sequences = [rows[start:stop] for start, stop in zip([row, *stops], stops, strict=False)]
        if count:
            chunks.append(_dump_items(sequences))
        else:
            yield from write_array(sequences[0], chunks)
        first, row = first + len(sequences), stops[-1]
    chunks.append(b"]")


def _dump(value: Array | list[Array]) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def _dump_items(items: Array | list[Array]) -> bytes:
    """Their JSON, without the brackets around them."""
    return _dump(items)[1:-1]
