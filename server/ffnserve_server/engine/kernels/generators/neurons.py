"""What works on the hidden layer: edits, and a sparse coder's choice of features."""

from ..activations import spoiled_by
from ..codegen.code import Code
from ..codegen.memory import Slot
from ..codegen.step import Rows, Tasks
from ..codegen.values import F32, I32, I64, Pointer, Value
from .rows import MAGNITUDE_BITS


def set_neurons(code: Code, tasks: Tasks, hidden: Rows) -> None:
    """Sets the frame's edits, whose places count through all the rows. It is one task."""
    places = code.pointer(tasks.frame[Slot.EDIT_PLACES], I64)
    values = code.pointer(tasks.frame[Slot.EDIT_VALUES], F32)
    for edit in code.range(0, tasks.frame[Slot.EDIT_COUNT]):
        hidden.first[places[edit]] = values[edit]


def keep_above(code: Code, tasks: Tasks, hidden: Rows, thresholds: Pointer) -> None:
    for token in code.range(tasks.first, tasks.last):
        for span in code.spans(hidden.width):
            values = span.load(hidden.at(token))
            span.store(hidden.at(token), spoiled_by(values, values.where(values > span.load(thresholds), 0)))


def keep_largest(code: Code, tasks: Tasks, hidden: Rows, keep: Value, group_size: Value) -> None:
    """Keeps the `keep` largest values of each group, and of equal ones the first. No value is negative.

    The bits of such floats are in the same order as their values, with NaN on top, so an overflow is always kept.
    """
    for token in code.range(tasks.first, tasks.last):
        for start in code.range(0, hidden.width, group_size):
            group = (hidden.at(token) + start).viewed(I32)
            # Bisection finds the highest cut that `keep` values reach, unless one that just so many reach comes first.
            cut, reached, bit = code.variable(0), code.variable(group_size), code.variable(1 << 30)
            with code.loop() as leave_if:
                leave_if(bit.equals(0) | reached.equals(keep))
                count = _count_from(code, group, group_size, cut + bit)
                cut.set((cut + bit).where(count >= keep, cut))
                reached.set(count.where(count >= keep, reached))
                bit.set(bit >> 1)
            for span in code.spans(group_size):
                values = span.load(group)
                span.store(group, values.where((values & MAGNITUDE_BITS) >= cut.to(I32), 0))
            index = code.variable(group_size)
            with code.loop() as leave_if:
                leave_if(cut.equals(0) | reached.equals(keep))
                index.set(index - 1)
                with code.when((group[index] & MAGNITUDE_BITS).equals(cut.to(I32))):
                    group[index] = 0
                    reached.set(reached - 1)


def _count_from(code: Code, bits: Pointer, size: Value, cut: Value) -> Value:
    counts = code.variable(code.constant(0, I32, code.lanes))
    for span in code.spans(size):
        counts.set(counts - ((span.load(bits) & MAGNITUDE_BITS) >= cut.to(I32)).to(I32))  # True is -1.
    return counts.fold("add").to(I64)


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
