"""Loads a vector of a slice's weights, scales or zeros, and widens it in registers."""

from ..codegen.code import Code
from ..codegen.values import F16, F32, I8, I16, I32, Pointer, Value
from .packing import Layout


def _from_fp16(code: Code, halves: Value) -> Value:
    if code.target.converts_fp16:
        return halves.viewed(F16).to(F32)
    # With its sign, exponent and fraction moved into place, the float is too small by the difference in bias.
    return ((halves.to(I32) << 13) & ~(7 << 28)).viewed(F32) * 2.0**112


def float_weights(code: Code, layout: Layout, slice_: Pointer, number: int, place: Value | int) -> Value:
    """The float32 weights in one vector of a slice, for the input at this place in each word."""
    if layout.format.name == "fp16":
        return _from_fp16(code, (slice_.viewed(I16) + number * layout.lanes).load(layout.lanes))
    words = (slice_.viewed(I32) + number * layout.lanes).load(layout.lanes)
    if layout.format.name == "bf16":  # It is the top half of a float32.
        low, high = words << 16, words & -(1 << 16)
        words = (low, high)[place] if isinstance(place, int) else low.where(place.equals(0), high)
    return words.viewed(F32)


def code_values(code: Code, layout: Layout, words: Value, place: int, zeros: Value) -> Value:
    bits, exponent_bits = layout.format.bits, layout.format.exponent_bits
    if not exponent_bits:
        return ((words >> (place * bits)) & ((1 << bits) - 1)).to(F32) - zeros
    # The sign goes to the top, and the rest to where an fp16's exponent ends. Subnormal numbers then come out right.
    spare = 5 - exponent_bits
    moved = (words << (16 - bits * (place + 1))).signed_shift(spare)
    return _from_fp16(code, moved & (-(1 << 15) | ((1 << (bits - 1)) - 1) << (16 - bits - spare)))


def shortfall(layout: Layout) -> float:
    """Read as an fp16, a smaller float is too small by this factor: the difference between their exponents' biases."""
    return 2.0 ** (16 - 2 ** (layout.format.exponent_bits - 1)) if layout.format.exponent_bits else 1.0


def scales_of(code: Code, layout: Layout, slice_: Pointer, number: int) -> Value:
    """One vector of a slice's scales, in float32."""
    scale_type = layout.format.scale_type
    start = (slice_ + layout.offset("scales")).viewed({1: I8, 2: I16, 4: F32}[scale_type.itemsize])
    stored = (start + number * code.lanes).load(code.lanes)
    if scale_type.name == "uint8":  # The least of these powers of two is a subnormal float.
        return (stored.to(I32, signed=False) << 23).apply("smax", 1 << 22).viewed(F32)
    if scale_type.name == "bfloat16":
        return (stored.to(I32) << 16).viewed(F32)
    return _from_fp16(code, stored) if scale_type.name == "float16" else stored


def zeros_of(code: Code, layout: Layout, slice_: Pointer, number: int) -> Value:
    if layout.format.zero is not None:
        return code.constant(layout.format.zero, I32, code.lanes)
    start = slice_.viewed(I8) + layout.offset("zeros")
    return (start + number * code.lanes).load(code.lanes).to(I32, signed=False)
