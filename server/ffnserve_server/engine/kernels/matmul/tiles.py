"""The innermost loops: a few rows times a few vectors of outputs, with the sums in registers.

An output's sum is always made in the same order, whatever the tile. So a row's answer has the same bits in any batch.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..codegen.code import Code
from ..codegen.step import Rows
from ..codegen.values import F32, I16, I32, Pointer, Value, Variable, call, vector
from .packing import Layout
from .widening import code_values, float_weights, scales_of, shortfall, zeros_of

_MOST_ROWS = 6


class Tile(NamedTuple):
    """Adds the products for `inputs` inputs to `sums`, which is [rows, layout.width]."""

    layout: Layout
    rows: int
    vectors: range  # These are the panel's vectors that it covers.
    x: Rows
    inputs: Value
    slices: Pointer
    sums: Pointer
    prefetch: Callable[[], None]  # The tile calls it for each row of words that it reads.

    def sums_at(self, row: int, number: int) -> Pointer:
        return self.sums + (row * self.layout.width + number * self.layout.lanes)


def _registers_needed(layout: Layout, rows: int, vectors: int) -> int:
    """They hold the sums, the weights, one input and a mask. Codes need one more, for a product or a zero."""
    return rows * vectors + vectors + 2 + bool(layout.format.group)


def tile_shapes(layout: Layout, registers: int) -> dict[int, int]:
    """For each number of rows that a tile may have, the most vectors that fit in registers beside them."""
    widths = [layout.vectors] if registers > 16 else [layout.vectors, -(-layout.vectors // 2)]
    return {
        rows: max(fitting)
        for rows in range(1, _MOST_ROWS + 1)
        if (fitting := [vectors for vectors in widths if _registers_needed(layout, rows, vectors) <= registers])
    }


def instructions_per_line(layout: Layout, rows: int) -> int:
    """About how many vector instructions a tile spends on 64 bytes of weights: to widen them, and for each row."""
    weight_vectors = 512 // layout.format.bits // layout.lanes // (2 if layout.format.is_integer else 1)
    return weight_vectors * (rows + (4 if layout.format.is_prequantised else layout.format.bits < 32))


def multiply_tile(code: Code, tile: Tile) -> None:
    if tile.layout.format.is_integer:
        _integer_tile(code, tile)
    elif tile.layout.format.is_prequantised:
        _quantised_tile(code, tile)
    else:
        _float_tile(code, tile)


def _float_tile(code: Code, tile: Tile) -> None:
    layout, slice_bytes = tile.layout, tile.layout.slice_type.itemsize
    totals = _totals(code, tile, lambda row, number: code.constant(0, F32, layout.lanes))
    x = [tile.x.at(code.constant(row)) for row in range(tile.rows)]
    index, offset = code.variable(0), code.variable(0)
    with code.loop() as leave_if:
        tile.prefetch()
        for place in range(layout.word_inputs):
            weights = {
                number: float_weights(code, layout, tile.slices + offset, number, place) for number in tile.vectors
            }
            _add_products(code, tile, totals, weights, [row + index for row in x])
            index.set(index + 1)
            leave_if(index.equals(tile.inputs))
        offset.set(offset + slice_bytes)
    for (row, number), total in totals.items():
        sums = tile.sums_at(row, number)
        sums.store(sums.load(layout.lanes) + total)


def _quantised_tile(code: Code, tile: Tile) -> None:
    """A checkpoint's own codes are widened to floats. Each group is summed apart, and then scaled."""
    layout, lanes, weight_format = tile.layout, code.lanes, tile.layout.format
    x = [tile.x.at(code.constant(row)) for row in range(tile.rows)]
    for group in code.range(0, tile.inputs.ceil_div(weight_format.group)):
        slice_ = tile.slices + group * layout.slice_type.itemsize
        zeros = {number: zeros_of(code, layout, slice_, number).to(F32) for number in tile.vectors}
        totals = _totals(code, tile, lambda row, number: code.constant(0, F32, lanes))
        index, offset = code.variable(group * weight_format.group), code.variable(0)
        end = (index + weight_format.group).apply("smin", tile.inputs)
        with code.loop() as leave_if:
            tile.prefetch()
            words = slice_.viewed(I16 if weight_format.exponent_bits else I32) + offset
            for place in range(layout.word_inputs):
                weights = {
                    number: code_values(code, layout, (words + number * lanes).load(lanes), place, zeros[number])
                    for number in tile.vectors
                }
                _add_products(code, tile, totals, weights, [row + index for row in x])
                index.set(index + 1)
                leave_if(index.equals(end))
            offset.set(offset + layout.width)
        for number in tile.vectors:
            scales = scales_of(code, layout, slice_, number) * shortfall(layout)
            for row in range(tile.rows):
                sums = tile.sums_at(row, number)
                sums.store(totals[row, number].fma(scales, sums.load(lanes)))


