"""Products with a few listed inputs of a row: neurons that fired, or outliers. A list is a count and its indices."""

from ..activations import MAGNITUDE_BITS
from ..codegen.code import Code
from ..codegen.step import Rows, Tasks
from ..codegen.values import F32, I32, I64, Operand, Pointer, Value
from .packing import LINE_BYTES, RUN_INPUTS, Layout
from .widening import Column

_PREFETCH_INPUTS = 8


def list_above(code: Code, row: Pointer, width: Value, limit: Operand, listed: Pointer, room: Value) -> Value:
    """Lists the inputs whose size, as bits, is above `limit`, and gives their count. It stops when the list is full."""
    bits, listed, capacity = row.viewed(I32), listed.viewed(I32), room - 1
    count, start = code.variable(0), code.variable(0)
    with code.loop() as finish_if:
        finish_if((start >= width) | count.equals(capacity))
        lanes = code.variable(((code.span_at(start, width).load(bits) & MAGNITUDE_BITS) > limit).lane_bits())
        with code.loop() as leave_if:
            leave_if(lanes.equals(0) | count.equals(capacity))
            count.set(count + 1)
            listed[count] = (start + lanes.lowest_bit()).to(I32)
            lanes.set(lanes & (lanes - 1))
        start.set(start + code.lanes)
    listed[0] = count.to(I32)
    return count.now()


def list_fired(code: Code, tasks: Tasks, hidden: Rows, fired: Rows) -> None:
    for token in code.range(tasks.first, tasks.last):
        list_above(code, hidden.at(token), hidden.width, 0, fired.at(token), fired.width)


def any_list_is_full(code: Code, lists: Rows, first: Value, rows: Value) -> Value:
    longest = code.variable(0)
    for row in code.range(first, first + rows):
        longest.set(longest.apply("smax", lists.at(row).viewed(I32)[0].to(I64)))
    return longest >= lists.width - 1


def multiply_listed(code: Code, layout: Layout, x: Pointer, listed: Pointer, panel: Pointer, sums: Pointer) -> None:
    """Adds one row's product, and reads only the listed inputs' weights. It sums in the same runs as `multiply`."""
    lanes, slice_bytes, listed = layout.lanes, layout.slice_type.itemsize, listed.viewed(I32)
    count, position = listed[0].to(I64), code.variable(1)

    def input_at(place: Value) -> Value:
        return listed[place.apply("smin", count)].to(I64)

    with code.loop() as finish_if:
        finish_if(position > count)
        run = input_at(position) // RUN_INPUTS
        totals = [code.variable(code.constant(0, F32, lanes)) for _ in range(layout.vectors)]
        with code.loop() as leave_if:
            index = input_at(position)
            leave_if((position > count) | (index // RUN_INPUTS > run))
            if not layout.is_integer:  # There, the whole panel has just been read.
                later = panel + input_at(position + _PREFETCH_INPUTS) // layout.slice_inputs * slice_bytes
                for line in range(0, slice_bytes, LINE_BYTES):
                    (later + line).prefetch()
            slice_ = panel + index // layout.slice_inputs * slice_bytes
            word, place = index % layout.slice_inputs // layout.word_inputs, index % layout.word_inputs
            for number, total in enumerate(totals):
                total.set(Column(code, layout, slice_, number).weights(word, place).fma(x[index], total))
            position.set(position + 1)
        for number, total in enumerate(totals):
            (sums + number * lanes).store((sums + number * lanes).load(lanes) + total)
