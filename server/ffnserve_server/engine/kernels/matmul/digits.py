"""Turns a product's inputs into integers, for matrices whose codes are integers too.

Each group of a row's inputs is scaled to integers of 24 bits, which is as many as a float32 has, and those are split
into the signed digits that the target can multiply. The integer products are exact, so every target gives the same
sums. A lower precision scales to 16 bits. An outlier would leave its group's other inputs too few bits, so it is left
out here, and multiplied as a float.
"""

from typing import NamedTuple, Self

from ffnserve_ir.bit_packing import quad_order

from ..activations import MAGNITUDE_BITS, propagate_nan
from ..codegen.code import Code
from ..codegen.step import Rows, Tasks
from ..codegen.target import Target
from ..codegen.values import F32, I8, I16, I32, I64, Pointer, Value
from .packing import Layout
from .sparse import list_above
from .widening import Levels

_MOST_INPUTS = 32
_SMALLEST_SCALE = 2.0**-126  # Below this, a float32 has no finite inverse.
_FRACTION_BITS = 23
# An outlier is 2 to this power times the geometric mean of its row, and is one of the row's few largest inputs.
_OUTLIER_BITS = 8
# With AVX2, bytes' products are summed in 16 bits. Past this level those fill up so soon that 16-bit digits are faster.
_MOST_SUMMED_LEVEL = 63


class Digits(NamedTuple):
    """A group is stored as each digit's words in turn, lowest first, and then as three more words."""

    inputs: int  # in a group
    bits: int
    parts: int  # the digits of each input
    peak: int  # The largest input of a group is scaled to at most this.
    is_signed: bool  # Whether levels are made signed, by taking 128 from them

    @classmethod
    def fitting(cls, layout: Layout, target: Target, rounds: bool) -> Self:
        highest = max(Levels.of(layout.format).bytes)
        bits = 8 if target.sums_bytes or (target.lanes > 4 and highest <= _MOST_SUMMED_LEVEL) else 16
        whole = 16 if rounds else 24
        is_signed = bits == 8 and target.is_arm and highest > 127
        return cls(min(layout.format.group, _MOST_INPUTS), bits, -(-whole // bits), 127 << (whole - 8), is_signed)

    @property
    def digit_words(self) -> int:
        return self.inputs * self.bits // 32

    @property
    def words(self) -> int:
        return self.parts * self.digit_words + 3

    def extras(self, group: Pointer) -> tuple[Pointer, Pointer, Pointer]:
        """Its scale, its inputs' sum, and what its integer sum of products starts at."""
        end = group.viewed(F32) + self.parts * self.digit_words
        return end, end + 1, (end + 2).viewed(I32)


def outlier_capacity(inputs: int) -> int:
    return 4 + inputs // 128


def split_inputs(
    code: Code, tasks: Tasks, x: Rows, split: Rows, outliers: Rows, layout: Layout, digits: Digits
) -> None:
    """A task is a row. `split` may have groups past the row's end, which become zeros."""
    size, levels = digits.inputs, Levels.of(layout.format)
    lowest = levels.lowest + 128 * digits.is_signed
    # With the sum of a group's sizes scaled to this, its products cannot overflow.
    most_in_all = (2**31 - 2**16) // max(-levels.lowest, max(levels.bytes) + levels.lowest)
    order = quad_order(layout.format.bits, size)
    order = order if digits.bits == 8 else order.reshape(-1, 2, 2).transpose(0, 2, 1).ravel()
    last_group = code.array(F32, max(size, code.lanes))
    for token in code.range(tasks.first, tasks.last):
        limit = _list_outliers(code, x.at(token), x.width, outliers.at(token), outliers.width)
        for group in code.range(0, split.width // digits.words):
            source = code.variable(code.address(x.at(token) + group * size))
            with code.when((group + 1) * size > x.width):
                for start in range(0, size, code.lanes):
                    (last_group + start).store(code.span_at(group * size + start, x.width).load(x.at(token)))
                source.set(code.address(last_group))
            values = code.pointer(source, F32).load(size)
            # As integers, NaN is above infinity and that is above any number, so the scale passes an overflow on.
            values = values.like(0).where((values.viewed(I32) & MAGNITUDE_BITS) > limit, values)
            sizes = values.viewed(I32) & MAGNITUDE_BITS
            peak = sizes.fold("smax").viewed(F32)
            scale = peak * (1 / digits.peak) + _SMALLEST_SCALE
            if digits.peak * size > most_in_all:
                least = (sizes.viewed(F32) * (1 / most_in_all)).fold("add")
                scale = least.where(least > scale, scale)
            scaled = values * (code.constant(1, F32) / scale)
            integers = (scaled + scaled.like(0.5).apply("copysign", scaled)).to(I32)
            target, total = split.at(token) + group * digits.words, integers.fold("add")
            _store_digits(integers.shuffled(order.tolist()), target, digits)
            extras = propagate_nan(peak, scale), total.to(F32) * scale, total * lowest
            for place, extra in zip(digits.extras(target), extras, strict=True):
                place.store(extra)


def _store_digits(integers: Value, target: Pointer, digits: Digits) -> None:
    for number in range(digits.parts):
        (target + number * digits.digit_words).store(integers.to(I8 if digits.bits == 8 else I16))
        integers = (integers + (1 << (digits.bits - 1))).signed_shift(digits.bits)


def _list_outliers(code: Code, row: Pointer, width: Value, listed: Pointer, room: Value) -> Value:
    """Gives the bits of the size past which an input is listed. A mean of exponents stands for the geometric mean."""
    exponents, counts, peaks = (code.variable(code.constant(0, I32, code.lanes)) for _ in range(3))
    for span in code.spans(width):
        sizes = span.load(row.viewed(I32)) & MAGNITUDE_BITS
        exponents.set(exponents + (sizes >> _FRACTION_BITS))
        counts.set(counts + sizes.apply("smin", 1))
        peaks.set(peaks.apply("smax", sizes))
    mean = exponents.fold("add").to(I64) // counts.fold("add").to(I64).apply("smax", 1)
    exponent, limit = code.variable(mean + _OUTLIER_BITS), code.variable(code.constant(0, I32))
    with code.loop() as leave_if:
        limit.set((exponent << _FRACTION_BITS).apply("smin", MAGNITUDE_BITS).to(I32))
        listed.viewed(I32)[0] = 0
        leave_if(limit >= peaks.fold("smax"))
        leave_if(list_above(code, row, width, limit.now(), listed, room) < room - 1)
        exponent.set(exponent + 1)
    return limit.now()
