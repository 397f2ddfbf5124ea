"""What mixes the tokens of a sequence. A batch's sequences are padded to one length, and no padding is read."""

import math
from collections.abc import Callable
from typing import Any

from ffnserve_ir.matrix import Array
from ffnserve_ir.weight_formats import FP32

from ..activations import exp, propagate_nan
from ..codegen.code import Code
from ..codegen.compiler import Compiler
from ..codegen.memory import Buffer, Slot
from ..codegen.step import Rows, Step, Tasks
from ..codegen.values import F32, F64, I64, Pointer, Value
from ..expression import Expression, Operand
from ..matmul.packing import Layout
from ..matmul.projection import BLOCK_ROWS, MULTIPLY_PARAMETERS, multiply

_KEYS_AT_ONCE = 256


def spatial_step(
    compiler: Compiler,
    x: Buffer,
    weight: Array,
    bias: Array | None,
    scratch: Callable[[int], Buffer],
    epilogue: dict[str, Any],
) -> Step:
    layout = Layout.fitting(FP32, x.width, compiler.target.lanes)
    columns, address = -(-x.width // layout.width), compiler.function(multiply, MULTIPLY_PARAMETERS, layout, None)
    arguments = {
        "x": x,
        "weight": weight,
        "bias": bias,
        "length": len(weight),
        "panels": scratch(columns * layout.width),
    }
    return Step(
        compiler, _spatial, 1, columns, Slot.SEQUENCES, layout=layout, multiply_address=address, **arguments, **epilogue
    )


def _spatial(
    code: Code,
    tasks: Tasks,
    x: Rows,
    weight: Pointer,
    bias: Pointer | None,
    length: Value,
    panels: Rows,
    layout: Layout,
    multiply_address: Value,
    y: Rows,
    expression: Expression,
    **operands: Operand,
) -> None:
    """W x + b. A task packs some channels of one sequence as a panel, by which the usual product then multiplies W."""
    width, padded, sums = layout.width, tasks.frame[Slot.PADDED_LENGTH], code.array(F32, BLOCK_ROWS * layout.width)
    columns, blocks = x.width.ceil_div(width), padded.ceil_div(BLOCK_ROWS)
    for task in code.range(tasks.first, tasks.last):
        sequence, channel = task // columns, task % columns * width
        real, panel = _length(code, tasks, sequence), panels.first + task * padded * width
        for token in code.range(0, real):
            for start in range(0, width, code.lanes):
                values = code.span_at(channel + start, x.width).load(x.at(sequence * padded + token))
                (panel + token * width + start).store(values)
        for block in code.range(0, blocks):
            first = block * padded // blocks
            rows = (block + 1) * padded // blocks - first
            for row in code.range(0, rows):
                (sums + row * width).store((code.constant(0, F32) if bias is None else bias[first + row]).spread(width))
            code.call(multiply_address, weight + first * length, length, rows, real, panel, sums)
            for row in code.range(0, rows):
                token = sequence * padded + first + row
                for span in code.spans((x.width - channel).apply("smin", width)):
                    result = expression.evaluate([span.load(sums + row * width)], operands, token, channel, span)
                    span.store(y.at(token) + channel, result)


def attend(code: Code, tasks: Tasks, query: Rows, key: Rows, value: Rows, y: Rows, scale: Value, causal: bool) -> None:
    """A task is one query. It takes the keys a few at a time, and rescales its sums whenever a larger score comes."""
    padded, scores = tasks.frame[Slot.PADDED_LENGTH], code.array(F32, _KEYS_AT_ONCE)
    zeros = code.constant(0, F32, code.lanes)
    for token in code.range(tasks.first, tasks.last):
        first = token - token % padded
        end = first + _length(code, tasks, token // padded)
        end = end.apply("smin", token + 1) if causal else end
        peak, total = code.variable(code.constant(-math.inf, F32)), code.variable(zeros)
        for span in code.spans(y.width):
            span.store(y.at(token), zeros)
        for start in code.range(first, end, _KEYS_AT_ONCE):
            count, earlier_peak = (end - start).apply("smin", _KEYS_AT_ONCE), peak.now()
            for index in code.range(0, count):
                products = code.variable(zeros)
                for span in code.spans(query.width):
                    products.set((span.load(query.at(token)) * scale).fma(span.load(key.at(start + index)), products))
                scores[index] = score = products.fold("add")
                peak.set(peak.apply("maxnum", score))
            fading = exp((earlier_peak - peak).spread(code.lanes))
            total.set(total * fading)
            for span in code.spans(count):
                weights = exp(span.load(scores) - peak)
                total.set(span.load(scores).fma(0, total + span.inside(weights)))  # An overflow makes this NaN.
                span.store(scores, weights)
            for span in code.spans(y.width):
                sums = code.variable(span.load(y.at(token)) * fading)
                for index in code.range(0, count):
                    sums.set(span.load(value.at(start + index)).fma(scores[index], sums))
                span.store(y.at(token), sums)
        for span in code.spans(y.width):
            span.store(y.at(token), span.load(y.at(token)) / total.fold("add"))


def look_up_positions(code: Code, tasks: Tasks, y: Rows, table: Pointer) -> None:
    for token in code.range(tasks.first, tasks.last):
        for span in code.spans(y.width):
            span.store(y.at(token), span.load(table + token % tasks.frame[Slot.PADDED_LENGTH] * y.width))


def pool(code: Code, tasks: Tasks, x: Rows, y: Rows, kind: str) -> None:
    """A task is one sequence."""
    for sequence in code.range(tasks.first, tasks.last):
        first, length = sequence * tasks.frame[Slot.PADDED_LENGTH], _length(code, tasks, sequence)
        for span in code.spans(x.width):
            result = span.load(x.at(first + length - 1 if kind == "last" else first))
            if kind not in ("first", "last"):
                total, peak = code.variable(code.constant(0, F64, code.lanes)), code.variable(result)
                for token in code.range(first, first + length):
                    total.set(total + span.load(x.at(token)).to(F64))
                    peak.set(peak.apply("maxnum", span.load(x.at(token))))
                result = (total / length.to(F64) if kind == "mean" else total.now()).to(F32)
                result = propagate_nan(result, peak.now()) if kind == "max" else result
            span.store(y.at(sequence), result)


def count_sequences(code: Code, tasks: Tasks) -> None:
    """The steps that follow work on pooled rows, which they take for tokens."""
    tasks.frame[Slot.TOKENS] = tasks.frame[Slot.SEQUENCES]


def _length(code: Code, tasks: Tasks, sequence: Value) -> Value:
    return code.pointer(tasks.frame[Slot.LENGTHS], I64)[sequence]
