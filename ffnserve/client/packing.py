"""Turns arrays, tensors and lists into rows for the wire, and results back into what was given."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..errors import InvalidRequestError

Array = NDArray[Any]
FLOAT32, BFLOAT16 = np.dtype("float32"), np.dtype(ml_dtypes.bfloat16)
WIRE_TYPES = {FLOAT32: "float32", np.dtype("float16"): "float16", BFLOAT16: "bfloat16"}


class Packed(NamedTuple):
    rows: Array  # [tokens, width], in the caller's type and perhaps in the caller's memory
    lengths: list[int]  # of each sequence
    restore: "Restore"


class Restore(Protocol):
    def __call__(self, rows: Array, pooled: bool = False) -> Any:
        """From [tokens, any width] or, if `pooled`, [sequences, any width], to the kind of thing that was given."""


def pack(x: Any, lengths: Any = None) -> Packed:
    """`lengths` are the real tokens of each padded sequence, or else they cut rows into sequences."""
    if isinstance(x, list | tuple) and _rank(x) > 2:
        parts = [pack(sequence) for sequence in x]
        if lengths is not None:
            counts = _checked_lengths(lengths, [len(part.rows) for part in parts])
            parts = [_unpadded(part, [count]) for part, count in zip(parts, counts, strict=True)]
        return pack_sequences(parts)
    array, convert = _as_array(x)
    if not array.ndim or (array.dtype.kind not in "fiu" and array.dtype != BFLOAT16):
        raise InvalidRequestError(f"embeddings must be numbers of rank 1 or more, not {array.dtype}", "wrong_type")
    axes = array.shape if array.shape == (0,) else array.shape[:-1]
    dtype = FLOAT32 if array.dtype.kind in "iu" else array.dtype

    def restore(rows: Array, pooled: bool = False) -> Any:
        rows = rows if rows.dtype.kind == "i" else rows.astype(dtype, copy=False)
        if not pooled:
            return convert(rows.reshape(*axes, rows.shape[1]))
        is_counted = len(axes) < 2 and (lengths is not None or not len(rows))
        shaped = rows if is_counted else rows.reshape(*axes[:-1], rows.shape[1])
        return convert(shaped[None])[0] if shaped.ndim == 1 else convert(shaped)

    sizes = [] if axes == (0,) else [math.prod(axes[-1:])] * math.prod(axes[:-1])
    packed = Packed(array.reshape(math.prod(axes), array.shape[-1]), sizes, restore)
    if lengths is None:
        return packed
    if len(axes) > 1:
        return _unpadded(packed, _checked_lengths(lengths, sizes))
    counts = _checked_lengths(lengths)
    if sum(counts) != len(packed.rows):
        message = f"lengths add up to {sum(counts)}, but there are {len(packed.rows)} tokens"
        raise InvalidRequestError(message, "wrong_length", 422)
    return packed._replace(lengths=counts)


def _checked_lengths(lengths: Any, sizes: list[int] | None = None) -> list[int]:
    counts = _as_array(lengths)[0]
    if counts.ndim != 1 or (counts.size and (counts.dtype.kind not in "iu" or counts.min() < 0)):
        raise InvalidRequestError("lengths must be a whole number of tokens for each sequence", "wrong_length", 422)
    if sizes is not None and (len(counts) != len(sizes) or (counts > sizes).any()):
        message = f"lengths must have one value for each of the {len(sizes)} sequences, and none above its size"
        raise InvalidRequestError(message, "wrong_length", 422)
    return list(map(int, counts))


def _unpadded(packed: Packed, lengths: list[int]) -> Packed:
    """The padding is not sent, and comes back as zeros."""
    if not packed.lengths:
        return packed
    is_real = (np.arange(packed.lengths[0]) < np.array(lengths)[:, None]).ravel()

    def restore(rows: Array, pooled: bool = False) -> Any:
        if pooled:
            return packed.restore(rows, True)
        padded = np.zeros((len(is_real), rows.shape[1]), rows.dtype)
        padded[is_real] = rows
        return packed.restore(padded)

    return Packed(packed.rows[is_real], lengths, restore)


def _rank(x: Any) -> int:
    if isinstance(x, list | tuple):
        return 1 + next((_rank(item) for item in x if not isinstance(item, list | tuple) or item), 2 if x else 0)
    return int(getattr(x, "ndim", 0))


def pack_sequences(parts: list[Packed]) -> Packed:
    filled = [part.rows for part in parts if len(part.rows)] or [parts[0].rows]
    if len(widths := {rows.shape[1] for rows in filled}) > 1:
        raise InvalidRequestError(f"the sequences have different widths: {sorted(widths)}", "wrong_width")
    dtype = filled[0].dtype if len({rows.dtype for rows in filled}) == 1 else FLOAT32

    def restore(rows: Array, pooled: bool = False) -> list[Any]:
        stop, counts = 0, [len(part.lengths if pooled else part.rows) for part in parts]
        return [part.restore(rows[stop : (stop := stop + n)], pooled) for part, n in zip(parts, counts, strict=True)]

    lengths = [length for part in parts for length in part.lengths or [0]]
    return Packed(np.concatenate([rows.astype(dtype, copy=False) for rows in filled]), lengths, restore)


def _as_array(x: Any) -> tuple[Array, Callable[[Array], Any]]:
    """The values, and the way back to the kind of thing that held them."""
    torch = sys.modules.get("torch")  # Whoever has a tensor has imported it.
    if torch and isinstance(x, torch.Tensor):

        def tensor(array: Array) -> Any:
            is_bfloat16 = array.dtype == BFLOAT16
            result = torch.from_numpy(array.view(np.int16)).view(x.dtype) if is_bfloat16 else torch.from_numpy(array)
            return result if x.is_cpu else result.to(x.device)

        if x.dtype == torch.bfloat16:
            return x.detach().view(torch.int16).numpy(force=True).view(BFLOAT16), tensor
        return x.numpy(force=True), tensor
    try:
        if not isinstance(x, list | tuple):
            return np.asarray(x), np.asarray
        if x and _rank(x[0]) and not isinstance(x[0], list | tuple):  # A list of vectors.
            vectors = [_as_array(vector) for vector in x]
            return np.stack([array for array, _ in vectors]), lambda rows: list(map(vectors[0][1], rows))
        return np.array(x), np.ndarray.tolist
    except ValueError as error:
        raise InvalidRequestError(f"the rows are uneven: {error}", "wrong_width") from None
