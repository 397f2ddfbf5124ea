"""A request's tensor, whatever its encoding: from the caller's layout to the service's rows, and back."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ffnserve_ir.errors import quoted

from ..core.plan import Plan
from ..core.request import FLOAT32, Lengths
from ..core.ticket import Steps, Ticket
from ..core.validation import all_finite
from ..engine import Array
from ..errors import RequestError, wrong_width
from .json_writing import write_array, write_sequences
from .messages import Body


class Expected(NamedTuple):
    """The width that rows must have, and whose it is."""

    model: str
    width: int

    def __str__(self) -> str:
        return f"model {quoted(self.model)} takes {self.width}"


class Embeddings:
    __slots__ = ("_real", "axes", "dtype", "sizes", "tokens", "values")

    def __init__(self, values: Array, axes: tuple[int, ...], dtype: np.dtype[Any], sizes: Array | None = None) -> None:
        self.values = values  # They have rank 1 to 3, and the type that was sent.
        self.axes = axes  # This is the caller's shape, without the width.
        self.dtype = dtype  # This is the type of the reply.
        self.sizes = sizes  # A JSON list of sequences has these tokens in each.
        self.tokens = math.prod(axes)  # Padding counts here.
        self._real: Array | None = None  # If there is padding, this is true for the other rows.

    @classmethod
    def of(cls, array: Array, expected: Expected) -> "Embeddings":
        """[width], [tokens, width] or [sequences, tokens, width]"""
        if not 1 <= array.ndim <= 3:
            raise RequestError("wrong_shape", f"embeddings have rank {array.ndim}; send rank 1, 2 or 3")
        if array.shape == (0,):
            array = array.reshape(0, expected.width)
        if array.shape[-1] != expected.width:
            raise wrong_width(array.shape[-1], *expected)
        dtype = FLOAT32 if array.dtype.kind in "iu" else array.dtype.newbyteorder("=")
        return cls(array, array.shape[:-1], FLOAT32 if dtype == FLOAT32 else dtype)

    @property
    def sequences(self) -> int:
        """How many sequences the caller's layout marks off."""
        if self.sizes is not None:
            return len(self.sizes)
        return self.axes[0] if len(self.axes) == 2 else 0

    def unpack(self, lengths: Lengths, ticket: Ticket) -> Steps[tuple[Array, Lengths]]:
        """The real rows [tokens, width], and the lengths of their sequences. `lengths` is the caller's option."""
        values, sizes = self.values, self.sizes
        if values.ndim == 2 and sizes is None:
            return values, lengths
        if not values.flags.c_contiguous:
            ticket.hold(values.nbytes)
        rows: Array = yield from ticket.compute(values.nbytes, values.reshape, (-1, values.shape[-1]))
        if values.ndim == 3 and self.tokens:
            sizes = np.broadcast_to(self.axes[1], self.axes[0])
        if sizes is None:
            return rows, lengths
        ticket.hold(8 * len(sizes))
        if lengths is None:
            return rows, sizes
        ticket.hold(rows.nbytes + len(rows))
        rows = yield from ticket.compute(rows.nbytes, self._without_padding, rows, sizes, lengths)
        return rows, lengths

    def reply(self, plan: Plan, lengths: Lengths) -> "Embeddings":
        """The layout of the reply. It is the request's or, once pooled, that without the axis of the tokens."""
        if not plan.is_pooled:
            return self
        if lengths is None and not self.sequences:
            return Embeddings(self.values, () if self.tokens else (0,), self.dtype)
        if not self.tokens and self.sequences:
            raise RequestError("wrong_length", f"the sequences are empty, and model {quoted(plan.model_name)} pools")
        return Embeddings(self.values, (self.sequences if lengths is None else len(lengths),), self.dtype)

    def copied_bytes(self, width: int) -> int:
        """The memory that `pack` takes, for results of this width."""
        return self.tokens * width * ((self.dtype is not FLOAT32) + (self._real is not None)) * self.dtype.itemsize

    def pack(self, output: Array) -> Array:
        """The real rows' results [tokens, width] -> a row for each that was sent, in the reply's type"""
        if output.dtype != self.dtype:
            with np.errstate(over="ignore"):
                output = output.astype(self.dtype)
            if self.dtype.itemsize < 4 and not all_finite(output):
                raise RequestError("non_finite_result", f"the result is too large for {self.dtype}; send float32")
        return self.with_padding(output)

    def with_padding(self, output: Array) -> Array:
        if self._real is None:
            return output
        padded = np.zeros((len(self._real), output.shape[1]), output.dtype)
        padded[self._real] = output
        return padded

    def write_json(self, rows: Array, chunks: list[Body]) -> Steps[None]:
        """Appends `rows` [tokens, width] to `chunks`, in the caller's layout."""
        if self.sizes is not None:
            return write_sequences(rows, self.sizes, chunks)
        return write_array(rows.reshape(*self.axes, rows.shape[1]), chunks)

    def _without_padding(self, rows: Array, sizes: Array, lengths: Sequence[int] | Array) -> Array:
        if len(lengths) != len(sizes) or (sizes < lengths).any():
            raise RequestError(
                "wrong_length",
                f"lengths must have one value for each of the {len(sizes)} sequences, and none above its size",
            )
        runs = np.column_stack([lengths, sizes - lengths]).ravel()  # Real rows and padding take turns.
        self._real = np.repeat(np.tile([True, False], len(sizes)), runs)
        real_rows: Array = rows[self._real]
        return real_rows
