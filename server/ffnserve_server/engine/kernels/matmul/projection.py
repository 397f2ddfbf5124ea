"""The matrix product, its bias, and what is fused after it. A task is a block of tokens times a column of panels."""

from collections.abc import Callable, Mapping, Sequence

from ..codegen.code import Code
from ..codegen.memory import Slot
from ..codegen.step import Rows, Tasks
from ..codegen.values import ADDRESS, F32, I8, I32, I64, Pointer, Value
from ..expression import Expression, Operand
from .digits import Digits
from .packing import LINE_BYTES, RUN_INPUTS, Layout
from .sparse import any_list_is_full, multiply_listed
from .tiles import Tile, instructions_per_line, multiply_tile, tile_shapes

# The most tokens in a block. Its inputs should stay in the cache while the panels go by.
BLOCK_ROWS = 96
# In a mixture, a table has these words for each block: its expert, its first row, and how many rows it has.
BLOCK_WORDS = 3
_PAGE_BYTES = 4096
_STREAMS = 8
_SHORT_TILE = 4
_FEW_INSTRUCTIONS = 6
_NEAR_PREFETCH_BYTES = 8192

MULTIPLY_PARAMETERS = (ADDRESS, I64, I64, I64, ADDRESS, ADDRESS)


def multiply(code: Code, layout: Layout, digits: Digits | None) -> None:
    """Adds x [rows, inputs] times one panel to sums [rows, layout.width]. With `digits`, x has been split."""
    x, x_width, rows, inputs, panel, sums = code.arguments
    shapes, slice_bytes = tile_shapes(layout, digits, code.target), layout.slice_type.itemsize
    run_bytes = RUN_INPUTS // layout.slice_inputs * slice_bytes
    # Tiles share the rows evenly. Only the tallest shape may have no shape that is one row shorter.
    tallest, shared = max(shapes), max(height for height in shapes if height == 1 or height - 1 in shapes)
    tiles = rows // tallest + (rows % tallest).ceil_div(shared)
    # The first tile to read a run would wait for memory, and the others would leave memory idle. So each tile fetches
    # its share of the next run. A lone tile of floats that reads whole slices fetches a little way ahead of itself.
    whole_rows = 0 if digits else max(height for height, vectors in shapes.items() if vectors == layout.vectors)
    distance = code.constant(run_bytes).where(rows > whole_rows, _NEAR_PREFETCH_BYTES)
    ahead = code.variable(0)

    def prefetcher(height: int, vectors: int) -> Callable[[], None]:
        size = slice_bytes * vectors // layout.vectors // layout.slice_words
        # On Zen 4, a lone tile with almost no arithmetic runs ahead by itself, and more requests only crowd the queue.
        # On Zen 5 the same thrift costs up to half the speed.
        is_light = not digits and height <= 2 and instructions_per_line(layout, digits, height) <= _FEW_INSTRUCTIONS
        runs_ahead = is_light and code.target.cpu == "znver4"
        lines = 1 if runs_ahead else -(-size // LINE_BYTES)
        stride = code.constant(size).ceil_div(tiles * lines)
        # Zen 3 reads a fifth faster from several pages at once. Only a tile that waits for memory has time to aim so.
        waits = height <= _SHORT_TILE and instructions_per_line(layout, digits, height) <= 2 * _FEW_INSTRUCTIONS
        scatters = waits and code.target.cpu == "znver3"
        further = (code.constant(_STREAMS * _PAGE_BYTES) - distance).apply("smax", 0)

        def prefetch() -> None:
            for _ in range(lines):
                (_scattered(code, panel + ahead + further) if scatters else panel + ahead).prefetch()
                ahead.set(ahead + stride)

        return prefetch

    for start in code.range(0, inputs, RUN_INPUTS):
        count, offset = (inputs - start).apply("smin", RUN_INPUTS), start // RUN_INPUTS * run_bytes
        x_run = x.viewed(F32) + (start // digits.inputs * digits.words if digits else start)
        ahead.set(offset + distance)
        row = code.variable(0)
        for number in code.range(0, tiles):
            height = (rows - row) // (tiles - number)
            height = height if shared == tallest else height.like(tallest).where(rows - row >= tallest, height)
            x_tile, sums_tile = Rows(x_run + row * x_width, x_width, x_width), sums.viewed(F32) + row * layout.width
            for fixed_height, vectors in shapes.items():
                with code.when(height.equals(fixed_height)):
                    for first in code.range(0, layout.vectors, vectors) if vectors < layout.vectors else [0]:
                        covered, prefetch = [first + n for n in range(vectors)], prefetcher(fixed_height, vectors)
                        tile = Tile(layout, fixed_height, covered, x_tile, count, panel + offset, sums_tile, prefetch)
                        multiply_tile(code, tile, digits)
            row.set(row + height)


def _scattered(code: Code, pointer: Pointer) -> Pointer:
    """Reorders the cache lines of each few pages, so that consecutive ones lie in different pages."""
    address = code.address(pointer)
    line, first_page = address // LINE_BYTES, address & -(_STREAMS * _PAGE_BYTES)
    within_page = line // _STREAMS * LINE_BYTES % _PAGE_BYTES
    return code.pointer(first_page + line % _STREAMS * _PAGE_BYTES + within_page, I8)


def project(
    code: Code,
    tasks: Tasks,
    x: Rows,
    y: Rows,
    inputs: Value,
    rows_per_block: Value,
    layout: Layout,
    panels: Pointer,
    biases: Pointer,
    held: Value,
    multiply_address: Value,
    gated: bool,
    split: Rows | None,
    listed: Rows | None,
    blocks: Rows | None,
    expression: Expression,
    **operands: Operand,
) -> None:
    """y = expression(x W + b). The panels of `held` matrices take turns, and this uses the first or, if gated, two.

    If x has been `split` into digits, its `listed` inputs are the outliers. Otherwise they are all that are not zero.
    """
    width, sides, dense = layout.width, 1 + gated, split or x
    columns = y.width.ceil_div(width)
    panel_bytes = inputs.ceil_div(layout.slice_inputs) * layout.slice_type.itemsize
    sums = [code.array(F32, BLOCK_ROWS * width) for _ in range(sides)]
    for task in code.range(tasks.first, tasks.last):
        (expert, first, rows), column = find_block(code, tasks, task // columns, rows_per_block, blocks), task % columns
        is_dense = any_list_is_full(code, listed, first, rows) if listed and not split else code.constant(1) > 0
        for side in range(sides):
            number = (expert * columns + column) * held + side
            panel, bias = panels.viewed(I8) + number * panel_bytes, (biases + number * width).load(width)
            for row in code.range(0, rows):
                (sums[side] + row * width).store(bias)
            with code.when(is_dense):
                code.call(multiply_address, dense.at(first), dense.stride, rows, inputs, panel, sums[side])
            if listed:
                for row in code.range(0, rows if split else rows.like(0).where(is_dense, rows)):
                    own = x.at(first + row), listed.at(first + row)
                    multiply_listed(code, layout, *own, panel, sums[side] + row * width)
        store_block(code, y, first, rows, column * width, width, sums, expression, operands)


def find_block(code: Code, tasks: Tasks, block: Value, rows_per_block: Value, blocks: Rows | None) -> list[Value]:
    """Its expert, its first row, and how many rows it has."""
    if blocks is not None:
        return [blocks.at(block).viewed(I32)[word].to(I64) for word in range(BLOCK_WORDS)]
    tokens = tasks.frame[Slot.TOKENS]
    first, last = ((block + end) * tokens // tokens.ceil_div(rows_per_block) for end in (0, 1))
    return [code.constant(0), first, last - first]


def store_block(
    code: Code,
    y: Rows,
    first: Value,
    rows: Value,
    start: Value,
    width: int,
    sums: Sequence[Pointer],
    expression: Expression,
    operands: Mapping[str, Operand],
) -> None:
    """Each of `sums` is [rows, width], for the channels of y from `start`."""
    for row in code.range(0, rows):
        for span in code.spans((y.width - start).apply("smin", width)):
            values = [span.load(side + row * width) for side in sums]
            span.store(y.at(first + row) + start, expression.evaluate(values, operands, first + row, start, span))
