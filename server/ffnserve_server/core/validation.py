"""The checks on a request's rows. Nothing is queued until it has passed them."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ffnserve_ir.errors import quoted

from ..engine import Array
from ..errors import RequestError
from .plan import Plan
from .request import FLOAT32, Lengths

_SIGN_BIT = 0x8000


def all_finite(values: Array) -> bool:
    if values.itemsize == 2:
        return _all_halves_finite(values)
    # This takes one pass and no temporary. Squares of finite numbers can overflow, so only a finite sum settles it.
    return math.isfinite(np.vdot(values, values)) or bool(np.isfinite(values).all())


def _all_halves_finite(values: Array) -> bool:
    """NumPy has no fast arithmetic in 16 bits. As integers, infinity and NaN are the largest of each sign."""
    infinity = int(np.array(np.inf, values.dtype).view(np.uint16))
    positive, negative = values.view(np.int16).max(initial=0), values.view(np.uint16).max(initial=0)
    return bool(positive < infinity and negative < _SIGN_BIT | infinity)


def is_engine_ready(rows: Array, half_types: Collection[np.dtype[Any]]) -> bool:
    """Whether the engine can read these rows where they are."""
    flags = rows.flags
    return (rows.dtype is FLOAT32 or rows.dtype in half_types) and flags.aligned and flags.c_contiguous


def finite_rows(rows: Array, half_types: Collection[np.dtype[Any]]) -> Array:
    """[tokens, width] in any real type -> [tokens, width] as the engine reads it"""
    ready = rows
    if not is_engine_ready(rows, half_types):
        with np.errstate(over="ignore", invalid="ignore"):
            ready = np.require(rows, FLOAT32, ["C_CONTIGUOUS", "ALIGNED"])
    if not all_finite(ready):
        token, channel = divmod(int(np.isfinite(ready).argmin()), ready.shape[1])
        value = float(rows[token, channel])
        problem = "is too large for float32" if math.isfinite(value) else "is not finite"
        shown = "NaN" if math.isnan(value) else value
        raise RequestError("non_finite_input", f"token {token} has {shown} at index {channel}, which {problem}")
    return ready


def sequence_lengths(plan: Plan, tokens: int, given: Lengths) -> Sequence[int] | None:
    """The lengths of the sequences that are not empty, or None if the model treats each row alone."""
    lengths = np.asarray([tokens] if given is None else given, np.int64)
    if lengths.sum() != tokens:
        raise RequestError("wrong_length", f"lengths add up to {lengths.sum()}, but there are {tokens} tokens")
    if not plan.is_sequence:
        return None
    low, high = plan.manifest.min_length, plan.manifest.max_length
    is_checked = (lengths > 0) | (plan.is_pooled and given is not None)  # An empty sequence has nothing to pool.
    if high and (wrong := is_checked & ((lengths < low) | (lengths > high))).any():
        index = wrong.argmax()
        limit = f"exactly {high}" if low == high else f"at most {high}" if lengths[index] > high else f"at least {low}"
        message = f"sequence {index} has {lengths[index]} tokens; model {quoted(plan.model_name)} takes {limit}"
        raise RequestError("wrong_length", message)
    return lengths[lengths > 0].data
