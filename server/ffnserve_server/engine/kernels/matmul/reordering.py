"""Matrices that were quantised in an order of their own, such as GPTQ's, take their inputs in that order."""

from ..codegen.code import Code
from ..codegen.step import Rows, Tasks
from ..codegen.values import I32, I64, Pointer
from .projection import find_block


def reorder(code: Code, tasks: Tasks, x: Rows, y: Rows, orders: Pointer, blocks: Rows | None, undoes: bool) -> None:
    """y[j] = x[order[j]], or the other way round. A task is a row or, in a mixture, a block of one expert's rows."""
    for task in code.range(tasks.first, tasks.last):
        expert, first, rows = find_block(code, tasks, task, code.constant(1), blocks)
        order = orders.viewed(I32) + expert * x.width
        for row in code.range(first, first + rows):
            for column in code.range(0, x.width):
                source, target = (column, order[column].to(I64))[:: 1 if undoes else -1]
                y.at(row)[target] = x.at(row)[source]
