"""Reads a JSON document that holds one tensor, straight into NumPy and a piece at a time.

simdjson holds the GIL for as long as it parses, so a thread would not keep a large body from stopping the event loop.
The tensor's text is instead cut at commas. Each piece gets the brackets that make it a document, and is parsed in a
step of its own. What surrounds the tensor is the envelope, which is small and is parsed whole.
"""

import re
from array import array
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import orjson
import simdjson

from ..core.ticket import PAUSE, Steps, Ticket
from ..engine import Array
from ..errors import RequestError, too_large
from .messages import Body

# The keys that lead to a tensor. None stands for an item of a list.
Path = tuple[str | None, ...]

MAX_ENVELOPE_BYTES = 4 << 20
SHAPES = "send one vector, a list of vectors, or a list of such lists"
PIECE_BYTES = 1 << 18
# What the budget is charged: a float64 for each number, and for each list its length and the checks on that.
NUMBER_BYTES, _LIST_BYTES = 8, 24
_MAX_RANK = 3
_TOKENS_IN_A_STEP = 4096
# This matches a string, with its colon if it is a key, or a bracket. A string that never ends matches only once.
_TOKEN = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)(\s*+:)?|[\[\]{}]', re.DOTALL)
_NOT_A_NUMBER = re.compile(
    rb'[\[,]\s*+(?:(?P<kind>["{]|null|true|false)'
    rb"|(?P<not_finite>-?(?:NaN|nan|Infinity|inf)|-?[0-9.]{1,40}+[eE]\+?[0-9]{3,40}+)\s*+[,\]])"
)
_KINDS = {b'"': "a string", b"{": "an object", b"null": "null", b"true": "true or false", b"false": "true or false"}


class Tensor(NamedTuple):
    """Evenly nested lists of numbers. [[1, 2], [3]] has the values 1, 2, 3 and the lengths [2] and [2, 1]."""

    values: Array  # They are flat, in float64.
    lengths: list[Array]  # For each depth, this has the length of every list there.


def read_document(body: Body, path: Path, ticket: Ticket) -> Steps[tuple[Any, Tensor | None]]:
    """The envelope, which has an empty list in the tensor's place, and the tensor if there is a list at `path`."""
    start = yield from _find_list(body, path)
    if start is None:
        if len(body) > MAX_ENVELOPE_BYTES:
            where = ".".join(key or "0" for key in path)
            message = f'the first {MAX_ENVELOPE_BYTES} bytes of the body have no list of numbers at "{where}"'
            raise RequestError("wrong_key", message)
        return _parse(body), None
    reader = _TensorReader(body, start, ticket)
    while reader.read_piece():
        yield PAUSE
    if (size := start + len(body) - reader.position) > MAX_ENVELOPE_BYTES:
        raise too_large("JSON around the numbers", size, "the server", MAX_ENVELOPE_BYTES)
    return _parse(b"".join((body[:start], b"[]", body[reader.position :]))), reader.tensor()


def bytes_for_each_number(sample: bytes) -> float:
    """How long the numbers of a body are, judged by its start. With little to go on, it assumes Python's 20."""
    return (len(sample) + 20) / (sample.count(b",") + 1)


def _find_list(body: Body, path: Path) -> Steps[int | None]:
    """Where the first list at `path` opens."""
    keys: list[str | None] = []  # This has the latest key of each open object, and None for each open list.
    for count, token in enumerate(_TOKEN.finditer(body, 0, MAX_ENVELOPE_BYTES), 1):
        text, is_key = token.groups()
        if is_key:
            if 0 < len(keys) <= len(path):
                with suppress(ValueError):  # Parsing the envelope will refuse it.
                    keys[-1] = orjson.loads(text)
        elif token[0] == b"[":
            if len(keys) == len(path) and tuple(keys) == path:
                return token.start()
            keys.append(None)
        elif token[0] == b"{":
            keys.append("")
        elif not text:
            del keys[-1:]
        if count % _TOKENS_IN_A_STEP == 0:
            yield PAUSE
    return None


