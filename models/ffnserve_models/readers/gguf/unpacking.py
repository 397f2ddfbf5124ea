"""Takes ggml's quantised blocks apart into codes and scales. No value changes.

Each function takes bytes, [outputs, blocks, bytes in a block], and names a block's fields in their stored order.
"""

from collections.abc import Callable

import numpy as np

from ffnserve_ir.matrix import Array, StoredMatrix


def _fields(blocks: Array, *sizes: int) -> list[Array]:
    return np.split(blocks, np.cumsum(sizes[:-1]), axis=-1)


def _half(field: Array) -> Array:
    return np.ascontiguousarray(field).view("<f2")[..., 0]


def _planes(field: Array, bits: int, run: int) -> Array:
    """In each run of bytes, the lowest `bits` of every byte come first, then the next `bits` of each, and so on."""
    runs, shifts = field.reshape(*field.shape[:2], -1, 1, run), np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (runs >> shifts & (1 << bits) - 1).reshape(*field.shape[:2], -1)


def _matrix(kind: str, codes: Array, scales: Array, **more: Array) -> StoredMatrix:
    return StoredMatrix.of_codes(kind, codes.reshape(len(codes), -1), scales, block=codes.shape[-1], **more)


def _q8_0(blocks: Array) -> StoredMatrix:
    scale, signed = _fields(blocks, 2, 32)
    return _matrix("int8", signed ^ 128, _half(scale))


def _q4_0(blocks: Array, kind: str = "int4") -> StoredMatrix:
    scale, codes = _fields(blocks, 2, 16)
    return _matrix(kind, _planes(codes, 4, 16), _half(scale))


def _q4_1(blocks: Array) -> StoredMatrix:
    scale, offset, codes = _fields(blocks, 2, 2, 16)
    return _matrix("int4", _planes(codes, 4, 16), _half(scale), offsets=_half(offset))


def _q5_0(blocks: Array) -> StoredMatrix:
    scale, high, low = _fields(blocks, 2, 4, 16)
    return _matrix("int5", _planes(low, 4, 16) | _planes(high, 1, 1) << 4, _half(scale))


def _q5_1(blocks: Array) -> StoredMatrix:
    scale, offset, high, low = _fields(blocks, 2, 2, 4, 16)
    return _matrix("int5", _planes(low, 4, 16) | _planes(high, 1, 1) << 4, _half(scale), offsets=_half(offset))


def _q2_k(blocks: Array) -> StoredMatrix:
    factors, codes, scale, minimum = _fields(blocks, 16, 64, 2, 2)
    return _matrix("int2", _planes(codes, 2, 32), _half(scale), offsets=-_half(minimum), factors=factors)


def _q3_k(blocks: Array) -> StoredMatrix:
    high, low, low_factors, high_factors, scale = _fields(blocks, 32, 64, 8, 4, 2)
    factors = (_planes(low_factors, 4, 8) | _planes(high_factors, 2, 4) << 4).view(np.int8) - 32
    return _matrix("int3", _planes(low, 2, 32) | _planes(high, 1, 32) << 2, _half(scale), factors=factors)


def _factor_pairs(field: Array) -> Array:
    """Eight 6-bit factors of the scale and eight of the offset, in 12 bytes -> a pair in each uint16"""
    heads, tails = _fields(field, 8, 4)
    first, last = heads & 63, _planes(tails, 4, 4) | heads >> 6 << 4
    of_scale, of_offset = (np.concatenate([first[..., i : i + 4], last[..., i : i + 4]], -1) for i in (0, 4))
    pairs: Array = of_scale | of_offset.astype(np.uint16) << 8
    return pairs


def _q4_k(blocks: Array) -> StoredMatrix:
    scale, minimum, factors, codes = _fields(blocks, 2, 2, 12, 128)
    return _matrix("int4", _planes(codes, 4, 32), _half(scale), offsets=-_half(minimum), factors=_factor_pairs(factors))


def _q5_k(blocks: Array) -> StoredMatrix:
    scale, minimum, factors, high, low = _fields(blocks, 2, 2, 12, 32, 128)
    codes = _planes(low, 4, 32) | _planes(high, 1, 32) << 4
    return _matrix("int5", codes, _half(scale), offsets=-_half(minimum), factors=_factor_pairs(factors))


def _q6_k(blocks: Array) -> StoredMatrix:
    low, high, factors, scale = _fields(blocks, 128, 64, 16, 2)
    return _matrix("int6", _planes(low, 4, 64) | _planes(high, 2, 32) << 4, _half(scale), factors=factors.view(np.int8))


def _iq4_xs(blocks: Array) -> StoredMatrix:
    scale, high_factors, low_factors, codes = _fields(blocks, 2, 2, 4, 128)
    factors = (_planes(low_factors, 4, 1) | _planes(high_factors, 2, 1) << 4).view(np.int8) - 32
    return _matrix("iq4", _planes(codes, 4, 16), _half(scale), factors=factors)


def _mxfp4(blocks: Array) -> StoredMatrix:
    exponent, codes = _fields(blocks, 1, 16)
    return _matrix("mxfp4", _planes(codes, 4, 16), exponent[..., 0])


UNPACKERS: dict[str, Callable[[Array], StoredMatrix]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": lambda blocks: _q4_0(blocks, "iq4"),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
