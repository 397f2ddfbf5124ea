"""About how much memory a request will need, judged before its body has arrived. The budget reserves that much."""

from . import json_reading, json_writing

# A reading has an index and a value. Each is in the engine's output, in a copy of its own, and in text.
_READING_BYTES = 2 * (8 + json_writing.NUMBER_BYTES)


def for_json(size: int, sample: bytes, d_in: int, output_row_bytes: int) -> int:
    """The body, its numbers as parsed and in float32, and the output."""
    numbers = size / json_reading.bytes_for_each_number(sample)
    return size + int(numbers * (json_reading.NUMBER_BYTES + 4 + output_row_bytes / d_in))


def for_binary(size: int, item_size: int, d_in: int, output_row_bytes: int) -> int:
    """The body, a copy in float32 if it has another type, and the output."""
    numbers = size // item_size
    return size + (0 if item_size == 4 else 4 * numbers) + numbers // d_in * output_row_bytes


def json_row(d_out: int, number_bytes: int = json_writing.NUMBER_BYTES) -> int:
    """The engine's float32, and then its text."""
    return d_out * (4 + number_bytes) + json_writing.LIST_BYTES


def binary_row(d_out: int, item_size: int) -> int:
    return d_out * (4 if item_size == 4 else 4 + item_size)


def reading_row(count: int) -> int:
    return count * _READING_BYTES