class _TensorReader:
    def __init__(self, body: Body, start: int, ticket: Ticket) -> None:
        self._body, self._ticket = body, ticket
        self.position = start
        self._depth = 0  # This many lists are open at `position`.
        self._values = bytearray()
        self._lengths: list[array[int]] = []

    def read_piece(self) -> bool:
        """Gives whether there is another."""
        window, cut, is_last = self._next_window()
        depth = 0 if is_last else self._depth + _count(b"[", window, cut) - _count(b"]", window, cut)
        if depth <= 0:
            cut, depth = window.rfind(b"]", 0, cut) + 1, 0
        opened = _count(b"[", window, cut)
        try:
            # A comma beside a bracket would be lost in the cut, and with it the fault.
            starts_badly = self._depth and window[:cut].lstrip()[:1] in (b"]", b"")
            if starts_badly or (depth and window[:cut].rstrip().endswith(b"[")):
                raise _not_json("a list is never closed, or a comma has no value on one side")
            piece = _parse(b"".join((b"[" * self._depth, memoryview(window)[:cut], b"]" * depth)))
            values = piece.as_buffer(of_type="d")
        except RequestError as error:
            raise self._what_is_not_a_number(window) or error from None
        except TypeError:
            raise self._what_is_not_a_number(window) or _uneven_nesting() from None
        self._ticket.hold(values.size + _LIST_BYTES * opened)
        self._values += memoryview(values)
        self._add_lengths(_lengths_by_depth(piece, self._depth + opened))
        self.position += cut + (depth > 0)
        self._depth = depth
        return depth > 0

    def tensor(self) -> Tensor:
        values = np.frombuffer(self._values, np.float64)
        lengths = [np.frombuffer(level, np.int64) for level in self._lengths]
        # Every item at one depth must be a list at the next, and those at the last depth must be all the numbers.
        if any(level.sum() != len(below) for level, below in zip(lengths, [*lengths[1:], values], strict=True)):
            raise _uneven_nesting()
        return Tensor(values, lengths)

    def _next_window(self) -> tuple[bytes, int, bool]:
        """The next bytes, where to cut them, and whether the tensor must end before that cut."""
        for size in (PIECE_BYTES, MAX_ENVELOPE_BYTES):
            window = bytes(self._body[self.position : self.position + size])
            # Neither of these can be inside a tensor, and one of them soon follows it.
            if ends := [found for found in (window.find(b'"'), window.find(b"}")) if found >= 0]:
                return window, min(ends), True
            if self.position + size >= len(self._body):
                return window, len(window), True
            if (comma := window.rfind(b",")) >= 0:
                return window, comma, False
        raise too_large("JSON between two numbers", len(window), "the server", MAX_ENVELOPE_BYTES)

    def _add_lengths(self, levels: list[list[int]]) -> None:
        """The lists that were open at the cut are both the last of the earlier pieces and the first of this one."""
        for depth, lengths in enumerate(levels):
            if depth == len(self._lengths):
                self._lengths.append(array("q"))
            if depth < self._depth:
                counted_twice = depth < self._depth - 1  # Its child was open at the cut too.
                self._lengths[depth][-1] += lengths.pop(0) - counted_twice
            self._lengths[depth].fromlist(lengths)

    def _what_is_not_a_number(self, window: bytes) -> RequestError | None:
        text = b"," + window if self._depth else window
        found = _NOT_A_NUMBER.search(text)
        if not found:
            return None
        indices = [level[-1] - 1 for level in self._lengths[: self._depth]]
        for mark in re.findall(rb"[\[\],]", text[: found.start() + 1]):
            if mark == b"[":
                indices.append(0)
            elif mark == b",":
                indices[-1] += 1
            else:
                indices.pop()
                if not indices:
                    return None  # It comes after the tensor.
        if found["not_finite"]:
            message = f"embeddings hold {found['not_finite'].decode()}; every value must be finite and fit in float32"
            return RequestError("non_finite_input", message)
        place = "".join(f"[{index}]" for index in indices[:8])
        return RequestError("wrong_type", f"embeddings{place} is {_KINDS[found['kind']]}; it must be a number")


def _count(character: bytes, text: bytes, stop: int) -> int:
    """NumPy does this several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8, stop) == character[0]))


def _lengths_by_depth(outer: Any, lists: int) -> list[list[int]]:
    """`lists` is how many lists there are in all, which tells when to stop without looking at any number."""
    levels, parents = [[len(outer)]], [outer]
    while sum(map(len, levels)) < lists:
        if len(levels) == _MAX_RANK:
            raise _uneven_nesting()
        parents = [child for parent in parents for child in parent]
        try:
            levels.append(list(map(len, parents)))
        except TypeError:
            raise _uneven_nesting() from None
    return levels


def _parse(text: Body) -> Any:
    try:
        return simdjson.Parser().parse(text)
    except (ValueError, RuntimeError) as error:
        if str(error).startswith("BIGINT"):
            raise RequestError("wrong_type", "an integer is too large for 64 bits; write it as a float") from None
        raise _not_json("it is not UTF-8" if isinstance(error, UnicodeError) else str(error)) from None


def _not_json(reason: str) -> RequestError:
    return RequestError("undecodable", f"the body is not valid JSON in UTF-8, or is cut off ({reason})")


def _uneven_nesting() -> RequestError:
    return RequestError("wrong_shape", f"embeddings are nested unevenly or too deep; {SHAPES}")
