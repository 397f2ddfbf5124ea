"""Prepares the inputs of a product: rounds them for an integer format, or lists those that are not zero."""

from ..activations import MAGNITUDE_BITS, ROUNDER, propagate_nan
from ..codegen.code import Code
from ..codegen.step import Rows, Tasks
from ..codegen.values import F32, I16, I32
from .packing import Layout
from .tiles import code_words, pair_order

_LARGEST_CODE = 32767
_SMALLEST_SCALE = 2.0**-126  # Below this, a float32 has no finite inverse.


def round_inputs(code: Code, tasks: Tasks, x: Rows, codes: Rows, layout: Layout) -> None:
    """Rounds each group of each row to 16-bit integers with a scale of its own, for an integer format's tiles."""
    size, lanes = layout.format.group, code.lanes
    last_group = code.array(F32, size)
    for token in code.range(tasks.first, tasks.last):
        for group in code.range(0, x.width.ceil_div(size)):
            source = code.variable(code.address(x.at(token) + group * size))
            with code.when((group + 1) * size > x.width):
                for start in range(0, size, lanes):
                    (last_group + start).store(code.span_at(group * size + start, x.width).load(x.at(token)))
                source.set(code.address(last_group))
            values = code.pointer(source, F32).load(size)
            # As integers, NaN is above infinity and that is above any number, so the scale passes an overflow on.
            peak = (values.viewed(I32) & MAGNITUDE_BITS).fold("smax").viewed(F32)
            scale = peak / _LARGEST_CODE + _SMALLEST_SCALE
            rounded = values.fma(code.constant(1, F32) / scale, ROUNDER).viewed(I32).to(I16)
            target = codes.at(token) + group * code_words(layout)
            target.store(rounded.shuffled(pair_order(layout)))
            target[size // 2] = propagate_nan(peak, scale)
            target.viewed(I32)[size // 2 + 1] = rounded.to(I32).fold("add") * -1


def list_fired(code: Code, tasks: Tasks, hidden: Rows, fired: Rows) -> None:
    """Writes each row's count of neurons that are not zero, and then their indices. It stops when the list is full."""
    capacity = fired.width - 1
    for token in code.range(tasks.first, tasks.last):
        bits, listed = hidden.at(token).viewed(I32), fired.at(token).viewed(I32)
        count, start = code.variable(0), code.variable(0)
        with code.loop() as finish_if:
            finish_if((start >= hidden.width) | count.equals(capacity))
            lanes = code.variable(((code.span_at(start, hidden.width).load(bits) & MAGNITUDE_BITS) > 0).lane_bits())
            with code.loop() as leave_if:
                leave_if(lanes.equals(0) | count.equals(capacity))
                count.set(count + 1)
                listed[count] = (start + lanes.lowest_bit()).to(I32)
                lanes.set(lanes & (lanes - 1))
            start.set(start + code.lanes)
        listed[0] = count.to(I32)
