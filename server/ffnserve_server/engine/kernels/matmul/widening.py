"""Loads one vector of a slice's weights, codes or scales, and widens it in registers."""

from typing import NamedTuple, Self

import numpy as np

from ffnserve_ir.bit_packing import chunk_codes, planes_of
from ffnserve_ir.weight_formats import WeightFormat

from ..codegen.code import Code
from ..codegen.instructions import look_up_bytes
from ..codegen.values import F16, F32, I8, I16, I32, Pointer, Type, Value
from .packing import Layout

Index = Value | int
# Read as an fp16, an fp8 is too small by this factor: the difference between their exponents' biases.
_FP8_SHORTFALL = 2.0**8


class Levels(NamedTuple):
    """A table in small integers: table[code] = (bytes[code] + lowest) * unit."""

    bytes: tuple[int, ...]
    lowest: int
    unit: float

    @classmethod
    def of(cls, weight_format: WeightFormat) -> Self:
        unit = 0.5 if (weight_format.table % 1).any() else 1.0
        integers = (weight_format.table / unit).astype(int)
        return cls(tuple((integers - integers.min()).tolist()), int(integers.min()), unit)


class Column(NamedTuple):
    """One vector's worth of a slice's outputs."""

    code: Code
    layout: Layout
    slice: Pointer
    number: Index  # of the vector, in its panel

    def weights(self, word: Index, place: Index) -> Value:
        """In float32, for the input at this place in a word."""
        form = self.layout.format
        values = self.unscaled(word, place)
        if not form.is_quantised:
            return values
        scale, offset = self.scale_and_offset(word * self.layout.word_inputs // form.group)
        return values * scale if offset is None else values.fma(scale, offset)

    def unscaled(self, word: Index, place: Index) -> Value:
        code, form = self.code, self.layout.format
        if self.layout.is_integer:
            quads = self.layout.word_inputs // 4
            levels = self.quad(word * quads + place % quads) >> _shift(place // quads * 8, I32)
            return ((levels & 255) + Levels.of(form).lowest).to(F32)
        words = self._load("words", word)
        if form.name == "fp8":
            return _from_fp8(code, words << _shift(place * -8 + 8, I16))
        if form.name == "bf16":  # It is the top half of a float32.
            low, high = words << 16, words & -(1 << 16)
            words = (low, high)[place] if isinstance(place, int) else low.where(place.equals(0), high)
        return _from_fp16(code, words) if form.name == "fp16" else words.viewed(F32)

    def quad(self, number: Index, first_word: Index = 0) -> Value:
        """Four inputs' levels, a byte each. `number` counts from the chunk that starts at `first_word`."""
        bits, levels = self.layout.format.bits, Levels.of(self.layout.format)
        chunk_quads, fields = chunk_codes(bits) // 4, []
        start, number = first_word + number // chunk_quads * (chunk_quads * bits // 8), number % chunk_quads
        for plane in planes_of(bits):
            words = self._load("words", start + plane.first_word + number // plane.quads)
            words = words if plane.bits == 8 else (words >> _shift(number % plane.quads * plane.bits, I32)) & plane.mask
            fields.append(words << plane.low_bit)
        codes = fields[0] if len(fields) == 1 else fields[0] | sum(fields[2:], fields[1])
        is_linear = levels.bytes == tuple(range(1 << bits))
        return codes if is_linear else look_up_bytes(self.code, levels.bytes, codes)

    def scale_and_offset(self, group: Index) -> tuple[Value, Value | None]:
        """A weight of this group is its `unscaled` value times the scale, plus any offset."""
        form = self.layout.format
        scale, offset = self._floats("scales"), self._floats("offsets") if form.offset == "offsets" else None
        if form.factor_type:
            factors = self._load("factors", group)
            if offset:
                half, factors = 4 * form.factor_type.itemsize, factors.to(I32, signed=False)
                scale, offset = scale * (factors & ((1 << half) - 1)).to(F32), offset * (factors >> half).to(F32)
            elif form.name == "nvfp4":
                scale = scale * (_from_fp8(self.code, factors.to(I16) << 8) * _FP8_SHORTFALL)
            else:
                scale = scale * factors.to(I32).to(F32)
        if form.offset == "zeros":
            offset = scale * (scale.like(form.middle) - self._load("zeros").to(I32, signed=False).to(F32))
        unit = Levels.of(form).unit if self.layout.is_integer else _FP8_SHORTFALL
        return scale if unit == 1 else scale * unit, offset

    def _floats(self, field: str) -> Value:
        stored, name = self._load(field), self.layout.format.scale_type.name
        if name == "uint8":  # The least of these powers of two is a subnormal float.
            return (stored.to(I32, signed=False) << 23).apply("smax", 1 << 22).viewed(F32)
        if name == "bfloat16":
            return (stored.to(I32) << 16).viewed(F32)
        return _from_fp16(self.code, stored) if name == "float16" else stored.viewed(F32)

    def _load(self, field: str, row: Index = 0) -> Value:
        """As integers of their stored size."""
        layout = self.layout
        element = {1: I8, 2: I16, 4: I32}[np.dtype(layout.slice_type[field]).base.itemsize]
        start = (self.slice + layout.offset(field)).viewed(element)
        return (start + self.number * layout.lanes + row * layout.width).load(layout.lanes)


def _shift(bits: Index, element: Type) -> Index:
    return bits if isinstance(bits, int) else bits.to(element)


def _from_fp16(code: Code, halves: Value) -> Value:
    if code.target.converts_fp16:
        return halves.viewed(F16).to(F32)
    # With its sign, exponent and fraction moved into place, the float is too small by the difference in bias.
    return ((halves.to(I32) << 13) & ~(7 << 28)).viewed(F32) * 2.0**112


def _from_fp8(code: Code, high_bytes: Value) -> Value:
    """The sign stays at the top, and the rest goes to where an fp16's exponent ends. Subnormals then come out right."""
    return _from_fp16(code, high_bytes.signed_shift(1) & (-(1 << 15) | 0x7F << 7))
