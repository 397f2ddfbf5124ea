"""The product with a matrix's transpose, from the panels that are held for the matrix itself.

A task is a block of tokens times a column of the matrix's inputs. It widens that column's weights a run at a time, and
turns them into a small panel of float32, which the plain tiles then multiply by.
"""

from ffnserve_ir.weight_formats import FP32

from ..codegen.code import Code
from ..codegen.step import Rows, Tasks
from ..codegen.values import F32, I8, I16, I32, Pointer, Value
from ..expression import Expression, Operand
from .packing import LINE_BYTES, PANEL_VECTORS, Layout
from .projection import BLOCK_ROWS, find_block, store_block
from .widening import Column

# The small panel has this many of the matrix's outputs, so that it stays in the first cache.
_RUN_OUTPUTS = 128


def turned_layout(lanes: int) -> Layout:
    return Layout(FP32, PANEL_VECTORS, lanes)


def project_transposed(
    code: Code,
    tasks: Tasks,
    x: Rows,
    y: Rows,
    rows_per_block: Value,
    layout: Layout,
    panels: Pointer,
    held: Value,
    multiply_address: Value,
    blocks: Rows | None,
    expression: Expression,
    **operands: Operand,
) -> None:
    """y = expression(x W), where W is the first of `held` matrices whose panels take turns."""
    width, slice_bytes = turned_layout(code.lanes).width, layout.slice_type.itemsize
    columns, panel_bytes = y.width.ceil_div(width), y.width.ceil_div(layout.slice_inputs) * slice_bytes
    sums, turned = code.array(F32, BLOCK_ROWS * width), code.array(F32, _RUN_OUTPUTS * width)
    widened, zero = code.array(F32, width * layout.width), code.constant(0)
    _clear(code, turned, code.constant(_RUN_OUTPUTS * width))
    for task in code.range(tasks.first, tasks.last):
        expert, first, rows = find_block(code, tasks, task // columns, rows_per_block, blocks)
        start = task % columns * width
        inputs = (y.width - start).apply("smin", width)
        _clear(code, sums, rows * width)
        for run in code.range(0, x.width, _RUN_OUTPUTS):
            outputs = (x.width - run).apply("smin", _RUN_OUTPUTS)
            for output in code.range(0, outputs, layout.width):
                number = expert * x.width.ceil_div(layout.width) + (run + output) // layout.width
                panel = panels.viewed(I8) + number * held * panel_bytes
                target, to_next_panel = turned + output * width, held * panel_bytes
                if layout.format.name in ("fp32", "bf16"):
                    _turn_words(code, layout, panel, start, inputs, to_next_panel, target)
                else:
                    _widen(code, layout, panel, start, inputs, to_next_panel, widened)
                    _turn_words(code, layout._replace(format=FP32), widened.viewed(I8), zero, inputs, zero, target)
            code.call(multiply_address, x.at(first) + run, x.stride, rows, outputs, turned, sums)
        store_block(code, y, first, rows, start, width, [sums], expression, operands)


def _clear(code: Code, values: Pointer, count: Value) -> None:
    for start in code.range(0, count, code.lanes):
        (values + start).store(code.constant(0, F32, code.lanes))


def _turn_words(
    code: Code, layout: Layout, panel: Pointer, start: Value, inputs: Value, to_next_panel: Value, turned: Pointer
) -> None:
    """Writes a panel's weights for some inputs as [layout.width, a turned panel's width]. It transposes whole words."""
    lanes, width, words = layout.lanes, turned_layout(code.lanes).width, panel.viewed(I32)
    last = (start + inputs - 1) // layout.word_inputs
    for down in code.range(0, inputs, lanes * layout.word_inputs):
        for across in code.range(0, layout.width, lanes):
            first, square = (start + down) // layout.word_inputs, []
            for n in range(lanes):
                source = words + (first + n).apply("smin", last) * layout.width + across
                (source.viewed(I8) + to_next_panel).prefetch()
                square.append(source.load(lanes))
            for n, values in enumerate(_transposed(square)):
                widened = values if layout.word_inputs == 1 else values.viewed(I16).to(I32, signed=False) << 16
                (turned + (across + n) * width + down).store(widened)


def _widen(
    code: Code, layout: Layout, panel: Pointer, start: Value, inputs: Value, to_next_panel: Value, widened: Pointer
) -> None:
    """Writes a panel's weights for some inputs as a panel of float32, and prefetches the next panel's."""
    slice_bytes = layout.slice_type.itemsize
    share = -(-slice_bytes * layout.word_inputs // layout.slice_inputs)
    for offset in code.range(0, inputs, layout.word_inputs):
        slice_ = panel + (start + offset) // layout.slice_inputs * slice_bytes
        word = (start + offset) % layout.slice_inputs // layout.word_inputs
        for line in range(0, share, LINE_BYTES):
            (slice_ + to_next_panel + word * share + line).prefetch()
        for number in code.range(0, layout.vectors):
            column = Column(code, layout, slice_, number)
            for place, weights in enumerate([column.weights(word, n) for n in range(layout.word_inputs)]):
                (widened + (offset + place) * layout.width + number * layout.lanes).store(weights)


def _transposed(square: list[Value]) -> list[Value]:
    """Interleaving the first half of the rows with the second, once for each bit of their number, transposes them."""
    lanes, half = len(square), len(square) // 2
    orders = [[start + n // 2 + n % 2 * lanes for n in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        square = [square[n].shuffled(order, square[n + half]) for n in range(half) for order in orders]
    return square