def _add_products(
    code: Code, tile: Tile, totals: dict[tuple[int, int], Variable], weights: dict[int, Value], x: list[Pointer]
) -> None:
    for row in range(tile.rows):
        value = x[row].load().spread(tile.layout.lanes)
        for number in tile.vectors:
            totals[row, number].set(weights[number].fma(value, totals[row, number]))


def code_words(layout: Layout) -> int:
    """A rounded group of inputs takes this many words: its 16-bit pairs, their scale and their negated sum."""
    return layout.format.group // 2 + 2


def pair_order(layout: Layout) -> list[int]:
    """The order of a group's inputs in those pairs. One shift and mask takes a weight from each half of a word."""
    half = layout.word_inputs // 2
    starts = range(0, layout.format.group, layout.word_inputs)
    return [start + place + side * half for start in starts for place in range(half) for side in (0, 1)]


def _integer_tile(code: Code, tile: Tile) -> None:
    layout, lanes = tile.layout, code.lanes
    bits, pairs, places = layout.format.bits, layout.format.group // 2, layout.word_inputs // 2
    pair_mask, slice_bytes = ((1 << bits) - 1) * 0x10001, layout.slice_type.itemsize
    for group in code.range(0, tile.inputs.ceil_div(layout.format.group)):
        slice_ = tile.slices + group * slice_bytes
        x = [(tile.x.at(code.constant(row)) + group * code_words(layout)).viewed(I32) for row in range(tile.rows)]
        totals = _zero_terms(code, tile, slice_, [row[pairs + 1] for row in x])
        index, offset = code.variable(0), code.variable(0)
        with code.loop() as leave_if:
            tile.prefetch()
            for place in range(places):
                words = {number: (slice_.viewed(I32) + offset + number * lanes).load(lanes) for number in tile.vectors}
                weights = {number: (words[number] >> (place * bits)) & pair_mask for number in tile.vectors}
                for row in range(tile.rows):
                    pair = x[row][index].spread(lanes)
                    for number in tile.vectors:
                        totals[row, number].set(totals[row, number] + _pair_products(code, weights[number], pair))
                index.set(index + 1)
                # A test after every pair stops LLVM from reordering across pairs. Only one row has registers for that.
                if tile.rows > 1 or place == places - 1:
                    leave_if(index.equals(pairs))
            offset.set(offset + layout.width)
        for number in tile.vectors:
            scales = scales_of(code, layout, slice_, number)
            for row in range(tile.rows):
                sums, scale = tile.sums_at(row, number), x[row].viewed(F32)[pairs]
                sums.store((totals[row, number].to(F32) * scales).fma(scale, sums.load(lanes)))


def _zero_terms(code: Code, tile: Tile, slice_: Pointer, negated_sums: list[Value]) -> dict[tuple[int, int], Variable]:
    """Codes are multiplied as they are stored, so a group's total starts at minus its zero times the inputs' sum."""
    layout, lanes = tile.layout, code.lanes
    if (zero := layout.format.zero) is not None:
        return _totals(code, tile, lambda row, _: (negated_sums[row] * zero).spread(lanes))
    zeros = {number: zeros_of(code, layout, slice_, number) for number in tile.vectors}
    return _totals(code, tile, lambda row, number: zeros[number] * negated_sums[row])


def _totals(code: Code, tile: Tile, first: Callable[[int, int], Value]) -> dict[tuple[int, int], Variable]:
    return {(row, number): code.variable(first(row, number)) for row in range(tile.rows) for number in tile.vectors}


def _pair_products(code: Code, left: Value, right: Value) -> Value:
    """Each 32-bit lane holds two 16-bit integers, and becomes the sum of their two products."""
    left, right, lanes = left.viewed(I16), right.viewed(I16), code.lanes
    if code.target.is_x86:  # With VNNI, LLVM joins this and the addition after it into one instruction.
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
        return Value(code.builder, call(code.builder, f"llvm.x86.{name}", vector(I32, lanes), left.node, right.node))
    products = left.to(I32) * right.to(I32)
    return products.shuffled(range(0, 2 * lanes, 2)) + products.shuffled(range(1, 2 * lanes, 2))
