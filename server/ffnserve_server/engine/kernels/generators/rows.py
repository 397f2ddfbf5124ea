"""Operations over a whole row: norms, sums and softmax. A task is one token."""

import math

from ..activations import exp, propagate_nan
from ..codegen.code import Code
from ..codegen.step import Rows, Tasks
from ..codegen.values import F32, F64, Pointer, Value


def _sum(code: Code, row: Pointer, width: Value) -> Value:
    """In float64."""
    total = code.variable(code.constant(0, F64, code.lanes))
    for span in code.spans(width):
        total.set(total + span.load(row).to(F64))
    return total.fold("add")


def sum_row(code: Code, tasks: Tasks, x: Rows, y: Rows) -> None:
    for token in code.range(tasks.first, tasks.last):
        y.at(token)[0] = _sum(code, x.at(token), x.width).to(F32)


def normalise(
    code: Code, tasks: Tasks, x: Rows, y: Rows, centred: bool, eps: Value, gain: Pointer | None, bias: Pointer | None
) -> None:
    """y = (x - mean) / sqrt(variance + eps) * gain + bias. Unless it is `centred`, the mean counts as 0."""
    for token in code.range(tasks.first, tasks.last):
        row = x.at(token)
        mean = (_sum(code, row, x.width) / x.width.to(F64)).to(F32) if centred else code.constant(0, F32)
        squares = code.variable(code.constant(0, F64, code.lanes))
        for span in code.spans(x.width):
            difference = span.inside(span.load(row) - mean)
            squares.set(squares + (difference * difference).to(F64))
        total = squares.fold("add").to(F32)
        # Dividing by an infinite size would turn the row into zeros.
        inverse = propagate_nan(total, code.constant(1, F32) / (total / x.width.to(F32) + eps).apply("sqrt"))
        for span in code.spans(x.width):
            normal = (span.load(row) - mean) * inverse
            if gain is not None:
                normal = normal.fma(span.load(gain), 0 if bias is None else span.load(bias))
            span.store(y.at(token), normal)


def softmax(code: Code, tasks: Tasks, x: Rows, y: Rows, log: bool) -> None:
    for token in code.range(tasks.first, tasks.last):
        softmax_row(code, x.at(token), y.at(token), x.width, log)


def softmax_row(code: Code, x: Pointer, y: Pointer, width: Value, log: bool = False) -> None:
    peaks = code.variable(code.constant(-math.inf, F32, code.lanes))
    for span in code.spans(width):
        peaks.set(peaks.apply("maxnum", span.inside(span.load(x), -math.inf)))
    peak, totals = peaks.fold("maxnum"), code.variable(code.constant(0, F64, code.lanes))
    for span in code.spans(width):
        powers = span.inside(propagate_nan(span.load(x), exp(span.load(x) - peak)))
        span.store(y, powers)
        totals.set(totals + powers.to(F64))
    total = (totals.fold("add").apply("log") if log else totals.fold("add")).to(F32)
    for span in code.spans(width):
        span.store(y, span.load(x) - peak - total if log else span.load(y) / total)
