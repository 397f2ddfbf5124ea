"""Keeps a sparse coder's largest features."""

from ..activations import MAGNITUDE_BITS
from ..codegen.code import Code
from ..codegen.step import Rows, Tasks
from ..codegen.values import I32, I64, Pointer, Value


def keep_largest(code: Code, tasks: Tasks, hidden: Rows, keep: Value, group_size: Value) -> None:
    """Keeps the `keep` values of greatest size in each group, and of equal ones the first.

    Without their signs, floats' bits are in the order of their sizes, with NaN on top, so an overflow is always kept.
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
