"""Elementwise operations that are fused into one kernel: the end of a matrix product, or a kernel of their own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ffnserve_ir.functions import FUNCTIONS

from . import activations
from .codegen.code import Code, Span
from .codegen.step import Rows, Tasks
from .codegen.values import Pointer, Value

# A number, a vector with a value for each channel, or a value of the graph.
Operand = Value | Pointer | Rows


class Expression(NamedTuple):
    """Each call is a function and the places of its arguments in a list: the products, the operands, and then what
    each call gave. The result is the last in that list.
    """

    calls: tuple[tuple[str, tuple[int, ...]], ...] = ()
    columns: frozenset[str] = frozenset()  # These operands have one value for each row.

    def evaluate(
        self, products: Sequence[Value], operands: Mapping[str, Operand], row: Value, first: Value | int, span: Span
    ) -> Value:
        """`span` counts from the channel `first`."""
        values = list(products)
        for name, operand in operands.items():
            if isinstance(operand, Value):
                values.append(operand.spread(span.lanes))
            elif isinstance(operand, Pointer):
                values.append(span.load(operand + first))
            elif name in self.columns:
                values.append(operand.at(row)[0].spread(span.lanes))
            else:
                values.append(span.load(operand.at(row) + first))
        for function, places in self.calls:
            result = activations.FUNCTIONS[function](*(values[place] for place in places))
            for place in dict.fromkeys(places) if FUNCTIONS[function].hides_overflow else ():
                result = activations.propagate_nan(values[place], result)
            values.append(result)
        return values[-1]


def elementwise(code: Code, tasks: Tasks, y: Rows, expression: Expression, **operands: Operand) -> None:
    """A task is one row. With no calls, it copies its operand."""
    for row in code.range(tasks.first, tasks.last):
        for span in code.spans(y.width):
            span.store(y.at(row), expression.evaluate((), operands, row, 0, span))
