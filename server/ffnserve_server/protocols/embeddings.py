"""A request's tensor, whatever its encoding: from the caller's layout to the engine's rows, and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.batch import all_finite
from ..engine import Array
from ..errors import RequestError, quoted

FLOAT32 = np.dtype("float32")


class Expected(NamedTuple):
    """The width that rows must have, and whose it is."""

    model: str
    width: int

    def __str__(self) -> str:
        return f"model {quoted(self.model)} takes {self.width}"

    def refusal(self, found: int) -> RequestError:
        return RequestError("wrong_width", f"embeddings have width {found}; {self}")


class Embeddings:
    __slots__ = ("_real", "axes", "dtype", "rows", "sizes")

    def __init__(
        self, rows: Array, axes: tuple[int, ...], dtype: np.dtype[Any], sizes: list[int] | None = None
    ) -> None:
        self.rows = rows  # [tokens, width], in the type that was sent
        self.axes = axes  # the caller's shape, without the width
        self.dtype = dtype  # of the reply
        self.sizes = sizes  # of each sequence in a JSON list of them
        self._real: Array | None = None

    @classmethod
    def of(cls, array: Array, expected: Expected) -> "Embeddings":
        """[width], [tokens, width] or [sequences, tokens, width]"""
        width = expected.width
        if not 1 <= array.ndim <= 3:
            raise RequestError("wrong_shape", f"embeddings have rank {array.ndim}; send rank 1, 2 or 3")
        if array.shape == (0,):
            array = array.reshape(0, width)
        if array.shape[-1] != width:
            raise expected.refusal(array.shape[-1])
        dtype = FLOAT32 if array.dtype.kind in "iu" else array.dtype.newbyteorder("=")
        return cls(array.reshape(-1, width), array.shape[:-1], dtype)

    def unpack(self, lengths: Sequence[int] | None) -> tuple[Array, Sequence[int]]:
        """The real rows, as finite float32 [tokens, width], and the length of each sequence among them."""
        rows, sizes = self.rows, self.sizes
        if len(self.axes) == 2:
            sizes = [self.axes[1]] * self.axes[0] if len(rows) else None
        if lengths is None:
            lengths = sizes or (len(rows),)
        elif sizes is not None:
            if len(lengths) != len(sizes) or any(length > size for length, size in zip(lengths, sizes, strict=True)):
                raise RequestError(
                    "wrong_length",
                    f"lengths must have one value for each of the {len(sizes)} sequences, and none above its size",
                )
            self._real = np.concatenate([np.arange(size) < length for length, size in zip(lengths, sizes, strict=True)])
            rows = rows[self._real]
        elif sum(lengths) != len(rows):
            raise RequestError("wrong_length", f"lengths add up to {sum(lengths)}, but there are {len(rows)} tokens")
        ready = rows if rows.dtype is FLOAT32 and rows.flags.aligned and rows.flags.c_contiguous else _as_float32(rows)
        if not all_finite(ready):
            token, channel = divmod(int(np.isfinite(ready).argmin()), ready.shape[1])
            value = float(rows[token, channel])
            problem = "is too large for float32" if np.isfinite(value) else "is not finite"
            shown = "NaN" if np.isnan(value) else value
            raise RequestError("non_finite_input", f"token {token} has {shown} at index {channel}, which {problem}")
        return ready, lengths

    def pack(self, output: Array) -> Array:
        """The real rows' results [tokens, width] -> a row for each that was sent, in the reply's type."""
        if self.dtype is not FLOAT32:
            with np.errstate(over="ignore"):
                output = output.astype(self.dtype, copy=False)
            if self.dtype.itemsize < 4 and not np.isfinite(output).all():
                raise RequestError("non_finite_result", f"the result is too large for {self.dtype}; send float32")
        return self.with_padding(output)

    def with_padding(self, output: Array) -> Array:
        if self._real is None:
            return output
        padded = np.zeros((len(self._real), output.shape[1]), output.dtype)
        padded[self._real] = output
        return padded

    def shaped(self, rows: Array) -> Array | list[Array]:
        """[tokens, width] -> the caller's layout"""
        if self.sizes is None:
            return rows.reshape(*self.axes, rows.shape[1])
        stop = 0
        return [rows[stop : (stop := stop + size)] for size in self.sizes]


def _as_float32(rows: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.require(rows, FLOAT32, ["C_CONTIGUOUS", "ALIGNED"])
